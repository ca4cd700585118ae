"""Which process has which conversation."""

import pwd
from types import SimpleNamespace

import msgspec

from crewwatch.sources.registry import sources_for
from tests.support.conversations import PRICES, ClaudeTalk, CodexTalk, PiTalk


def test_of_two_agents_in_one_folder_the_page_names_the_one_that_was_killed(night, start):
    victim, other = start(), start()
    victim.work()
    other.work()
    night.wait(4)
    victim.kill()
    night.wait(2)
    other.answer()
    night.wait(4)
    other.exit()
    night.wait(4)
    page = night.first("worker_died").message
    assert (page.run, page.context["pid"], len(night.told())) == (victim.run, victim.process.pid, 1)


def test_two_pis_that_cannot_be_told_apart_are_unknown_until_one_runs_a_tool(night):
    first, second = PiTalk(night), PiTalk(night)
    first.work()
    second.work()
    night.wait(8)
    assert [view.tasks[0].pid for view in night.monitor.run_views()] == [None, None]
    second.command()
    night.wait(3)
    assert [night.task(talk, "agent").pid for talk in (first, second)] == [first.process.pid, second.process.pid]


def test_of_two_conversations_that_one_pi_may_have_it_gets_the_one_written_last(night):
    night.stop()
    earlier = PiTalk(night).work()
    night.pass_time(1)
    later = PiTalk(night, started=False).work()
    night.pass_time(1)
    earlier.call("ls")
    night.wait(6)
    assert [night.task(talk, "agent").pid for talk in (earlier, later)] == [earlier.process.pid, None]


def test_a_conversation_is_not_concluded_while_a_process_that_may_have_it_lives(night):
    jobs = [PiTalk(night), PiTalk(night)]
    for job in jobs:
        job.work().answer()
    night.wait(8)
    assert [(view.status, view.tasks[0].pid) for view in night.monitor.run_views()] == [("idle", None)] * 2


def test_a_job_that_began_before_the_daemon_is_found(night, start):
    night.stop()
    for path in night.state.iterdir():
        path.unlink()
    job = start().work()
    night.pass_time(5)
    night.wait(4)
    assert night.task(job, "agent").pid == job.process.pid
    job.kill()
    night.wait(2)
    assert night.pages() == [("worker_died", "agent")]


def test_a_job_with_no_home_variable_is_found(night, start, monkeypatch):
    job = start()
    monkeypatch.setattr(pwd, "getpwuid", {1234: SimpleNamespace(pw_dir=str(job.home))}.__getitem__)
    (job.proc_folder / "environ").write_text("PATH=/bin\0")
    (job.proc_folder / "status").write_text("Uid:\t1234\n")
    job.work()
    night.wait(4)
    job.kill()
    night.wait(2)
    assert night.pages() == [("worker_died", "agent")]


def test_pi_is_found_under_the_name_of_its_rpc_entry(night, monkeypatch):
    monkeypatch.setattr(PiTalk, "program", "pi-rpc")
    job = PiTalk(night).work()
    night.wait(4)
    job.kill()
    night.wait(2)
    assert night.pages() == [("worker_died", "agent")]


def test_a_restart_keeps_the_process_and_counts_nothing_twice(night, start):
    job = start().work()
    night.wait(5)
    night.stop()
    job.call("ls")
    night.wait(5)
    assert night.task(job, "agent").pid == job.process.pid
    assert msgspec.to_builtins(night.view(job).tokens) == job.tokens
    assert night.told(low=True) == []


def test_of_two_jobs_that_ended_while_the_daemon_was_down_only_the_killed_one_pages(night, start):
    killed = start().work()
    night.wait(4)
    finished = start().work()
    night.wait(4)
    night.stop()
    killed.kill()
    finished.answer()
    finished.exit()
    night.pass_time(60)
    night.wait(15)
    assert [(heard.message.rule, heard.message.run) for heard in night.heard] == [("worker_died", killed.run)]


def test_a_resumed_conversation_is_bound_to_its_new_process(night, start):
    job = start().work()
    night.wait(4)
    job.answer()
    job.exit()
    night.wait(20)
    job.start()
    job.work()
    night.wait(5)
    assert night.task(job, "agent").pid == job.process.pid
    assert msgspec.to_builtins(night.view(job).tokens) == job.tokens
    job.kill()
    night.wait(2)
    assert night.told() == [("high", "worker_died", "agent")]


