"""What ordinary users get from the system daemon. `test_systemd.py` has real users under the real unit."""

import asyncio
import contextlib
import os
import socket
import time
from types import SimpleNamespace

import msgspec
import pytest

from crewwatch.access import answering, listener, requests
from crewwatch.access.answering import MAX_SILENCES, Answers
from crewwatch.access.client import SystemDaemon
from crewwatch.access.viewer import Viewer
from crewwatch.core.alerting.marks import Marks, silence_from, silence_view
from crewwatch.core.alerting.messages import DaemonView, OutputView, Status, notice
from crewwatch.core.errors import UsageError
from crewwatch.core.model.facts import Silence
from crewwatch.daemon import control
from crewwatch.system import folders, fs, users
from crewwatch.top.feeds import HostFeed
from tests.support.crew import Crew
from tests.top.test_app import watching

# Users with no name, who are known by their numbers.
OWNERS = {"garden": "61001", "merger": "61002"}
READING = [
    "status --all",
    "top",
    "alerts --all",
    "jobs",
    "usage --by project --by job --by run",
    "silence --list",
    "show latest",
]


@pytest.fixture
def team(night, cli, monkeypatch):
    """Runs a command as the owner of a project, or as root."""

    def stat(path):
        return SimpleNamespace(st_uid=next((int(uid) for name, uid in OWNERS.items() if f"/{name}" in path), 0))

    def run(project, words, **how):
        answers = Answers(Viewer(OWNERS.get(project, "root"), project == "root"), night.state, night.settings)
        monkeypatch.setattr(SystemDaemon, "_exchange", lambda _, data: answers.reply(data))
        return cli(*words.split(), **how)

    monkeypatch.setattr(users, "fs", SimpleNamespace(stat=stat, lstat=fs.lstat))
    folders.USERS_SOCKET.touch()
    watch_both(night)
    return run


def watch_both(night, settings=""):
    night.configure(settings, [night.folder / name for name in OWNERS])


def failed_run(night, project):
    run = night.run(night.folder / project / ".crew")
    run.begin("build")
    run.reply("build")
    run.crash("build", f"Cannot open {project}.txt")
    run.end_failed()
    night.wait(6)
    return run


def all_that_is_read(team, project):
    printed = [team(project, words + form) for words in READING for form in ("", " --json")]
    return "".join(each.out + each.err for each in printed)


@pytest.mark.parametrize("shares_a_job", [False, True])
def test_no_command_tells_of_another_users_work(night, team, shares_a_job):
    settings = f"""
        [rules.budget]
        daily = 0.000001
        [roots."{night.folder}/merger".rules.budget]
        daily = 0.000001
        [rules.spend_rate]
        per_hour = 0.000001
        [jobs.merger-audit]
        folder = "{night.folder}/merger/audit"
        every = "1d"
    """
    watch_both(night, settings + ('[jobs.crews]\nsource = "pi-crew"' if shares_a_job else ""))
    own = failed_run(night, "garden")
    others = failed_run(night, "merger")
    night.run(night.folder / "merger/.crew").begin("plan")
    night.disk_free = 1e6
    night.wait(40)
    team("root", "silence --project merger --for 1h")
    team("root", "silence --rule stalled --comment merger --for 1h")
    team("merger", "silence --for 1h")

    seen = all_that_is_read(team, "garden")
    assert own.name in seen
    assert [secret for secret in ("merger", others.name, OWNERS["merger"]) if secret in seen] == []
    alerts = {alert["rule"]: alert for alert in team("garden", "alerts --json").json}
    assert alerts.keys() >= {"task_failed", "budget", "spend_rate", "disk_exhaustion"}
    assert (alerts["budget"]["value"], alerts["disk_exhaustion"]["value"]) == (None, 1e6)
    assert [job["runs"] for job in team("garden", "jobs --json").json["jobs"]] == [1]
    assert team("garden", "usage --json").json["total"]["runs"] == 1
    assert [silence["rule"] for silence in team("garden", "silence --list --json").json] == ["stalled"]
    assert others.name in all_that_is_read(team, "root")


