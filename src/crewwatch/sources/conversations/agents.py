"""The live processes of one agent, and which conversation each of them has."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now
from crewwatch.core.text import label
from crewwatch.procs.exits import ExitWatch
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.stops import surroundings_of
from crewwatch.procs.view import ProcessView
from crewwatch.sources.conversations.dialect import INTERPRETERS, Dialect, Held, Launch
from crewwatch.sources.conversations.endings import Exit
from crewwatch.sources.conversations.events import Event

# A young process is looked at every second until it has a conversation. Others wait for a sign, or this long.
_YOUNG = 30.0
_RESTING = 300.0
# A process that has ended may still turn out to be the one that wrote a transcript.
_KEEP_ENDED = 600.0
_MAX_AGENTS = 2000
_MAX_TOOLS = 64
_ONLY_PRINTS = frozenset({"--help", "-h", "--version"})


class Agent:
    """One process of the agent."""

    def __init__(self, view: ProcessView, launch: Launch, roots: list[str]) -> None:
        self.view = view
        self.launch = launch
        self.roots = roots  # as the daemon reaches them
        self.inner_pid = view.inner_pid
        self.uid = view.uid if launch.reports_folder else None
        self.reports_folder = view.reachable(launch.reports_folder) if launch.reports_folder else None
        self.folder = label(view.cwd, 4096)
        self.started_at = view.started_at
        self.surroundings = surroundings_of(view.bare())
        # `timeout` keeps Ctrl-C from its command, and sends signals that look like a person's.
        self.at_terminal = view.has_terminal and all(each.name != "timeout" for each in view.ancestors())
        self.held: dict[str, Held] | None = None  # by run; None while the process does not say
        self.paths: dict[str, str] = {}  # the transcripts that it has named, and where the daemon finds them
        self.marked = ""  # the conversation that its latest tool named
        self.tools: list[tuple[str, ProcessView]] = []  # commands, with the conversation or subagent that each names
        self.guessed = ""  # the conversation that it was matched with, if it does not say
        self.used = False  # whether it has had a conversation
        self.first_run = ""  # the first that it had
        # The name of the run that stands for a job with no transcript.
        self.stand_in = f"pid-{view.pid}-{view.stat.start}"
        self.stood_in = False  # or has turned out to need no such run
        self.exit: Exit | None = None
        self.alive_at = math.inf  # once it has ended, the last time at which it may have been alive
        self.looked_t = NEVER
        self._watch = ExitWatch(view.pid, view.stat.start, view.proc)

    def check_alive(self, wall: float) -> bool:
        if self.exit is None and (ending := self._watch.poll()) is not None:
            self.exit = Exit(wall, ending.code, ending.signal, self.at_terminal)
            self.alive_at = wall
            self.close()
        return self.exit is None

    def has(self, run: str) -> bool:
        if run == self.stand_in:
            return not self.used
        return run == self.guessed if self.held is None else run in self.held

    def take(self, run: str) -> None:
        if run == self.stand_in:
            return
        self.used = True
        self.first_run = self.first_run or run
        self.guessed = run
        if self.marked != run:
            self.marked = ""

    def let_go(self, run: str) -> None:
        """Once a process has ended, its conversation is concluded only once."""
        if self.exit:
            self.used = True
            self.guessed = self.marked = ""
            if self.held:
                self.held.pop(run, None)

    def add_tool(self, marker: str, view: ProcessView) -> None:
        if len(self.tools) >= _MAX_TOOLS:
            self._forget_ended_tools()
        if len(self.tools) < _MAX_TOOLS:
            self.tools.append((marker, view.bare()))

    def _forget_ended_tools(self) -> None:
        self.tools = [(marker, view) for marker, view in self.tools if view.again()]

    def runs_tool(self, name: str, since: float) -> bool:
        self._forget_ended_tools()
        return any(marker in (name, "") and view.started_at >= since for marker, view in self.tools)

    def close(self) -> None:
        self._watch.close()


class Agents:
    def __init__(
        self, dialect: Dialect, allows: Callable[[str], bool], run_of: Callable[[Agent, str], str | None]
    ) -> None:
        """`allows` is asked about each root, and `run_of` about each transcript that a process holds."""
        self._dialect = dialect
        self._allows = allows
        self._run_of = run_of
        self._agents: dict[tuple[int, int], Agent] = {}
        self._any: ProcessView | None = None  # leads to the others
        self._search_t = NEVER
        self.news: list[Agent] = []  # those that are new, or hold other conversations than before

    def __iter__(self) -> Iterator[Agent]:
        return (agent for agent in self._agents.values() if not agent.launch.foreign)

    def foreign(self) -> list[Agent]:
        return [agent for agent in self._agents.values() if agent.launch.foreign]

    @property
    def can_see(self) -> bool:
        """False until the sampler has offered a process, and so always in a command that only reads files."""
        return self._any is not None

    @property
    def host(self) -> ProcessView:
        """Any process, for what it tells of the host. Check `can_see` first."""
        assert self._any is not None
        return self._any

    @cached_property
    def boot(self) -> str:
        return Kernel(self.host.proc).boot_id()

    def is_child_of_another(self, agent: Agent) -> bool:
        """Such a process may only be a command that was seen between its fork and its exec."""
        return any(other.view.pid == agent.view.stat.ppid for other in self._agents.values())

    def may_be_embedded(self, folder: str, at: float) -> bool:
        """Whether a script was at work in this folder at that time, and still is. It may use the agent as a library."""
        scripts = (view for view in self.host.everyone() if view.name in INTERPRETERS and view.started_at <= at)
        return any(label(view.cwd, 4096) == folder for view in scripts)

    def find(self, pid: int, start: int) -> Agent | None:
        return self._agents.get((pid, start))

    def is_alive(self, pid: int, start: int) -> bool:
        view = self._any.other(pid) if self._any else None
        return view is not None and view.stat.start == start and not view.stat.zombie

    def recall(self, pid: int, start: int) -> Agent | None:
        """A process from before a restart."""
        view = self._any.other(pid) if self._any else None
        if view is None or view.stat.start != start:
            return self.find(pid, start)
        return self.notice(view, surely=True)

    def notice(self, view: ProcessView, *, surely: bool = False) -> Agent | None:
        """Take in a process if it is this agent. `surely` is for one that the agent's own files name."""
        self._any = view.bare()
        if known := self.find(view.pid, view.stat.start):
            return known
        launch = self._dialect.launch(view)
        if launch is None and surely:
            launch = Launch(self._dialect.roots_of(view))
        if launch is None or view.stat.zombie or len(self._agents) >= _MAX_AGENTS:
            return None
        roots = [root for root in map(view.reachable, launch.roots) if root and self._allows(root)]
        if not roots:
            return None
        if launch.work and not _ONLY_PRINTS.isdisjoint(view.cmdline):
            launch = launch._replace(work=None)
        agent = self._agents[view.pid, view.stat.start] = Agent(view.bare(), launch, roots)
        if not launch.foreign:
            self.news.append(agent)
        return agent

    def named(self, pid: int, root: str) -> Agent | None:
        """The process that has written a state file under this pid."""
        for agent in self:
            if agent.exit is None and root in agent.roots and agent.inner_pid == pid:
                return agent
        view = self._any.other(pid) if self._any else None
        return self.notice(view, surely=True) if view and self._dialect.held(view, root) else None

    def note_tool(self, view: ProcessView, marker: str) -> Agent | None:
        """Returns the process that ran the tool, if that is still its ancestor. `marker` is empty if it has no id."""
        for ancestor in view.ancestors():
            agent = self.find(ancestor.pid, ancestor.stat.start)
            # A launcher or a sandbox can look like the agent, but holds no conversation.
            if agent and agent.launch.foreign:
                return None
            if agent and (agent.held != {} or not marker or not ancestor.variable(self._dialect.tool_variable)):
                agent.marked = marker
                agent.add_tool(marker, view)
                return agent
        return None

    def sole_owner(self, view: ProcessView) -> Agent | None:
        """For a tool's process that has lost its parent, and has no id: the only agent that can have started it."""
        parent = view.other(view.stat.ppid)
        if parent and parent.variable(self._dialect.tool_marker):
            return None
        roots = set(map(view.reachable, self._dialect.roots_of(view)))
        live = [agent for agent in self if agent.exit is None and agent.started_at <= view.started_at]
        owners = [agent for agent in live if roots.intersection(agent.roots)]
        return owners[0] if len(owners) == 1 else None

    def may_take_another(self, agent: Agent) -> bool:
        """Whether it may take up a conversation with no sign but the transcript."""
        return agent.exit is None and (not agent.used or (agent.held is not None and not self._dialect.state_pattern))

    def last_words(self, agent: Agent, since: float) -> list[Event]:
        exit_ = agent.exit
        if exit_ is None or exit_.signal or not agent.reports_folder:
            return []
        try:
            return self._dialect.last_words(exit_.code, agent.reports_folder, agent.uid, since, exit_.at)
        except OSError:
            return []

    def search(self, now: Now, *, pause: float = 0.5) -> bool:
        """Look at every process, since one may have become the agent long after it began.

        That is costly, so it returns False and does nothing if it was done within `pause` seconds.
        """
        if self._any is None or now.t - self._search_t < pause:
            return False
        self._search_t = now.t
        for view in self._any.everyone():
            self.notice(view)
        return True

    def look_at(self, agent: Agent, now: Now) -> None:
        if agent.looked_t == now.t:
            return
        agent.looked_t = now.t
        held = self._held(agent, agent.view.bare())
        # An exiting process closes its files first, so what was just read counts only if it is still alive.
        if not agent.check_alive(now.wall) or held is None:
            return
        if agent.held is None or held.keys() != agent.held.keys():
            self.news.append(agent)
        agent.held = held

    def look_around(self, now: Now) -> None:
        for key, agent in list(self._agents.items()):
            if agent.exit:
                if now.wall - agent.exit.at > (_YOUNG if agent.launch.foreign else _KEEP_ENDED):
                    del self._agents[key]
                continue
            eager = not agent.used and (agent.launch.work or now.wall - agent.started_at < _YOUNG)
            if eager or agent.launch.foreign or now.t - agent.looked_t >= _RESTING:
                self.look_at(agent, now)

    def left_state_behind(self, agent: Agent) -> bool:
        """Whether a process that has ended still says what it is doing, as one that was killed does."""
        return any(held.activity for held in self._dialect.held(agent.view, agent.roots[0]) or ())

    def _held(self, agent: Agent, view: ProcessView) -> dict[str, Held] | None:
        found = self._dialect.held(view, agent.roots[0])
        if found is None:
            return None
        runs = {held.run or self._run_of(agent, held.transcript): held for held in found}
        return {run: held for run, held in runs.items() if run}
