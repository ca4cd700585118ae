"""Workers that serve several runs, agents started by agents, and idle runs. The runs are hand-made facts."""

import pytest

from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import LEADER
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.fold import fold
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RunState, TaskState
from crewwatch.procs.claims import Claim, ProcessTraits
from crewwatch.procs.sampler import ProcessSampler
from crewwatch.procs.sockets import Traffic
from tests.support.proc import FakeProc

MB = 2**20
TRAITS = {
    "chat": ProcessTraits(reads_show_stream=False, names_own_pids=False, outlives_runs=True),
    "crew": ProcessTraits(),
}


class Bench:
    """Each process holds a different power of two in megabytes, so a sum names its parts."""

    def __init__(self, folder):
        self.proc = FakeProc(folder)
        self.runs = {}
        self.offered = []
        self.told = []
        self.restart()

    def restart(self):
        self.sampler = ProcessSampler(self._claim, lambda key: TRAITS[key.source], self.proc.kernel)

    @property
    def now(self):
        return Now(self.proc.uptime, self.proc.uptime)

    def spawn(self, megabytes, parent=None, name="tool", load=None, **env):
        return self.proc.spawn(name, parent, env, rss=megabytes * MB, **load or {})

    def open(self, source, name):
        run = self.runs[RunKey(source, "/root", name)] = Run(RunKey(source, "/root", name))
        self.tell(run, f.Behind(False), f.RunStatus(RunState.RUNNING, self.now.wall))
        return run

    def chat(self, name, agent):
        run = self.open("chat", name)
        at = self.now.wall
        self.tell(run, f.TaskStarted("agent", at), f.Spawned("agent", at, agent.pid), f.SignOfLife("agent", at))
        return run

    def tell(self, run, *facts):
        for fact in facts:
            fold(run, fact, self.now)

    def wait(self, seconds):
        for _ in range(seconds):
            self.proc.advance(1)
            for key, facts in self.sampler.sample(self.runs, self.now).items():
                self.tell(self.runs[key], *facts)
                self.told += facts

    def _claim(self, view):
        self.offered.append((view.pid, view.name))
        if crew := view.variable("CREW"):
            return Claim(RunKey("crew", "/root", crew), "build", int(view.variable("LEADER")))
        if thread := view.variable("THREAD"):
            return Claim(RunKey("chat", "/root", thread), "agent", None)
        return None


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path / "proc")
    bench.wait(1)
    return bench


def held(run, task="agent"):
    return run.tree_of(task).rss // MB


@pytest.mark.parametrize("children_first", [False, True])
def test_a_shared_holder_is_charged_once_and_its_commands_go_by_their_claim(bench, children_first):
    holder = bench.spawn(1, load={"cpu": 50})
    if not children_first:
        one, two = bench.chat("one", holder), bench.chat("two", holder)
        bench.wait(1)
    bench.spawn(2, holder)
    bench.spawn(8, bench.spawn(4, holder, THREAD="two"))
    bench.spawn(16, holder, THREAD="one")
    bench.wait(1)
    if children_first:
        one, two = bench.chat("one", holder), bench.chat("two", holder)
    bench.wait(2)
    assert (held(one), held(two)) == (1 + 2 + 16, 4 + 8)
    assert [(run.tree_of("agent").cpu_pct, run.tree_of("agent").has_worker) for run in (one, two)] == [
        (50, True),
        (0, True),
    ]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_holder_that_leaves_a_run_takes_its_helpers_to_the_next(bench, overlap):
    holder = bench.spawn(1)
    bench.spawn(2, holder)
    bench.spawn(4, THREAD="one")
    one = bench.chat("one", holder)
    bench.wait(2)
    two = bench.chat("two", holder)
    bench.wait(1 if overlap else 0)
    bench.tell(one, f.Exited("agent", bench.now.wall, holder.pid))
    bench.wait(2)
    assert (held(one), held(two)) == (4, 1 + 2)