def test_a_shared_job_does_not_show_another_users_run_of_the_same_name(night, team):
    watch_both(night, '[jobs.crews]\nsource = "pi-crew"')
    others = failed_run(night, "merger")
    night.wait(10)
    own = Crew(night.folder / "garden/.crew", others.name, lambda: night.wall)
    own.set_status("completed")
    night.wait(20)
    (job,) = team("garden", "jobs --json").json["jobs"]
    assert job["failed"] == 0
    assert team("root", "jobs --json").json["jobs"][0]["failed"] == 1


def test_a_user_acknowledges_only_their_own_alerts(night, team):
    failed_run(night, "garden")
    failed_run(night, "merger")
    night.run(night.folder / "garden/.crew").begin("plan")
    night.disk_free = 1e6
    night.wait(6)
    others = night.first("task_failed", project="merger").message
    disk = night.first("disk_exhaustion").message
    assert "No alert on this host has the id" in team("garden", f"ack {others.id}", expect=2).err
    assert "only root can acknowledge" in team("garden", f"ack {disk.id}", expect=2).err
    assert {alert["project"] for alert in team("garden", "ack --all --json").json} == {"garden"}
    assert SystemDaemon(folders.USERS_SOCKET).acknowledge([others, disk]) == []
    assert {alert["id"] for alert in team("root", "alerts --json").json} >= {others.id, disk.id}


def test_top_shows_silences_and_acknowledges_a_users_own_alert(night, team):
    failed_run(night, "garden")
    failed_run(night, "merger")
    team("garden", "status")

    async def story():
        async with watching(HostFeed(SystemDaemon(folders.USERS_SOCKET), lambda: night.settings)) as person:
            assert "merger" not in await person.sees("garden task_failed")
            await person.press("enter")
            assert "merger" not in await person.sees(r"HIGH task_failed in garden.*garden\.txt.*Back")
            await person.press("escape", "s")
            await person.sees("Silence task_failed")
            await person.press("enter")
            await person.sees(r"\(silenced\) garden task_failed")
            await person.press("a")
            await person.sees("Alerts none, 1 acknowledged")

    asyncio.run(story())
    assert [silence["user"] for silence in team("root", "silence --list --json").json] == [OWNERS["garden"]]
    assert {alert["project"] for alert in team("root", "alerts --json").json} == {"merger"}


@pytest.mark.parametrize("first_owner", ["merger", "garden"])
def test_a_job_that_never_ran_is_missed_by_the_owner_of_its_folder(night, team, first_owner):
    watch_both(night, f'[jobs.audit]\nfolder = "{night.folder}/{first_owner}/audit"\nevery = "1h"')
    night.wait(5)
    watch_both(night, f'[jobs.audit]\nfolder = "{night.folder}/merger/audit"\nevery = "1h"')
    night.wait(5)
    night.pass_time(3 * 3600)
    night.wait(70)
    missed = night.first("job_missed").message
    assert [alert["id"] for alert in team("merger", "alerts --json").json] == [missed.id]
    assert [job["job"] for job in team("merger", "jobs --json").json["jobs"]] == ["audit"]
    assert (team("garden", "alerts --all --json").json, team("garden", "jobs --json").json["jobs"]) == ([], [])
    team("merger", f"ack {missed.id}")


def test_another_users_run_is_not_given_by_its_number(night, team):
    failed_run(night, "merger")
    team("garden", "status")
    with pytest.raises(UsageError, match="no such run of yours"):
        SystemDaemon(folders.USERS_SOCKET).ask(requests.AskRun(1), requests.RunRecord)


def test_a_users_silence_with_no_scope_mutes_nobody_else(night, team):
    silence = team("garden", "silence --for 1h --json").json
    failed_run(night, "garden")
    failed_run(night, "merger")
    worker = night.run(night.folder / "garden/.crew").begin("plan")

    def leak():
        worker.rss += 3e8

    night.wait(40, leak)
    assert [heard.message.project for heard in night.of("task_failed")] == ["merger"]
    assert night.first("memory_exhaustion").message.project == "garden"
    for project, named in {"garden": "garden", "merger": None}.items():
        (alert,) = team(project, "alerts --rule memory_exhaustion --json").json
        assert (alert["project"], alert["silenced_by"]) == (named, None)
    assert "You have no silence" in team("merger", f"silence --remove {silence['id']}", expect=2).err
    assert "only root can silence" in team("garden", "silence --rule budget --for 1h", expect=2).err
    team("garden", f"silence --remove {silence['id']}")


