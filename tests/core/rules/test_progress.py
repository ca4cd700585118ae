"""Loops, stalls and false completions at a real model's pace, and the healthy work that resembles them."""

import pytest

from tests.support.conversations import ClaudeTalk, CodexTalk, watch

THINK = 18


@pytest.fixture
def run(night):
    run = night.run()
    run.begin("build")
    return run


def call(night, run, command, result, *, takes=0, tool="bash"):
    """The monitor takes a turn for each call, and none in between."""
    night.pass_time(THINK - 1)
    run.call("build", tool, command)
    night.pass_time(takes)
    run.result("build", tool, result)
    night.wait(1)


def test_a_two_call_loop_pages_after_five_minutes(night, run):
    for _ in range(25):
        call(night, run, "rates.py", "Could not find the text", tool="edit")
        call(night, run, "rates.py", "RATE = 7", tool="read")
    assert night.told() == [("medium", "tool_loop", "build"), ("high", "tool_loop", "build")]


def test_a_cycle_of_eight(night, run):
    for step in range(40):
        call(night, run, f"step {step % 8}", "ok")
    assert night.told() == [("high", "tool_loop", "build")]


def test_a_loop_whose_output_differs_only_in_its_duration(night, run):
    for number in range(5):
        call(night, run, "pytest", f"1 failed, 41 passed in {9.8 + number / 10:.2f}s", takes=2)
    assert night.told() == [("medium", "tool_loop", "build")]


def test_the_same_call_many_times_in_one_reply_is_one_round(night, run):
    run.reply("build", "bash")
    for _ in range(10):
        run.record("build", "tool_execution_start", toolName="bash", args={"command": "true"})
    for _ in range(10):
        run.result("build", "bash", "")
    night.wait(3)
    assert night.told() == []


@pytest.mark.parametrize("commands", [["sleep 20; ci status"], ["sleep 20", "ci status"]])
def test_waiting_for_ci_raises_nothing(night, run, commands):
    for _ in range(60):
        for command in commands:
            call(night, run, command, "in_progress", takes=20 if "sleep" in command else 0)
    assert night.told() == []


def test_a_slow_command_again_and_again_never_pages(night, run):
    for _ in range(90):
        call(night, run, "./wait-for-ci", "not yet", takes=30)
    assert night.told() == [("medium", "tool_loop", "build")]
    assert night.first("tool_loop").second > 300


def test_calls_that_bring_nothing_new_in_no_fixed_order(night, run):
    commands = ["true", "pwd", "id", "ls", ":", "echo"]
    # Counting the ones in each number gives an order that never settles into a cycle.
    for number in range(230):
        command = f"cat {number}" if number % 25 == 0 else commands[number.bit_count() % len(commands)]
        call(night, run, command, command)
    assert night.told() == [("medium", "no_progress", "build"), ("high", "no_progress", "build")]
    for number in range(3):
        call(night, run, f"part{number}.py", "Edited.", tool="edit")
    assert night.of("no_progress", state="resolved")


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (lambda n: f"basket.py:{40 + n}: KeyError\n1 failed, 41 passed", [("medium", "no_progress", "build")]),
        (lambda n: f"{9 - n // 5} failed, {33 + n // 5} passed", []),
        (lambda n: "1 failed" if n % 10 else "42 passed", []),
        (lambda n: "42 passed, 0 failed", []),
    ],
    ids=["same", "fewer", "passes now and then", "passes"],
)
def test_new_edits_between_runs_of_the_tests(night, run, result, expected):
    for number in range(32):
        call(night, run, f"attempt {number}", "Edited.", tool="edit")
        call(night, run, "pytest", result(number))
    assert night.told() == expected
    call(night, run, "pytest", "42 passed")
    assert len(night.of("no_progress", state="resolved")) == len(expected)


def test_a_loop_whose_results_differ_in_pid_port_and_order(night, run):
    for number in range(7):
        call(night, run, "./smoke.sh", f"attempt {number}: cannot reach :{80 + number}\n\nCommand exited with code 7")
        call(night, run, "ps", "\n".join([f"{4100 + number} proxy", "1 init"][:: 1 if number % 2 else -1]))
    assert night.told() == [("medium", "tool_loop", "build")]


def test_a_loop_whose_calls_differ_in_their_description(night):
    watch(night)
    talk = ClaudeTalk(night).work()
    for number in range(5):
        arguments = {"command": "make", "description": f"Build it, try {number}"}
        talk.reply("tool_use", {"type": "tool_use", "id": talk.new_call(), "name": "Bash", "input": arguments})
        talk.result("nothing to do")
    night.wait(2)
    assert night.told() == [("medium", "tool_loop", "agent")]


def test_one_failure_that_a_pipe_hides_in_one_subagent_after_another(night):
    watch(night)
    talk = ClaudeTalk(night).work()
    for number in range(11):
        subagent = talk.delegate(f"helper{number}")
        subagent.prompt()
        for lines in (20, 40, 60):
            subagent.call(f"pnpm test 2>&1 | tail -{lines}")
            subagent.result("[ERR_PNPM_IGNORED_BUILDS] Ignored build scripts\n")
        subagent.answer()
        night.pass_time(70)
        night.wait(1)
    assert night.told() == [("medium", "no_progress", None)]
    assert "and 9 other tasks met the same failure 30 times" in night.first("no_progress").message.summary