def test_a_holder_that_leaves_for_no_other_run_takes_its_whole_family(bench):
    holder = bench.spawn(1)
    bench.spawn(4, bench.spawn(2, holder))
    bench.spawn(16, bench.spawn(8, holder))
    run = bench.chat("one", holder)
    bench.wait(2)
    assert held(run) == 31
    bench.tell(run, f.Exited("agent", bench.now.wall, holder.pid))
    bench.wait(2)
    assert held(run) == 0


def test_under_a_shared_holder_a_command_waits_for_its_own_conversation(bench):
    holder = bench.spawn(1)
    one = bench.chat("one", holder)
    two = bench.chat("two", holder)
    bench.wait(1)
    command = bench.spawn(2, holder, THREAD="three")
    bench.spawn(4, holder, CREW="elsewhere", LEADER=1)
    bench.wait(2)
    assert (held(one), held(two)) == (1 + 4, 0)
    three = bench.open("chat", "three")
    bench.wait(1)
    assert (held(three), three.tree_of("agent").procs[command.pid].role) == (2, "child")


def test_under_a_holder_of_one_conversation_an_inherited_marker_does_not_count(bench):
    holder = bench.spawn(1)
    run = bench.chat("one", holder)
    bench.wait(1)
    bench.spawn(2, holder, THREAD="of the agent that started this one")
    bench.wait(2)
    assert held(run) == 1 + 2


def test_an_outer_run_that_opens_later_does_not_take_the_inner_agent(bench):
    outer_agent = bench.spawn(1)
    inner_agent = bench.spawn(2, outer_agent)
    inner = bench.chat("inner", inner_agent)
    bench.wait(2)
    outer = bench.chat("outer", outer_agent)
    bench.wait(1)
    assert (held(outer), held(inner)) == (1, 2)
    assert not any(isinstance(fact, f.Sample) and fact.gone for fact in bench.told)


def test_a_process_that_came_and_went_between_samples_hides_no_later_one(bench):
    agent = bench.spawn(1)
    run = bench.chat("one", agent)
    bench.wait(1)
    bench.proc.kill(bench.spawn(2, agent))
    bench.spawn(4, agent)
    bench.wait(1)
    assert held(run) == 1 + 4


def test_a_process_that_gets_its_marker_just_after_it_began_is_found_at_the_next_sample(bench):
    run = bench.chat("one", bench.spawn(1))
    short_lived = bench.spawn(2)
    late = bench.spawn(4)
    bench.wait(1)
    bench.proc.kill(short_lived)
    (bench.proc.path / f"{late.pid}/environ").write_text("THREAD=one\0")
    bench.wait(1)
    assert held(run) == 1 + 4


def test_a_leader_is_found_although_its_workers_were_named_first(bench):
    leader = bench.spawn(1)
    worker = bench.spawn(2, leader)
    run = bench.open("crew", "team")
    at = bench.now.wall
    bench.tell(run, f.TaskStarted("build", at), f.Spawned("build", at, worker.pid), f.Leader(leader.pid, at))
    bench.wait(1)
    assert (run.leader.alive, held(run, LEADER), held(run, "build")) == (True, 1, 2)


def test_what_a_dead_agent_leaves_stays_with_its_run(bench):
    agent = bench.spawn(1)
    bench.spawn(2, agent)
    run = bench.chat("one", agent)
    bench.wait(2)
    bench.proc.kill(agent)
    bench.tell(run, f.Exited("agent", bench.now.wall, agent.pid))
    bench.wait(2)
    assert (held(run), list(run.processes.ended)) == (2, [agent.pid])


