"""Copying, backing up or moving a project raises no page and counts nothing twice."""

import shutil

import pytest

from tests.support.rummy import Server, verdict


@pytest.fixture
def work(night):
    night.configure("", [night.folder / "work/*"])
    return night.folder / "work"


@pytest.fixture
def run(night, work):
    run = night.run(work / "shop/.crew")
    run.begin("build", calls=0)
    run.reply("build", cost=1.0)
    night.wait(3)
    return run


def go_on_in(run, project):
    run.root = project / ".crew"
    run.folder = run.root / "state/runs" / run.name


def complete(night, run):
    run.succeed("build")
    run.set_status("completed")
    night.wait(2)
    night.proc.kill(run.leader)
    night.wait(10)


def followed(night):
    return [view.root.split("/")[-2] for view in night.monitor.run_views()]


@pytest.mark.parametrize("copy_file", [shutil.copy2, shutil.copy], ids=["times kept", "new times"])
def test_a_frozen_copy_of_a_live_run(night, work, run, copy_file):
    cost = night.cost_today()
    assert cost > 0
    shutil.copytree(work / "shop", work / "shop.bak", copy_function=copy_file)
    night.wait(5)
    assert (followed(night), night.cost_today()) == (["shop"], cost)
    complete(night, run)
    night.stop()
    shutil.rmtree(work / "shop")
    night.wait(15)
    assert (night.told(), followed(night)) == ([], [])


def test_a_copy_that_is_met_before_its_manifest_arrives(night, work, run):
    cost = night.cost_today()
    (work / "shop.bak/.crew/state/runs" / run.name).mkdir(parents=True)
    night.wait(4)
    shutil.copytree(work / "shop", work / "shop.bak", dirs_exist_ok=True)
    night.wait(4)
    assert (followed(night), night.cost_today()) == (["shop"], cost)
    complete(night, run)
    assert night.told() == []


def test_a_copy_of_a_run_that_has_just_failed(night, work, run):
    run.crash("build")
    run.end_failed()
    night.wait(10)
    told = night.told()
    assert told
    shutil.copytree(work / "shop", work / "shop.bak")
    night.wait(10)
    (work / "shop").rename(work / "renamed")
    night.wait(10)
    assert night.told() == told


@pytest.mark.parametrize("how", ["rename", "copy and delete", "while the daemon is down"])
def test_a_live_run_that_is_moved_goes_on_from_where_it_was(night, work, run, how):
    run.complete_after_sigkill("docs")
    night.wait(5)
    cost = night.cost_today()
    if how == "copy and delete":
        shutil.copytree(work / "shop", work / "store")
        night.wait(5)
        shutil.rmtree(work / "shop")
    else:
        if how != "rename":
            night.stop()
        (work / "shop").rename(work / "store")
    go_on_in(run, work / "store")
    night.wait(10)
    assert (followed(night), night.cost_today()) == (["store"], cost)
    night.stop()
    run.complete_after_sigkill("build")
    night.wait(5)
    assert night.pages() == [("worker_died", "docs"), ("worker_died", "build")]


def test_a_run_that_is_resumed_in_the_copy_is_followed_there(night, work, run):
    run.crash("build")
    run.end_failed()
    night.wait(10)
    told = night.told()
    shutil.copytree(work / "shop", work / "second")
    night.wait(5)
    go_on_in(run, work / "second")
    run.resume_under(run.leader, "build")
    night.wait(8)
    run.complete_after_sigkill("build")
    night.wait(3)
    assert night.told() == [*told, ("high", "worker_died", "build")]


def test_two_runs_that_only_share_their_id_are_both_followed(night, work, run):
    other = type(run)(night, work / "other/.crew", run.name)
    other.set_status("running")
    night.wait(4)
    assert sorted(followed(night)) == ["other", "shop"]


def test_a_frozen_copy_of_a_live_rummy_database(night, work):
    night.start()
    server = Server(work / "shop/rummy.db", lambda: night.wall)
    run = server.run()
    run.turn()
    night.wait(3)
    cost = night.cost_today()
    shutil.copytree(work / "shop", work / "shop.bak")
    night.wait(5)
    assert (len(night.monitor.run_views()), night.cost_today()) == (1, cost)
    run.turn(finish=True)
    run.end()
    night.wait(10)
    assert (night.told(), night.monitor.run_views()) == ([], [])
    server.close()


def test_two_rummy_sweeps_that_begin_alike_are_both_judged(night, work):
    night.start()
    servers = [Server(work / sweep / "tidy/agent/rummy.db", lambda: night.wall) for sweep in ("first", "second")]
    runs = [server.run() for server in servers]
    runs[0].turn()
    night.wait(4)
    for run, server in zip(runs, servers, strict=True):
        run.turn(finish=True)
        run.end()
        verdict(server.path.parents[1], 0)
        server.close()
    night.wait(10)
    assert len(night.of("claim_success_verifier_fail")) == 2
