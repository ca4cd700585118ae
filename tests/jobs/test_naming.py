"""Which repository and which job a run belongs to."""

import os
import subprocess

import pytest
from msgspec.json import encode
from msgspec.structs import replace

from crewwatch import config
from crewwatch.core.alerting.marks import silence_from, silence_view
from crewwatch.core.errors import UsageError
from crewwatch.core.jobs.naming import DeclaredJob
from crewwatch.core.jobs.state import Jobs
from crewwatch.core.model import facts as f
from crewwatch.core.units import iso
from crewwatch.fleet.control import Request, for_broker, read_request, read_silence
from crewwatch.fleet.incoming import Incoming
from crewwatch.fleet.topics import TopicKind
from crewwatch.sources.registry import CATALOG
from crewwatch.sources.repositories import repository_of
from tests.support.conversations import ClaudeTalk, watch
from tests.support.programs import program

PLACE = f.Place("codex", "/home/dev/.codex", "/work/shop-fix/api", "/work/shop", "dev")


def git(folder, *words):
    argv = [program("git"), "-C", folder, "-c", "user.name=dev", "-c", "user.email=dev@example.com", *words]
    env = {"HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(argv, check=True, capture_output=True, text=True, env=env).stdout.strip()


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop/api").mkdir(parents=True)
    git(tmp_path / "shop", "init")
    git(tmp_path / "shop", "commit", "--allow-empty", "-m", "Begin")
    git(tmp_path / "shop", "worktree", "add", "../trees/fix")
    return tmp_path / "shop"


def found(root, folder):
    return repository_of(f.RunKey("codex", str(root), "run"), str(folder), with_commit=True)


def test_subfolders_and_worktrees_belong_to_their_repository(shop, tmp_path):
    tree = tmp_path / "trees/fix"
    git(tree, "commit", "--allow-empty", "-m", "Fix")
    for _ in ("loose", "packed"):
        assert found(tmp_path, shop / "api/deleted") == f.InRepository(str(shop), git(shop, "rev-parse", "HEAD"))
        assert found(tmp_path, tree) == f.InRepository(str(shop), git(tree, "rev-parse", "HEAD"))
        git(shop, "pack-refs", "--all")
    assert found(tmp_path, tmp_path / "trees") is None


def test_a_home_folder_is_no_repository(shop, monkeypatch):
    monkeypatch.setenv("HOME", str(shop))
    assert found(shop, shop / "api") is None


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/etc/passwd")])
def test_an_odd_dot_git_is_no_repository(tmp_path, make):
    make(tmp_path / ".git")
    assert found(tmp_path, tmp_path) is None
    assert found(tmp_path, "/a\0b") is None


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs files of another user")
def test_a_repository_that_the_owner_may_not_enter_is_not_read(shop, tmp_path):
    (tmp_path / "root").mkdir()
    os.chown(tmp_path / "root", 12345, 12345)
    shop.chmod(0o700)
    assert found(tmp_path / "root", shop) is None


def test_a_worktree_has_its_repositorys_settings_and_still_answers_to_its_own_name(night, command, shop):
    watch(night, f'[roots."{shop}".labels]\nteam = "pay"\n[jobs.nightly]\nfolder = "{shop}"', [ClaudeTalk])
    silence = command("silence", "--project", "fix", "--for", "1h", "--json").json
    run = ClaudeTalk(night)
    run.folder = night.folder / "trees/fix"
    run.work()
    night.wait(2)
    run.kill()
    night.wait(10)
    night.stop()
    (alert,) = command("alerts", "--all", "--project", "fix", "--json").json
    assert (alert["project"], alert["job"], alert["labels"]) == ("shop", "nightly", {"team": "pay"})
    assert alert["muted_by"] == f"silence:{silence['id']}"
    assert [(each["project"], each["job"]) for each in command("status", "--all", "--json").json["runs"]] == [
        ("shop", "nightly")
    ]
    rows = command("usage", "--by", "job", "--by", "project", "--json").json["rows"]
    assert [(row["job"], row["project"]) for row in rows] == [("nightly", "shop")]


def test_a_conversation_that_a_person_has_open_is_in_no_job(night, command):
    watch(night, "", [ClaudeTalk])
    run = ClaudeTalk(night, attended=True).work()
    night.wait(2)
    assert (night.view(run).job, night.monitor.engine.host.jobs.by_key) == (None, {})
    assert [row["job"] for row in command("usage", "--by", "job", "--json").json["rows"]] == [None]


@pytest.mark.parametrize(
    ("unit", "is_own", "job"),
    [
        ("nightly.service", True, "nightly"),
        ("agent@blog.service", True, "agent@blog"),
        ("any-scheduler.service", False, "shop"),
        ("cron.service", True, "shop"),
        ("sshd@3-10.0.0.1:22.service", True, "shop"),
        ("actions.runner.acme.box.service", True, "shop"),
        ("gitlab-runner.service", True, "shop"),
        ("run-u41.service", True, "shop"),
        ("run-p812-i813.service", True, "shop"),
        ("run-agents.service", True, "run-agents"),
        ("loop-runner.service", True, "loop-runner"),
    ],
)
def test_a_service_is_a_job_unless_it_starts_unrelated_work(unit, is_own, job):
    assert CATALOG.job(PLACE._replace(unit=unit, is_own_unit=is_own), ()).name == job


def test_a_job_is_one_user_agent_and_repository():
    others = [{"user": "ops"}, {"source": "pi"}, {"repository": "/other/shop"}]
    assert all(CATALOG.job(PLACE._replace(**other), ()) != CATALOG.job(PLACE, ()) for other in others)
    assert CATALOG.job(PLACE._replace(folder="/work/shop"), ()) == CATALOG.job(PLACE, ())


def test_the_most_precise_declared_job_wins():
    jobs = [DeclaredJob("all", "/work"), DeclaredJob("shop", "/work/shop"), DeclaredJob("timer", unit="n*.service")]
    jobs.append(DeclaredJob("other", "/work/shop-fix/api", source="pi"))
    assert CATALOG.job(PLACE, jobs).name == "shop"
    assert CATALOG.job(PLACE._replace(unit="nightly.service"), jobs).name == "timer"


def test_a_run_whose_process_was_never_seen_gets_the_service_of_the_one_before():
    jobs = Jobs()
    for place in (PLACE._replace(unit="nightly.service", is_own_unit=True), PLACE):
        jobs.fold(f.JobRunEnded(CATALOG.job(place, ()), f.RunKey("codex", "", "a"), "a", 2.0, place, 1.0, "done", ""))
        assert jobs.likely_place(PLACE) == place


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[jobs]\nfolder = "/a"', "a job needs a name"),
        ('[jobs."a b"]\nfolder = "/a"', "bad name"),
        ("[jobs.a]", "jobs.a selects no runs"),
        ('[jobs.a]\nfoldr = "/a"', "unknown key jobs.a.foldr"),
        ('[jobs.a]\nsource = "claude"', "jobs.a.source: write one of"),
        ('[jobs.a]\nunit = "a b"', "jobs.a.unit: write the name"),
        ('[jobs.a]\nunit = "x.timer"\n[jobs.b]\nunit = "x"', "select the same runs"),
    ],
)
def test_bad_jobs_are_refused(tmp_path, text, problem):
    (tmp_path / "settings.toml").write_text(text)
    with pytest.raises(UsageError, match=problem):
        config.load(tmp_path / "settings.toml")


@pytest.mark.parametrize("run", [None, "5be0"])
def test_a_jobs_silence_crosses_the_broker_whole_and_matches_nothing_without_its_job(run):
    view = silence_view(f.Silence("abcd", 2e9, run=run, job="nightly", host="devbox"))
    sent = for_broker(view)
    assert read_silence(Incoming("devbox", TopicKind.SILENCES, "abcd", encode(sent), True, None)) == view
    request = encode(Request(id="abcd", sent_at=iso(1.8e9), silence=sent))
    assert read_request(Incoming("devbox", TopicKind.CONTROL, "", request, False, None), 1.8e9).silence == view
    without_job = silence_from(replace(sent, job=None))
    assert not any(without_job.matches("stalled", name, None, host="devbox") for name in (None, "5be0"))


def test_a_bad_time_for_a_silence_is_refused(command):
    assert 'such as "07:30"' in command("silence", "--until", "25:00", expect=2).err
