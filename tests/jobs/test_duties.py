"""What a run must produce, with real files and real git."""

import os
import subprocess

import pytest

from crewwatch.jobs import products
from crewwatch.sources.repositories import git_folder_of
from tests.jobs.test_schedules import declare, run_once
from tests.support.conversations import SECRET, ClaudeTalk


def git(folder, *words, at=None):
    variables = {"PATH": os.environ["PATH"], "GIT_COMMITTER_DATE": f"@{at or 1e9:.0f} +0000"}
    who = ["-c", "user.name=dev", "-c", "user.email=dev@example.com"]
    subprocess.run(["git", "-C", folder, *who, *words], env=variables, check=True, capture_output=True)


def write(path, at, text="total = 4\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (at, at))


def outcomes(night):
    (job,) = night.monitor.engine.host.jobs.by_key.values()
    return [(run.outcome, run.reason) for run in job.recent]


@pytest.mark.parametrize(("age", "text", "is_done"), [(0, "x", True), (3600, "x", False), (0, "", False)])
def test_a_run_must_write_its_file_even_if_a_moment_late(night, age, text, is_done):
    declare(night, 'produces = "reports/*.md"')
    run_once(night)
    write(night.folder / "shop/reports/today.md", night.wall - age, text)
    night.wait(10)
    assert outcomes(night) == [("done", "answered") if is_done else ("unfinished", "no_file")]
    summaries = [message.summary for _, message in night.of("false_completion", severity="high")]
    assert summaries == ([] if is_done else ["The job looks finished, but it wrote no file that matches reports/*.md"])


def then_runs(night, name, folder="shop"):
    command = night.proc.spawn(name, rss=1e6)
    (night.proc.path / f"{command.pid}/cwd").symlink_to(night.folder / folder)
    return command


@pytest.mark.parametrize("writes", [True, False])
def test_a_script_may_test_before_it_writes_the_file(night, writes):
    declare(night, 'produces = "report.md"')
    run_once(night)
    for name in ("make", "pytest"):
        command = then_runs(night, name, "shop/tests")
        night.wait(12)
        night.proc.kill(command)
    assert night.told() == []
    if writes:
        write(night.folder / "shop/report.md", night.wall)
    night.wait(8)
    assert outcomes(night) == [("done", "answered") if writes else ("unfinished", "no_file")]
    assert len(night.pages()) == (not writes)


@pytest.mark.parametrize(
    ("name", "folder", "seconds"), [("make", "blog", 0), ("sleep", "shop", 60), ("node", "shop", 1800)]
)
def test_other_work_or_a_pause_or_a_server_does_not_hold_the_page_for_good(night, name, folder, seconds):
    declare(night, 'produces = "report.md"')
    run_once(night)
    then_runs(night, name, folder)
    night.wait(2)
    night.pass_time(seconds)
    night.wait(8)
    assert night.pages() == [("false_completion", "agent")]


@pytest.mark.parametrize(("prompt", "first_outcome"), [(SECRET, "unfinished"), ("Now write it up.", "done")])
def test_the_next_runs_file_counts_for_a_step_of_a_script_and_not_for_a_loop(night, prompt, first_outcome):
    declare(night, 'produces = "report.md"')
    run_once(night, seconds=3)
    second = ClaudeTalk(night)
    second.say("busy")
    second.message("user", prompt)
    night.wait(10)
    write(night.folder / "shop/report.md", night.wall)
    night.wait(3)
    second.answer()
    second.exit()
    night.wait(8)
    assert [outcome for outcome, _ in outcomes(night)] == [first_outcome, "done"]
    assert len(night.pages()) == (first_outcome != "done")
    assert night.monitor.engine.lifecycle.incidents.all() == []


def test_a_helper_that_ends_inside_a_run_owes_no_file_of_its_own(night):
    declare(night, 'produces = "report.md"')
    outer = ClaudeTalk(night).work()
    night.wait(4)
    run_once(night)
    night.wait(12)
    write(night.folder / "shop/report.md", night.wall)
    outer.answer()
    outer.exit()
    night.wait(6)
    assert night.told() == []


def test_a_crew_must_commit_too(night):
    night.configure(f'[jobs.nightly]\nfolder = "{night.root.parent}"\ncommits = true')
    run = night.run()
    run.begin("build")
    night.wait(1)
    run.succeed("build")
    run.set_status("completed")
    night.wait(12)
    assert outcomes(night) == [("unfinished", "no_commit")]
    assert "it added no commit" in night.first("false_completion").message.summary


def test_an_overdue_run_pages_while_it_goes_on(night):
    declare(night, 'max_duration = "10s"')
    job = ClaudeTalk(night).work()
    night.wait(9)
    assert night.told() == []
    night.wait(2)
    assert "nightly is overdue" in night.first("stalled", severity="high").message.summary
    job.answer()
    job.exit()
    night.wait(4)
    assert outcomes(night) == [("unfinished", "overdue")]
    assert len(night.pages()) == 1
    assert night.of("stalled", state="resolved")


@pytest.mark.parametrize("keeps_logs", [True, False])
def test_only_a_new_commit_counts(tmp_path, keeps_logs):
    shop, tree = tmp_path / "shop", tmp_path / "tree"
    git(tmp_path, "init", "shop")
    git(shop, "config", "core.logAllRefUpdates", str(keeps_logs))
    git(shop, "commit", "--allow-empty", "-m", "Old")
    git(shop, "worktree", "add", str(tree), at=1.5e9 + 1)
    for ref in (shop / ".git/refs/heads").iterdir():
        os.utime(ref, (1e9, 1e9))

    def found():
        files = products.OwnersFiles(os.getuid())
        return [products.added_commit(files, git_folder_of(str(shop), str(each)), 1.5e9) for each in (shop, tree)]

    assert found() == [False, False]
    git(tree, "commit", "--allow-empty", "-m", "New", at=1.5e9 + 2)
    assert found() == [True, True]


def test_what_the_owner_may_not_see_is_not_there(tmp_path):
    write(tmp_path / "closed/plan.md", 2e9)
    (tmp_path / "closed").chmod(0o700)
    (tmp_path / "link.md").symlink_to(tmp_path / "closed/plan.md")

    def finds(uid, pattern):
        files = products.OwnersFiles(uid)
        files._may_enter[str(tmp_path)] = files._may_enter[str(tmp_path.parent)] = True
        return products.wrote_file(files, str(tmp_path), pattern, 1e9)

    tmp_path.chmod(0o755)
    patterns = ["closed/plan.md", "**/p*.md", "link.md"]
    assert [finds(os.getuid(), pattern) for pattern in patterns] == [True] * 3
    assert [finds(54321, pattern) for pattern in patterns] == [False] * 3
    (tmp_path / "closed").chmod(0o755)
    assert [finds(54321, pattern) for pattern in patterns] == [True] * 3
