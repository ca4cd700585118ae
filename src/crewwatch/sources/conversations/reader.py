"""Following one conversation: its files, and its process if the daemon can see one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Fact, Now, RunKey, StopExplained
from crewwatch.core.model.statuses import RUN_ENDED, RunState, StopCause
from crewwatch.procs.stops import StopInquiry
from crewwatch.sources.conversations import binding
from crewwatch.sources.conversations.agents import Agent, Agents
from crewwatch.sources.conversations.binding import Clues
from crewwatch.sources.conversations.catalog import Filed, TranscriptCatalog
from crewwatch.sources.conversations.charging import Charging
from crewwatch.sources.conversations.conversation import GIVE_UP, BoundProcess, Conversation, Look, State
from crewwatch.sources.conversations.counted import CountedReplies
from crewwatch.sources.conversations.dialect import MAIN, AgentActivity, Dialect, GivenWork, Held
from crewwatch.sources.conversations.endings import Exit
from crewwatch.sources.conversations.events import UNKNOWN_PARENT, Bill, Copied, Used
from crewwatch.sources.conversations.spending import Spending
from crewwatch.sources.conversations.transcripts import ReadingPlace, Transcripts
from crewwatch.sources.prices import PriceList
from crewwatch.system import fs

# How long a process gets to show up, or to take a conversation back, before it counts as gone.
_PATIENCE = 2.0
# A conversation that writes and has no process is searched for again this often.
_SEARCH_AGAIN = 30.0
# After a restart, a turn that has no process gets this long to show that it goes on.
_SIGN_OF_LIFE = 5.0
# An agent that has just written a row is plainly at work, so it is seldom asked what it is doing.
_STILL_WRITING = 2.5
_ASK_A_WRITER_EVERY = 15.0
_REMEMBERED_REPLIES = 16


@dataclass
class Shared:
    """What the readers of one agent have in common."""

    dialect: Dialect
    catalog: TranscriptCatalog
    agents: Agents
    counted_replies: CountedReplies = field(default_factory=CountedReplies)
    prices: PriceList = field(default_factory=PriceList)
    readers: dict[RunKey, "ConversationReader"] = field(default_factory=dict)
    restless: set[RunKey] = field(default_factory=set)  # those that want another read at the next tick
    watching: bool = False  # False in a command that reads the files once
    watching_since: float = 0.0  # when this daemon began

    def clues(self, *, bound: bool) -> list[Clues]:
        readers = (each for each in self.readers.values() if (each.agent is not None) == bound)
        return [clues for each in readers if (clues := each.clues())]

    def is_copy(self, key: RunKey, was_followed: Callable[[RunKey], bool] = lambda _: False) -> bool:
        """Whether another conversation tells all that this one does. Of equal ones, exactly one is no copy."""

        def rank(each: RunKey) -> tuple[bool, bool, int, RunKey]:
            is_known = each in self.readers or was_followed(each)
            # Whatever makes a copy in the same folder adds words to its name.
            return not self._may_be_held(each), not is_known, len(each.run), each

        return any(
            (goes_further and not self._may_be_held(key)) or rank(RunKey(key.source, other.root, other.run)) < rank(key)
            for other, goes_further in self.catalog.holding_all_of(key.root, key.run)
        )

    def _may_be_held(self, key: RunKey) -> bool:
        live = (agent for agent in self.agents if agent.exit is None and key.root in agent.roots)
        return any(agent.held is None or agent.has(key.run) for agent in live)


class _Cursor(Struct):
    state: State
    places: dict[str, ReadingPlace]
    written_at: float


class ConversationReader:
    def __init__(self, key: RunKey, cursor: bytes | None, shared: Shared, since: float) -> None:
        saved = msgspec.json.decode(cursor, type=_Cursor) if cursor else _Cursor(State(), {}, 0.0)
        if MAIN not in saved.state.threads:
            raise ValueError("the cursor has no main task")
        if not cursor:
            shared.counted_replies.forget(key.run)
        self.agent: Agent | None = None
        self._dirty = True
        self.behind = False
        self._swept = True
        self._key = key
        self._shared = shared
        self._since = since
        self._state = saved.state
        self._written_at = saved.written_at
        self._transcripts = Transcripts(shared.dialect, saved.places)
        self._spending = Spending(key.run, saved.state.spent, shared.counted_replies, shared.prices, self._has_paid)
        last_charged = saved.state.spent.last_charged
        self.charging = Charging(key.run, last_charged, shared.prices, remembered=_REMEMBERED_REPLIES)
        self._conversation = Conversation(saved.state, self._spending)
        self._read_after_exit_of: Agent | None = None
        self._grew_t: float | None = None
        self._search_t = NEVER
        self._process_facts: list[Fact] = []
        self._inquiry: StopInquiry | None = None
        self._failed_by_inquiry = False
        self._read_until = saved.state.last_at  # by an earlier daemon
        self._expects_transcript = False
        self._dropped_t: float | None = None  # since when its live process has not had it
        for path, filed in shared.catalog.files_of(key.root, key.run).items():
            self.follow(path, filed)
        shared.readers[key] = self

    def _has_paid(self, parent: str) -> bool:
        """Whether the replies that a fork has copied count in another conversation."""
        return parent == UNKNOWN_PARENT or self._shared.catalog.exists(self._key.root, parent)

    def follow(self, path: str, filed: Filed) -> None:
        self._transcripts.follow(path, filed.task)
        self._written_at = max(self._written_at, filed.written_at)
        self._state.folder = self._state.folder or filed.folder
        self._dirty = True

    @property
    def dirty(self) -> bool:
        return self._dirty or (self._inquiry is not None and self._inquiry.is_answered)

    def sweep(self) -> None:
        self._swept = True
        self._dirty = True

    def cursor(self) -> bytes:
        return msgspec.json.encode(_Cursor(self._state, self._transcripts.places(), self._written_at))

    def stamp(self) -> str:
        return repr(self._written_at)

    def close(self) -> None:
        self._transcripts.close()
        self._shared.readers.pop(self._key, None)

    def clues(self) -> Clues | None:
        """None for a conversation that no process can be writing."""
        state = self._state
        main = self._conversation.main
        if state.created_at is None or not main.last_at or state.left or state.status in RUN_ENDED:
            return None
        key = self._key
        return Clues(
            key.root, key.run, state.folder, state.created_at, main.last_at, main.began_at, main.working, main.prompt
        )

    def read(self, now: Now, budget: int) -> list[Fact]:
        facts: list[Fact] = []
        conversation = self._conversation
        shared = self._shared
        # The process comes first: if it has ended, then all that it wrote is in the files.
        if self.agent:
            self._look_at_process(self.agent, now)
        self._swept = False
        if not self.behind:
            self._read_after_exit_of = self.agent if self.agent and self.agent.exit else None
            threads = self._state.threads.values()
            self._transcripts.look_at([MAIN, *(thread.task for thread in threads if thread.working)])
        read = self._transcripts.read if shared.watching else self._transcripts.read_in_time_order
        for task, event in read(budget, facts):
            if shared.watching and type(event) is Used:
                self.charging.used(task, event)
            elif shared.watching and type(event) is Bill:
                self.charging.billed(event)
            if not isinstance(event, Copied):
                conversation.apply(task, event)
            elif not shared.watching and not shared.catalog.exists(self._key.root, event.parent):
                conversation.apply_copied(task, event)
        if self._transcripts.grew or self._grew_t is None:
            self._grew_t = now.t
        self._dirty = self.behind = self._transcripts.unread
        if not self.behind:
            if shared.watching:
                self._watch(now, now.t - self._grew_t, facts)
            else:
                conversation.finish(now.wall)
        facts += self._process_facts
        self._process_facts = []
        return facts + conversation.take_facts()

    def _look_at_process(self, agent: Agent, now: Now) -> None:
        """In the middle of a turn a new row says nothing of the process, which each tick and its exit sweep for."""
        if not self._conversation.working:
            self._shared.agents.look_at(agent, now)
        elif self._swept:
            is_writing = self._grew_t is not None and now.t - self._grew_t < _STILL_WRITING
            if is_writing and self._conversation.main.ending is None and now.t - agent.looked_t < _ASK_A_WRITER_EVERY:
                agent.check_alive(now.wall)
            else:
                self._shared.agents.look_at(agent, now)

    def _watch(self, now: Now, quiet: float, facts: list[Fact]) -> None:
        shared = self._shared
        state = self._state
        if state.created_at is not None:
            shared.catalog.reach_back(self._key.root, state.created_at)
        if self.agent is None and shared.agents.can_see:
            self._find_process(now, quiet)
        if self.agent:
            self._with_process(self.agent, now, quiet)
        elif not self._inquiry:
            if self._came_and_went():
                self._conversation.describe("", False, now.wall)
            self._conversation.settle(now.wall, quiet)
            if shared.agents.can_see and state.status not in RUN_ENDED:
                self._without_process(now, quiet)
        if quiet > GIVE_UP:
            self._transcripts.clear_blind_spots(facts)
        unbound = self.agent is None and state.status is RunState.IDLE and quiet <= _SEARCH_AGAIN
        if unbound or self._dropped_t is not None or self._inquiry:
            shared.restless.add(self._key)

    # Finding its process

    def _find_process(self, now: Now, quiet: float) -> None:
        agents = self._shared.agents
        state = self._state
        key = self._key
        if state.process:
            self._recall(state.process, now)
            return
        agent = binding.holder(key.root, key.run, agents)
        if agent is None and state.status not in RUN_ENDED and quiet <= _PATIENCE:
            if now.t >= self._search_t and agents.search(now):
                self._search_t = now.t + _SEARCH_AGAIN
            for other in agents:
                if key.root in other.roots and agents.may_take_another(other):
                    agents.look_at(other, now)
            agent = binding.holder(key.root, key.run, agents)
        if agent is None and (clues := self.clues()):
            shared = self._shared
            agent = binding.guess(clues, list(agents), shared.clues(bound=True), shared.clues(bound=False))
        if agent:
            self._bind(agent, now)

    def _recall(self, process: BoundProcess, now: Now) -> None:
        """After a restart: the process that it had may still be there, or may have ended meanwhile."""
        agents = self._shared.agents
        same_boot = process.surroundings.boot in ("", agents.boot)
        if same_boot and (agent := agents.recall(process.pid, process.start)):
            self.agent = agent
            agent.take(self._key.run)
            agents.look_at(agent, now)
        elif same_boot and agents.is_alive(process.pid, process.start):
            self._conversation.unbind(Exit(now.wall))
        else:
            alive_at = max(self._state.last_at, process.bound_at)
            if self._has_looked_for_cause(now, alive_at):
                self._process_ended(Exit(alive_at, at_terminal=process.at_terminal), now)

    def _has_looked_for_cause(self, now: Now, alive_at: float | None = None) -> bool:
        """Of its process's end. It may take a few reads. `alive_at` is for a process that ended unwatched."""
        process = self._state.process
        if process is None or not (self._inquiry or self._conversation.would_be_cut_short):
            return True
        if self._inquiry is None:
            proc = self._shared.agents.host.proc
            self._inquiry = StopInquiry(proc, process.pid, process.surroundings, now, alive_at=alive_at)
        if not self._inquiry.is_over(now):
            return False
        self._process_facts += self._inquiry.facts()
        self._failed_by_inquiry = self._inquiry.shows_failure
        self._inquiry = None
        return True

    def _bind(self, agent: Agent, now: Now) -> None:
        conversation = self._conversation
        run = self._key.run
        self.agent = agent
        agent.take(run)
        self._shared.restless |= {key for key, other in self._shared.readers.items() if other.agent is agent}
        held = (agent.held or {}).get(run)
        attended = self._is_attended(agent, held)
        conversation.describe(held.folder if held and held.folder else agent.folder, attended, now.wall)
        if not self._transcripts and agent.launch.work:
            unrecorded = agent.launch.work is GivenWork.UNRECORDED or (held is not None and held.activity is not None)
            conversation.begin(conversation.main, agent.started_at, opaque=unrecorded)
            self._expects_transcript = not unrecorded
        if agent.surroundings.unit:
            self._process_facts.append(agent.surroundings.unit)
        view = agent.view
        conversation.bind(
            BoundProcess(view.pid, view.stat.start, agent.started_at, now.wall, agent.at_terminal, agent.surroundings)
        )

    def _is_attended(self, agent: Agent, held: Held | None) -> bool:
        """That needs evidence of a person. A job's own flags come first, since it may inherit an editor's marks."""
        if agent.launch.work:
            return False
        said = (held.attended if held else None, agent.launch.attended, self._state.attended)
        return next((each for each in said if each is not None), agent.at_terminal)

    # Judging

    def _with_process(self, agent: Agent, now: Now, quiet: float) -> None:
        conversation = self._conversation
        run = self._key.run
        held = (agent.held or {}).get(run)
        if held and held.activity is AgentActivity.BUSY and not self._transcripts:
            conversation.begin(conversation.main, held.activity_at, opaque=True)
        if agent.exit:
            # A database is briefly unreadable while another process closes it.
            may_miss_the_end = self._transcripts.has_problems and now.wall - agent.exit.at < 2 * _PATIENCE
            if agent is not self._read_after_exit_of or may_miss_the_end:
                self._shared.restless.add(self._key)
                return
            if conversation.main.working and conversation.main.ending is None and agent.has(run):
                for event in self._shared.agents.last_words(agent, self._state.last_at):
                    conversation.apply(MAIN, event)
            if not self._has_looked_for_cause(now):
                return
            exit_ = agent.exit
            never_began = self._expects_transcript and not self._transcripts and not agent.used
            failed_unrecorded = self._failed_by_inquiry and not self._transcripts and not exit_.known
            was_cut_short = never_began or failed_unrecorded
            if was_cut_short or (not self._state.left and self._shared.agents.left_state_behind(agent)):
                exit_ = exit_._replace(orderly=False)
            self.agent = self._dropped_t = None
            agent.let_go(run)
            self._process_ended(exit_, now)
        elif agent.has(run):
            self._dropped_t = None
            activity = held.activity if held else None
            look = Look(activity, held.activity_at if held else 0.0, self._runs_tool, agent.launch.work is not None)
            conversation.observe(look, now.wall)
            conversation.settle(now.wall, quiet)
        elif self._dropped_t is None:
            self._dropped_t = now.t
        elif now.t - self._dropped_t >= _PATIENCE:
            self.agent = self._dropped_t = None
            self._search_t = now.t
            conversation.conclude(Exit(now.wall, code=0, orderly=True))

    def _runs_tool(self, task: str, since: float) -> bool:
        return self.agent is not None and self.agent.runs_tool(self._key.run if task == MAIN else task, since)

    def _process_ended(self, exit_: Exit, now: Now) -> None:
        agents = self._shared.agents
        state = self._state
        self._search_t = now.t
        if self._conversation.working:
            for other in agents:
                if agents.may_take_another(other):
                    agents.look_at(other, now)
        successor = binding.holder(self._key.root, self._key.run, agents)
        if successor and successor.exit is None and state.last_at > max(successor.started_at, exit_.at - _PATIENCE):
            self._conversation.unbind(exit_)
            self._bind(successor, now)
        else:
            self._conversation.conclude(exit_._replace(orderly=True) if state.left else exit_)

    def _without_process(self, now: Now, quiet: float) -> None:
        conversation = self._conversation
        state = self._state
        shared = self._shared
        clues = self.clues()
        rivals = binding.candidates(clues, shared.agents, shared.clues(bound=True)) if clues else []
        if len({agent.launch.attended for agent in rivals}) == 1:
            conversation.describe("", rivals[0].launch.attended, now.wall)
        if any(agent.check_alive(now.wall) for agent in rivals):
            return
        # A copy is opened only if it is found before its original.
        if state.last_at < self._since or quiet > GIVE_UP or shared.is_copy(self._key):
            conversation.give_up()
        elif quiet < _PATIENCE:
            return
        elif state.left or not conversation.working:
            conversation.conclude(Exit(state.last_at, orderly=state.left or None))
        elif len({agent.exit._replace(at=0.0) for agent in rivals if agent.exit}) == 1 and rivals[0].exit:
            # Which process it was is unknown, but they have all ended in the same way.
            conversation.conclude(rivals[0].exit)
        elif not rivals and not state.attended and quiet >= _SIGN_OF_LIFE and self._began_unwatched:
            self._judge_unwatched_turn()

    @property
    def _began_unwatched(self) -> bool:
        """Whether its open turn began while no daemon ran, and has written nothing since this one started."""
        began_at = self._conversation.main.began_at
        return self._read_until < began_at and self._state.last_at < self._shared.watching_since

    def _judge_unwatched_turn(self) -> None:
        """No process has it, so it was killed, unless it may be running where we cannot recognise it."""
        agents = self._shared.agents
        state = self._state
        self._read_until = state.last_at
        is_on_network = fs.can_hang(self._key.root)
        if is_on_network or agents.may_be_embedded(state.folder, state.last_at):
            return
        if state.last_at < agents.host.booted_at:
            self._process_facts.append(StopExplained(0, StopCause.REBOOT, is_certain=False))
        self._conversation.conclude(Exit(state.last_at, orderly=False))

    def _came_and_went(self) -> bool:
        """Whether a turn has just ended with no process left. A person's agent would still be at its prompt."""
        shared = self._shared
        state = self._state
        main = self._conversation.main
        if state.attended is not None or not shared.agents.can_see or state.last_at < shared.watching_since:
            return False
        if main.ending is None and (main.working or main.ended is None):
            return False
        live = (agent for agent in shared.agents if agent.exit is None and self._key.root in agent.roots)
        return not any(
            agent.launch.attended is not False and (not agent.used or agent.folder == state.folder) for agent in live
        )