def test_a_process_that_begins_another_conversation_takes_its_death_along(night, start):
    first = start(attended=True).work()
    first.answer()
    night.wait(5)
    if isinstance(first, CodexTalk):
        first.descriptor.unlink()
    second = start(attended=True, process=first.process).work()
    night.wait(9)
    assert night.task(second, "agent").pid == first.process.pid
    assert first.run not in [view.run for view in night.monitor.run_views() if view.status != "completed"]
    second.kill()
    night.wait(2)
    assert [heard.message.run for heard in night.heard] == [second.run]


def test_the_death_of_a_shared_server_is_one_page(night):
    first = CodexTalk(night, attended=True).work()
    CodexTalk(night, attended=True, process=first.process).work()
    night.wait(5)
    first.kill()
    night.wait(5)
    assert night.told() == [("high", "worker_died", "agent")]


def test_a_stale_state_file_does_not_claim_a_later_process_with_its_pid(night):
    old = ClaudeTalk(night).work()
    night.wait(4)
    old.kill()
    night.wait(20)
    night.proc.last_pid = old.process.pid - 1
    assert ClaudeTalk(night, attended=True).process.pid == old.process.pid
    night.wait(10)
    assert night.monitor.run_views() == []


def test_the_death_of_a_crews_leader_is_one_page_for_the_crew_and_its_conversation(night):
    night.configure(PRICES, [night.folder / "dev/.pi/agent"])
    talk = PiTalk(night).work()
    talk.call("team")
    crew = night.run()
    crew.leader = talk.process
    crew.beat(talk.process.pid)
    crew.begin("build")
    night.wait(5)
    assert night.task(talk, "agent").processes == 1
    talk.kill()
    night.wait(8)
    assert (len(night.pages()), night.muted()) == (1, {("leader_died", "worker_died")})


def test_a_tool_shows_where_a_pi_that_hid_its_flags_keeps_its_files(night):
    night.configure(PRICES, [night.folder / "dev/.pi/agent", night.folder / "elsewhere"])
    job = PiTalk(night)
    job.root = night.folder / "elsewhere"
    job.work().call("make")
    night.proc.spawn("make", job.process, {"PI_SESSION_ID": job.run, "PI_SESSION_FILE": job.path})
    night.wait(10)
    assert night.task(job, "agent").pid == job.process.pid


def test_a_crews_worker_is_no_conversation_even_if_it_keeps_a_transcript(night):
    worker = PiTalk(night)
    (worker.proc_folder / "environ").write_text(f"HOME={worker.home}\0PI_CREW_KIND=subagent\0")
    night.wait(2)
    worker.work()
    night.wait(8)
    assert night.monitor.run_views() == []
    worker.fail("login")
    worker.exit(1)
    own = PiTalk(night).work()
    night.wait(8)
    assert ([view.run for view in night.monitor.run_views()], night.told()) == ([own.run], [])


def test_a_crews_worker_that_is_gone_is_known_by_its_prompt(night):
    worker = PiTalk(night, started=False)
    worker.write(type="session", id=worker.run, cwd=str(worker.folder))
    night.wait(5)
    worker.message("user", content="Task: # pi-crew Worker Runtime Context\nRun ID: team_1")
    worker.fail("login")
    night.wait(8)
    assert (night.monitor.run_views(), night.told()) == ([], [])
    assert list(sources_for([str(worker.root)])["pi"].listing()) == []


def test_a_job_that_is_stuck_before_its_first_record_is_a_stall(night):
    job = CodexTalk(night)
    night.wait(17)
    assert night.told() == [("medium", "stalled", "agent")]
    job.work()
    night.wait(8)
    assert night.of("stalled", state="resolved")
    assert night.task(job, "agent").pid == job.process.pid


def test_a_job_that_keeps_no_transcript_is_no_stall_and_its_death_shows(night):
    jobs = [CodexTalk(night, flags=["--ephemeral"]), ClaudeTalk(night), PiTalk(night)]
    jobs[1].say("busy")
    night.wait(16)
    assert night.told() == []
    for job in jobs:
        job.kill()
    night.wait(2)
    assert [heard.message.context["pid"] for heard in night.of("worker_died")] == [job.process.pid for job in jobs]
    assert all(heard.message.hint.endswith("so start it again.") for heard in night.of("worker_died"))
