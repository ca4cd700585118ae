"""Finding the conversations of one agent that need reading, among any number that do not."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase

from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.procs.claims import Claim
from crewwatch.procs.view import ProcessView
from crewwatch.sources.base import Memory
from crewwatch.sources.conversations import binding
from crewwatch.sources.conversations.agents import Agent, Agents
from crewwatch.sources.conversations.catalog import Filed, TranscriptCatalog
from crewwatch.sources.conversations.dialect import MAIN, AgentActivity, Dialect, GivenWork
from crewwatch.sources.conversations.endings import Exit
from crewwatch.sources.conversations.layout import FileLayout
from crewwatch.sources.conversations.reader import Shared
from crewwatch.sources.conversations.roots import Roots
from crewwatch.sources.io import sweep
from crewwatch.sources.io.files import why
from crewwatch.sources.io.links import LinkedFolders
from crewwatch.sources.io.schedule import Pace
from crewwatch.system import fs
from crewwatch.system.watching import Watcher

_ROOTS_EVERY = 5.0
_PATHS_KEPT = 256
_FILED_PER_SCAN = 50
# The daemon remembers this many replies, to know them again in another file.
_REMEMBERED_REPLIES = 10_000
# How many of its folder's latest conversations may be that of a process which does not say.
_GUESSES = 3
# While a process this young has no conversation, the folders that have no watch are swept this often.
_YOUNG = 30.0
_UNWATCHED_EVERY = 3.0
# A job that is too brief for its process to be seen has written its transcript this long after it began.
_BRIEF_JOB = 9.0
# What a process wrote has been found this long after its exit.
_LAST_WRITES = 2.0
# This long after the daemon's start, the agents that were already running have been found.
_PROCESSES_KNOWN = 2.0


class ConversationScanner:
    """Watches the files and the processes of one agent."""

    def __init__(self, dialect: Dialect, memory: Memory, watcher: Watcher) -> None:
        self.dialect = dialect
        self._memory = memory
        self._layout = FileLayout(dialect)
        self.roots = Roots(dialect, self._layout, memory)
        self.links = LinkedFolders(self._layout)
        self.catalog = TranscriptCatalog(dialect, self.links.checked_path)
        self._agents = Agents(dialect, self.roots.allows, self._run_held_as)
        self.shared = Shared(dialect, self.catalog, self._agents)
        layout = sweep.Layout(
            inside=self.links.inside,
            is_main=self.links.is_main,
            folder_pace=Pace(every=2, newest=8),
            file_pace=Pace(every=4, newest=16, hot_for=60, cold_every=600),
        )
        self._sweeper = sweep.Sweeper(layout, watcher)
        self._roots_t = self._tick_t = self._unwatched_t = self._starting_until_t = NEVER
        self._start_signs: dict[str, int] = {}
        self._due: dict[RunKey, None] = {}
        self._met: list[Agent] = []  # processes whose conversations have yet to be opened
        self.unreadable: dict[str, str] = {}

    def configure(self, roots: Sequence[str], *, discover: bool) -> None:
        self.roots.configure(roots, discover=discover)
        self._roots_t = NEVER

    @property
    def busy(self) -> bool:
        return self._sweeper.busy or bool(self.catalog.wanted or self._agents.news)

    def scan(self, now: Now) -> list[RunKey]:
        shared = self.shared
        shared.watching = True
        shared.watching_since = shared.watching_since or now.wall
        shared.counted_replies.limit = _REMEMBERED_REPLIES
        self._meet_processes(now)
        if now.t - self._roots_t >= _ROOTS_EVERY:
            self._roots_t = now.t
            self.find_roots()
            self._follow_links()
        for change in self._sweeper.scan(now):
            self._on_change(change, now)
        if self.links.changed:
            self._follow_links()
        for _ in range(min(_FILED_PER_SCAN, len(self.catalog.wanted))):
            self._file(*self.catalog.wanted.popleft())
        if now.t - self._tick_t >= 0.9:
            self._tick(now)
        return self._take_due(now)

    def _take_due(self, now: Now) -> list[RunKey]:
        shared = self.shared
        due = [key for key in self._due if key not in shared.readers]
        self._due = {}
        if 0 <= now.wall - shared.watching_since < _PROCESSES_KNOWN:
            # Of two equal transcripts, only a process can show which is the original.
            self._due = {key: None for key in due if any(self.catalog.holding_all_of(key.root, key.run))}
        return [key for key in due if key not in self._due and not shared.is_copy(key, self._was_followed)]

    def _was_followed(self, key: RunKey) -> bool:
        return self._memory.stamp(key) is not None

    def revive(self, key: RunKey) -> None:
        # The subagents of a resumed conversation write in an old folder, which is named after its transcript.
        for path in self.catalog.files_of(key.root, key.run):
            self._sweeper.revive(os.path.splitext(path)[0])

    def claim(self, process: ProcessView) -> Claim | None:
        """A marker outlives its conversation in whatever a tool left running, so no claimed run is adopted."""
        if self.roots.is_off:
            return None
        agent = self._agents.notice(process)
        if self.dialect.tool_marker:
            return self._claim_by_ancestry(process, agent) if process.variable(self.dialect.tool_marker) else None
        marker = self.dialect.run_of_tool(process)
        if not marker:
            return None
        parent = self._agents.note_tool(process, marker)
        # An agent that a tool has started inherits the marker, but has a conversation of its own.
        if agent:
            return None
        if parent and (transcript := self.dialect.transcript_of_tool(process)):
            self._run_held_as(parent, transcript)
        run = self.catalog.run_of_subagent(marker) or marker
        roots = parent.roots if parent else list(filter(None, map(process.reachable, self.dialect.roots_of(process))))
        root = next((root for root in roots if self.catalog.files_of(root, run)), roots[0] if roots else "")
        if not root or not self.roots.allows(root):
            return None
        return Claim(RunKey(self.dialect.name, root, run), MAIN, None)

    def _claim_by_ancestry(self, process: ProcessView, agent: Agent | None) -> Claim | None:
        """For a tool's process that does not name its conversation. `agent` is set if it is an agent itself."""
        parent = self._agents.note_tool(process, "") or self._agents.sole_owner(process)
        if agent or parent is None:
            return None
        keys = [key for key, reader in self.shared.readers.items() if reader.agent is parent]
        return Claim(keys[0], MAIN, None) if len(keys) == 1 else None

    def problems(self) -> dict[str, str]:
        found = self._sweeper.problems() | self.links.problems | dict(list(self.unreadable.items())[:8])
        return {path: reason for path, reason in found.items() if not self._goes_with_its_container(path)}

    def _goes_with_its_container(self, path: str) -> bool:
        """Such files vanish without warning, which is no problem. A database that is there and unreadable is one."""
        return fs.is_through_root(path) and not (self.dialect.storage(path).companions(path) and fs.isfile(path))

    # Files

    @property
    def _is_finding_files(self) -> bool:
        return self._sweeper.busy or self._roots_t == NEVER

    def find_roots(self) -> None:
        self.roots.update(root for agent in self._agents if agent.exit is None for root in agent.roots)
        for root in {*self.roots.folders, *self.roots.files.values()}:
            self.roots.since(root)

    def _follow_links(self) -> None:
        before = self.links.shared
        self.links.follow(self.roots.oldest_first())
        self._sweeper.set_roots(self.links.tops, self.roots.files)
        if self.links.shared != before:
            self._agents.news += [
                agent for agent in self._agents if not self.links.shared.keys().isdisjoint(agent.roots)
            ]

    def is_state_file(self, root: str, path: str) -> bool:
        return fnmatchcase(self.links.agents_path(path)[len(root) + 1 :], self.dialect.state_pattern)

    def _on_change(self, change: sweep.FileChange, now: Now) -> None:
        path = change.path
        # Nearly every change is one more write to a transcript that is being followed.
        if change.seen and (filed := self.catalog.get(path)) and self._is_followed(path, filed):
            self._file(filed.root, path, change.seen.written_at)
            return
        top = self.links.tops.get(change.root)
        root = self.roots.files.get(path, top.root if top else change.root)
        if self.is_state_file(root, path):
            pid = os.path.basename(path).partition(".")[0]
            if pid.isdecimal() and change.seen and (agent := self._agents.named(int(pid), root)):
                self._agents.look_at(agent, now)
                self._wake(agent)
        elif change.seen is None and self.dialect.storage(path).file_of(path) == path:
            self.catalog.forget(root, path)
            self.unreadable.pop(path, None)
            if change.problem:
                self.unreadable[path] = change.problem
        else:
            self._on_file_written(root, path, change.seen.written_at if change.seen else 0.0, now)

    def _is_followed(self, path: str, filed: Filed) -> bool:
        key = RunKey(self.dialect.name, filed.root, filed.run)
        return key in self.shared.readers and not self.dialect.storage(path).is_archive

    def _on_file_written(self, root: str, path: str, written_at: float, now: Now) -> None:
        storage = self.dialect.storage(path)
        if storage.is_archive:
            return
        file = storage.file_of(path)
        try:
            changed = self.catalog.changed_in(file, written_at)
        except OSError as error:
            self.unreadable[file] = why(error)
            self._sweeper.report_again(file)
            return
        self.unreadable.pop(file, None)
        for stored in changed:
            self._on_transcript_written(root, stored.path, stored.written_at, now)

    def _on_transcript_written(self, root: str, path: str, written_at: float, now: Now) -> None:
        if written_at < self.roots.since(root):
            self.catalog.set_aside(root, path, written_at)
        elif filed := self._file(root, path, written_at):
            key = RunKey(self.dialect.name, filed.root, filed.run)
            if key in self.shared.readers or filed.written_at <= float(self._memory.stamp(key) or 0):
                return
            if self._was_begun_by_a_foreign_worker(filed, now):
                self.catalog.disown(root, path)
            else:
                self._due[key] = None

    def _was_begun_by_a_foreign_worker(self, filed: Filed, now: Now) -> bool:
        if not filed.created_at or not self._agents.can_see:
            return False
        # Its own framework claims such a worker first, so the sampler never offers it here.
        self._agents.search(now, pause=0.1)
        workers = binding.creators(filed.root, filed.folder, filed.created_at, self._agents.foreign())
        if not workers or binding.creators(filed.root, filed.folder, filed.created_at, self._agents):
            return False
        workers[0].take(filed.run)
        return True

    def _file(self, root: str, path: str, written_at: float) -> Filed | None:
        try:
            filed = self.catalog.file(root, path, written_at)
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and written_at >= self.roots.since(root):
                self.unreadable[path] = why(error)
                self._sweeper.report_again(path)
            return None
        self.unreadable.pop(path, None)
        if filed and (reader := self.shared.readers.get(RunKey(self.dialect.name, filed.root, filed.run))):
            reader.follow(path, filed)
        return filed

    def _run_held_as(self, agent: Agent, transcript: str) -> str | None:
        if transcript not in agent.paths:
            if len(agent.paths) >= _PATHS_KEPT:
                del agent.paths[next(iter(agent.paths))]
            agent.paths[transcript] = agent.view.reachable(transcript) or ""
        path = agent.paths[transcript]
        root = self.roots.files.get(path) or self._layout.root_of(self.links.agents_path(path))
        if root not in self.roots.folders and path not in self.roots.files and self._is_finding_files:
            # It may be behind a link that has yet to be found, so `_tick` asks again.
            if agent not in self._met:
                self._met.append(agent)
            return None
        if not root or not self.roots.allows(root):
            return None
        if root not in agent.roots:
            agent.roots.append(root)
            self._agents.news.append(agent)
        watched = root in self.roots.folders or path in self.roots.files
        filed = self.catalog.get(path) or (self._file(root, path, 0.0) if watched else None)
        return filed.run if filed else None

    # Processes

    def _learn(self, root: str) -> None:
        if root not in self.roots.folders:
            self.roots.learn(root)
            self._roots_t = NEVER

    def _meet_processes(self, now: Now) -> None:
        news = self._agents.news
        self._agents.news = []
        for agent in news:
            for root in agent.roots:
                agent.roots += sorted(self.links.shared.get(root, set()).difference(agent.roots))
                self._learn(root)
                self.catalog.reach_back(root, agent.started_at)
            self._agents.look_at(agent, now)
            self._wake(agent)
            if agent not in self._met:
                self._met.append(agent)

    def _wake(self, agent: Agent) -> None:
        for key, reader in self.shared.readers.items():
            if reader.agent is agent or agent.has(key.run):
                reader.sweep()

    def _tick(self, now: Now) -> None:
        shared = self.shared
        self._tick_t = now.t
        restless = shared.restless
        shared.restless = set()
        for key in restless & shared.readers.keys():
            shared.readers[key].sweep()
        self._agents.look_around(now)
        # What a process has cannot be told until the files that it may have written are known.
        if self.busy or self._is_finding_files:
            return
        for agent in self._met:
            self._want_files_of(agent, now)
        if self.busy:
            return
        met = self._met
        self._met = []
        for agent in met:
            self._open_conversations_of(agent)
        for agent in self._agents:
            if not agent.used and not agent.stood_in:
                self._stand_in_for(agent, now)
        if self._sweeper.has_unwatched:
            self._look_for_unwatched_work(now)

    def _look_for_unwatched_work(self, now: Now) -> None:
        """Folders that got no watch are swept while an agent starts, which its process or its own folder shows."""
        folders = (os.path.join(root, name) for root in self.roots.folders for name in self.dialect.start_signs)
        signs = {folder: _changed_at(folder) for folder in folders}
        if signs != self._start_signs:
            self._start_signs = signs
            self._starting_until_t = now.t + _BRIEF_JOB
        is_starting = any(not agent.used and now.wall - agent.started_at < _YOUNG for agent in self._agents)
        # One more sweep follows the end of that time, however late the next tick comes.
        if (
            is_starting or self._unwatched_t < self._starting_until_t
        ) and now.t - self._unwatched_t >= _UNWATCHED_EVERY:
            self._unwatched_t = now.t
            self._sweeper.look_at_unwatched()

    def _want_files_of(self, agent: Agent, now: Now) -> None:
        for transcript in list(agent.paths):
            run = self._run_held_as(agent, transcript)
            if run and agent.held is not None and run not in agent.held:
                self._agents.look_at(agent, now)
        for root in agent.roots:
            for run in agent.held or ():
                self.catalog.want(root, run)

    def _open_conversations_of(self, agent: Agent) -> None:
        for root in agent.roots:
            if agent.held is not None:
                runs = [run for run in agent.held if self.catalog.files_of(root, run)]
            elif agent.used:
                runs = []
            else:
                runs = self.catalog.latest(root, agent.folder, agent.started_at)[:_GUESSES]
            if agent.exit is None:
                self._due |= dict.fromkeys(RunKey(self.dialect.name, root, run) for run in runs)

    def _stand_in_for(self, agent: Agent, now: Now) -> None:
        """Follow a job that writes no transcript, or is stuck before its first."""
        held = next(iter((agent.held or {}).values()), None)
        busy = held is not None and held.activity is AgentActivity.BUSY
        root = agent.roots[0]
        if not (agent.launch.work or busy) or root not in self.roots.folders:
            return
        if agent.exit is None:
            began_at = held.activity_at if held and busy else agent.started_at
            ready = now.wall - began_at >= self.dialect.starts_within
        elif now.wall - agent.exit.at < _LAST_WRITES:
            ready = False
        else:
            ready = self._failed_at_once(agent, agent.exit)
            agent.stood_in = not ready
        unbound = self.shared.clues(bound=False) if ready else []
        if ready and not any(agent in binding.candidates(clues, [agent], []) for clues in unbound):
            agent.stood_in = True
            self._due[RunKey(self.dialect.name, root, next(iter(agent.held or [agent.stand_in])))] = None

    def _failed_at_once(self, agent: Agent, exit_: Exit) -> bool:
        """For a job that ended before it was matched with a transcript."""
        if exit_.by:
            return True
        may_have_worked = not exit_.known and agent.launch.work is not GivenWork.RECORDED
        if exit_.code == 0 or may_have_worked or self._agents.is_child_of_another(agent):
            return False
        # A transcript of that time that no other process has may be its own, and then tells how it ended.
        taken = {run for other in self._agents for run in (other.first_run, *(other.held or ())) if other is not agent}
        written = (run for root in agent.roots for run in self.catalog.latest(root, agent.folder, agent.started_at))
        return taken.issuperset(written)


def _changed_at(folder: str) -> int:
    try:
        return fs.stat(folder).st_ctime_ns
    except OSError:
        return 0