def test_a_users_silence_stays_theirs_in_the_fleet():
    published = silence_from(silence_view(Silence("a", 100.0, user="ada")))
    assert Marks(silences=[published]).silence_for(notice("host_offline", "high", "devbox", "", "", 0.0), 0.0) is None


def test_a_request_cannot_say_whose_silence_it_is_and_there_is_a_most(team):
    team("garden", "status")
    daemon = SystemDaemon(folders.USERS_SOCKET)
    forged = Silence("0123abcd", time.time() + 60, user=OWNERS["merger"])
    kept = [daemon.set_silence(forged) for _ in range(MAX_SILENCES)]
    assert ({each.user for each in kept}, len({each.id for each in kept})) == ({OWNERS["garden"]}, MAX_SILENCES)
    assert "which is the most" in team("garden", "silence --for 1h", expect=2).err
    team("merger", "silence --for 1h")


def test_an_outputs_error_and_the_hosts_notices_keep_their_words():
    daemon = DaemonView(running=True, age_s=0, outputs={"hook": OutputView(waiting=3, error="merger")})
    summary = notice("daily_summary", "low", "devbox", "merger failed", "merger", 0.0)
    seen = Viewer("ada").status(Status(daemon=daemon, alerts=[summary], runs=[]))
    assert seen.daemon.outputs["hook"].error
    assert b"merger" not in msgspec.json.encode(seen)


def test_a_failure_does_not_pass_its_words_to_the_user(night, team):
    (night.state / "silences.json").write_text('[{"id": "a", "until": "merger"}]')
    answers = Answers(Viewer("ada"), night.state, night.settings)
    reply = msgspec.msgpack.decode(answers.reply(msgspec.msgpack.encode(requests.AskSilences())))
    assert reply["problem"].startswith("The system's daemon could not answer")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "does not know this request"),
        (b"\x91" * 100_000, "does not know this request"),
        (b"x" * (requests.MAX_REQUEST + 1), "at most"),
        (msgspec.msgpack.encode(requests.AskAlerts(float("nan"))), "negative"),
    ],
    ids=["empty", "nested", "large", "nan"],
)
def test_a_bad_request_is_refused(night, data, words):
    assert words in msgspec.msgpack.decode(Answers(Viewer("ada"), night.state, night.settings).reply(data))["problem"]


def test_the_users_own_daemon_and_a_named_folder_win(night, team):
    failed_run(night, "garden")
    assert team("garden", "alerts --json").json
    assert team("garden", f"alerts --json --state-dir {night.folder}/empty").json == []
    own_daemon = control.lock(folders.state_dir())
    assert team("garden", "alerts --json").json == []
    os.close(own_daemon)


def test_a_flood_of_requests_reaches_the_daemons_loop_once_a_second(team, monkeypatch):
    asked = []
    monkeypatch.setattr(control, "ask", asked.append)
    monkeypatch.setattr(answering, "time", SimpleNamespace(monotonic=lambda: 0.0))
    for _ in range(3):
        team("garden", "status --json")
    assert len(asked) == 1


def test_one_user_gets_one_process_and_a_short_queue(night, monkeypatch):
    started = []
    start = listener.subprocess.Popen
    monkeypatch.setattr(listener.subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    with contextlib.chdir(night.folder), contextlib.ExitStack() as stack:
        users_end = listener.UserListener(listener.Path("short.sock"), night.state)
        users_end.configure(night.settings)
        idle = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(30)]
        for link in idle:
            link.connect("short.sock")
        idle[-1].settimeout(4)
        assert idle[-1].recv(1) == b""
        assert len(started) == 1
        users_end.configure(night.settings)
    assert started[0].wait(30) == 0