@pytest.mark.parametrize("inner_first", [False, True])
def test_an_agent_that_a_tool_starts_is_a_run_of_its_own(bench, inner_first):
    agent = bench.spawn(1)
    shell = bench.spawn(2, agent)
    nested = bench.spawn(4, shell)
    tool = bench.spawn(8, nested)
    for name in ("inner", "outer") if inner_first else ("outer", "inner"):
        bench.chat(name, nested if name == "inner" else agent)
        bench.wait(2)
    inner, outer = (bench.runs["chat", "/root", name] for name in ("inner", "outer"))
    bench.tell(outer, f.ToolStarted("agent", bench.now.wall, "bash", 1))
    tool.cpu = 100
    bench.wait(10)
    assert (held(outer), held(inner)) == (1 + 2, 4 + 8)
    assert outer.tasks["agent"].silence(bench.now) == 0

    for process in (tool, nested, shell):
        bench.proc.kill(process)
    bench.wait(5)
    assert (outer.tree_of("agent").cpu_seconds, inner.tree_of("agent").cpu_seconds) == (0, 10)
    assert outer.tasks["agent"].silence(bench.now) == 5


def test_an_outer_run_that_is_restored_first_does_not_keep_the_inner_agent(bench):
    agent = bench.spawn(1)
    nested = bench.spawn(2, agent)
    bench.spawn(4, nested)
    outer, inner = bench.chat("outer", agent), bench.chat("inner", nested)
    bench.wait(2)
    bench.restart()
    del bench.runs[inner.key]
    bench.wait(1)
    bench.runs[inner.key] = inner
    bench.wait(2)
    assert (held(outer), held(inner)) == (1, 2 + 4)


@pytest.mark.parametrize("background", [False, True])
def test_the_crew_that_a_conversation_starts_is_not_its_tools(bench, background):
    agent = bench.spawn(1)
    bench.spawn(2, agent)
    chat = bench.chat("chat", agent)
    bench.wait(1)
    leader = bench.spawn(4, agent) if background else agent
    bench.spawn(16, bench.spawn(8, leader, CREW="crew", LEADER=leader.pid))
    bench.wait(2)
    crew = bench.open("crew", "crew")
    bench.tell(crew, f.Leader(leader.pid, bench.now.wall), f.TaskStarted("build", bench.now.wall))
    bench.wait(2)
    assert (held(chat), held(crew, ""), held(crew, "build")) == ((1 + 2, 4, 24) if background else (2, 1, 24))


@pytest.mark.parametrize("owned", [False, True])
def test_a_process_is_offered_again_under_its_new_name(bench, owned):
    agent = bench.spawn(1)
    bench.chat("chat", agent)
    process = bench.spawn(2, agent if owned else None, "node")
    bench.wait(4)
    process.name = "pi"
    bench.wait(4)
    assert bench.offered.count((process.pid, "pi")) == 1


def test_an_idle_run_hears_of_real_changes_only(bench):
    agent = bench.spawn(100, load={"cpu": 1, "growth": 10_000})
    run = bench.chat("chat", agent)
    bench.tell(run, f.TaskStatus("agent", TaskState.IDLE), f.RunStatus(RunState.IDLE, bench.now.wall))
    bench.wait(5)
    bench.told.clear()
    bench.wait(60)
    assert bench.told == []

    agent.rss = 900 * MB
    agent.cpu = 100
    bench.wait(7)
    assert (held(run), run.tree_of("agent").cpu_pct) == (900, pytest.approx(100))
    agent.cpu = 0
    bench.spawn(1, agent)
    bench.wait(3)
    assert (held(run), run.tree_of("agent").cpu_pct) == (901, 0)


@pytest.mark.parametrize(
    ("load", "silent"), [({"streaming": 200}, False), ({"receiving": 2000}, True)], ids=["socket", "other reads"]
)
def test_only_socket_bytes_count_where_reads_mean_nothing(bench, load, silent):
    run = bench.chat("chat", bench.spawn(1, load=load))
    bench.tell(run, f.TaskStarted("subagent", bench.now.wall), f.SignOfLife("subagent", bench.now.wall))
    bench.wait(12)
    assert [task.silence(bench.now) > 3 for task in run.tasks.values()] == [silent, silent]


def test_a_request_that_is_refused_again_and_again_is_no_stream(bench):
    agent = bench.spawn(1)
    run = bench.chat("chat", agent)
    for attempt in range(6):
        agent.socket = Traffic(sent=50_000 * attempt, received=300 * attempt)
        bench.wait(3)
    assert run.tasks["agent"].silence(bench.now) == 18