def send_on(talk):
    """As a Stop hook or a goal does."""
    if isinstance(talk, ClaudeTalk):
        talk.message("user", "Carry on.", isMeta=True)
    else:
        talk.row("event_msg", type="task_started", turn_attribution={"turn_trigger": "goal"})


def notify(talk):
    talk.message("user", "<task-notification><task-id>b1</task-id></task-notification>")


def send_on_to_new_work(talk):
    send_on(talk)
    talk.call(f"touch {talk.replies}")
    talk.result("")


@pytest.mark.parametrize(
    ("kind", "go_on", "is_loop"),
    [
        (ClaudeTalk, send_on, True),
        (CodexTalk, send_on, True),
        (ClaudeTalk, send_on_to_new_work, False),
        (ClaudeTalk, notify, False),
        (CodexTalk, CodexTalk.prompt, False),
    ],
)
def test_answer_after_answer(night, kind, go_on, is_loop):
    watch(night)
    talk = kind(night).work()
    for number in range(24):
        talk.answer(f"Still waiting, {number}.")
        night.wait(3 if number > 19 else 0)
        go_on(talk)
    night.wait(2)
    assert night.told() == [("medium", "no_progress", "agent")] * is_loop


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("spawn /bin/bash EMFILE", [("medium", "no_progress", "build")]),
        ("cat: shop/part{}.py: Input/output error", [("medium", "no_progress", "build")]),
        ("(no output)", []),
        ("Successfully replaced text in src/errors/part{}.py.", []),
        ("error {}: expected a colon", []),
    ],
)
def test_many_different_calls_with_one_result(night, run, result, expected):
    for number in range(30):
        call(night, run, f"command {number}", result.format(number))
    assert night.told() == expected


@pytest.mark.parametrize(("between", "expected"), [(3, [("medium", "no_progress", "build")]), (25, [])])
def test_compaction_after_compaction(night, run, between, expected):
    for _ in range(6):
        run.work("build", between)
        run.api_error("build", error="400: the prompt is too long")
        run.record("build", "compaction_end")
        night.wait(2)
    assert night.told() == expected


def test_requests_that_time_out_are_one_page_at_twice_the_limit(night, run):
    began = night.second
    for _ in range(9):
        night.skim(300)
        run.api_error("build", error="Request timed out.")
    night.wait(2)
    assert night.pages() == [("stalled", "build")]
    page = night.first("stalled", severity="high")
    assert 360 <= page.second - began < 370
    assert "only failed requests" in page.message.summary
    assert not night.of("stalled", state="resolved")


def test_a_good_reply_may_stream_for_long_after_an_error(night, run):
    run.api_error("build")
    run.workers["build"].receiving = 1100
    night.skim(400)
    assert night.told() == []


def test_a_long_pause_between_retries_is_no_second_page(night, run):
    run.api_error("build", 9)
    night.skim(400)
    assert night.told() == [("high", "api_error_storm", "build")]


def test_a_silent_command_is_named_before_pi_crew_ends_it(night, run):
    shell = run.command("build", "bash")
    program = night.proc.spawn("psql", shell)
    night.skim(540)
    assert f"in bash, running psql (pid {program.pid}), for 8m" in night.first("stalled").message.summary


@pytest.mark.parametrize(("cpu", "expected"), [(0, [("medium", "stalled", "build")]), (60, [])])
def test_a_call_that_prints_and_never_returns(night, run, cpu, expected):
    run.command("build", "node", cpu=cpu)
    for _ in range(95):
        run.record("build", "tool_execution_update")
        night.pass_time(19)
        night.wait(1)
    assert night.told() == expected


@pytest.mark.parametrize(
    ("tool", "expected"), [("ask", [("high", "false_completion", "build")]), ("submit_result", [])]
)
def test_a_worker_exits_inside_a_call(night, run, tool, expected):
    run.call("build", tool, "Which?")
    run.end_worker("build")
    run.finish("build")
    night.wait(3)
    assert night.told() == expected


def test_an_answer_that_hits_the_output_limit(night, run):
    run.reply("build", stopReason="length")
    run.end_worker("build")
    run.finish("build")
    night.wait(3)
    assert "cut off" in night.first("false_completion", severity="high").message.summary


@pytest.mark.parametrize("reads_only", [[], ["review"]])
def test_a_clean_tree_is_no_sign_that_nothing_was_done(night, run, reads_only):
    run.begin("review")
    for task in reads_only:
        run.event("task.attention", task, reason="completion_guard")
    run.succeed("build")
    run.succeed("review")
    run.set_status("completed", goalAchieved=False)
    night.wait(5)
    assert night.told() == []


def test_a_backlog_is_spent_when_it_was_written(night, run):
    for _ in range(30):
        night.pass_time(60)
        run.reply("build", usage={"input": 9, "output": 9, "cost": {"total": 1.6}})
    night.wait(3)
    assert not night.of("spend_rate")


def test_a_call_that_has_printed_for_long_before_watching_began_is_a_stall(night):
    run = night.run(watched=False)
    run.begin("build")
    run.command("build", "node")
    for _ in range(40):
        night.pass_time(60)
        run.record("build", "tool_execution_update")
        run.event("task.progress", "build", eventType="tool_execution_update", lastActivityAt=run.now())
    run.beat(run.leader.pid)
    night.wait(20)
    assert night.told() == [("medium", "stalled", "build")]
