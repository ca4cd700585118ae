"""One agent's conversations as a source: listing them for commands, and opening them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

from crewwatch.core.model.charges import Item
from crewwatch.core.model.facts import Now, Reply, RunKey
from crewwatch.core.units import plural
from crewwatch.procs.claims import Claim, ProcessTraits
from crewwatch.procs.view import ProcessView
from crewwatch.sources.base import Check, EvidenceRequest, Excerpts, Listed, Memory, Source, UsageRead, pieces
from crewwatch.sources.conversations.catalog import run_at
from crewwatch.sources.conversations.dialect import Dialect
from crewwatch.sources.conversations.evidence import read_evidence
from crewwatch.sources.conversations.reader import ConversationReader
from crewwatch.sources.conversations.scanner import ConversationScanner
from crewwatch.sources.conversations.usage import UsageReader
from crewwatch.sources.io.files import why
from crewwatch.sources.prices import Price
from crewwatch.system import fs
from crewwatch.system.watching import Watcher

# How much `doctor` reads to find models without a price.
_NEWEST = 5
_MOST_BYTES = 2**24
_PIECE = 2**19


class Conversations(Source):
    itemizes = True

    def __init__(self, dialect: Dialect, memory: Memory, watcher: Watcher) -> None:
        self.name = dialect.name
        self.dialect = dialect
        self.process_names = dialect.process_names
        self.processes = ProcessTraits(
            dialect.streams_with_read, names_own_pids=False, outlives_runs=True, works_in_child=dialect.works_in_child
        )
        self._scanner = ConversationScanner(dialect, memory, watcher)
        self._shared = self._scanner.shared
        self._catalog = self._scanner.catalog
        self._roots = self._scanner.roots
        self.prices = self._shared.prices
        self._listed = False
        self._stamps: dict[str, str] = {}  # of the files, as they were when they were listed

    def configure(self, roots: Sequence[str], *, discover: bool) -> None:
        self._scanner.configure(roots, discover=discover)
        self._listed = False

    @property
    def busy(self) -> bool:
        return self._scanner.busy

    def scan(self, now: Now) -> list[RunKey]:
        return self._scanner.scan(now)

    def claim(self, process: ProcessView) -> Claim | None:
        return self._scanner.claim(process)

    def problems(self) -> dict[str, str]:
        return self._scanner.problems()

    def set_prices(self, prices: Mapping[str, Price]) -> None:
        self.prices.given = prices

    def open(self, key: RunKey, cursor: bytes | None) -> ConversationReader:
        if not self._shared.watching:
            self._list_everything()
        self._scanner.revive(key)
        return ConversationReader(key, cursor, self._shared, self.since(key))

    def since(self, key: RunKey) -> float:
        return self._roots.since(key.root)

    def roots(self) -> list[str]:
        self._scanner.find_roots()
        return sorted(root for root in {*self._roots.folders, *self._roots.files.values()} if fs.isdir(root))

    def listing(self) -> Iterator[Listed]:
        """The oldest first, so that a reply which a fork repeats is counted in the original."""
        self._list_everything()
        runs = []
        for root, run in self._catalog.runs():
            written_at = max(filed.written_at for filed in self._catalog.files_of(root, run).values())
            runs.append(Listed(RunKey(self.name, root, run), run, written_at))
        yield from sorted(runs, key=lambda listed: (listed.written_at, listed.key))
        for path, reason in self._scanner.unreadable.items():
            yield Listed(RunKey(self.name, path, ""), path, 0.0, reason)

    def files_stamp(self, listed: Listed) -> str:
        key = listed.key
        return " ".join(self._stamps.get(path, "") for path in sorted(self._catalog.files_of(key.root, key.run)))

    def identity(self, key: RunKey) -> str:
        return self.dialect.original_of(key.run)

    def take_items(self, key: RunKey) -> list[Item]:
        reader = self._shared.readers.get(key)
        return reader.charging.take() if reader else []

    def read_usage(self, key: RunKey, take: Callable[[list[Item]], None]) -> UsageRead:
        return UsageReader(self.dialect, key, self.prices, take).read(self._catalog.files_of(key.root, key.run))

    def run_at(self, path: str) -> RunKey | None:
        return run_at(self.dialect, path)

    def evidence(self, request: EvidenceRequest) -> Excerpts:
        return read_evidence(self, request)

    def checks(self) -> Iterator[Check]:
        """Nothing for an agent that has no conversations here."""
        found = [listed for listed in self.listing() if not listed.problem]
        if not found:
            return
        count = plural(len(found), "conversation")
        dialect = self.dialect
        yield Check(self.name, "ok", f"{dialect.title} has {count} here. It does not show {dialect.cannot_show}")
        for model in sorted({model for listed in found[-_NEWEST:] for model in self._unpriced_models(listed.key)}):
            yield Check(
                self.name,
                "warn",
                f"the model {model} has no known price, so only the token limit guards its spending",
                f'Give its dollars per million tokens under [prices."{model}"].',
            )

    def _unpriced_models(self, key: RunKey) -> Iterator[str]:
        """The agent's own bills do not count, since they come only when a conversation ends."""
        with contextlib.closing(self.open(key, None)) as reader:
            for fact in chain.from_iterable(pieces(reader, _PIECE, _MOST_BYTES)):
                if isinstance(fact, Reply) and _lacks_a_price(fact):
                    yield fact.model

    def transcripts(self, key: RunKey, task: str) -> list[str]:
        """The files that hold a task's words, the latest last."""
        self._list_everything()
        files = self._catalog.files_of(key.root, key.run)
        return [path for path, filed in files.items() if filed.task == task and not path.endswith(".record")]

    def agents_path(self, path: str) -> str:
        """What the agent calls a transcript, which differs from its real path behind a link."""
        return self._scanner.links.agents_path(path)

    def problems_hiding(self, key: RunKey) -> dict[str, str]:
        """The unreadable places that may hold a conversation: its own files, or a folder."""
        return {
            path: reason
            for path, reason in self._scanner.unreadable.items()
            if self.agents_path(path).startswith(key.root)
            and (key.run in path or not path.endswith((".jsonl", ".json")))
        }

    def _list_everything(self) -> None:
        if self._listed:
            return
        self._listed = True
        self._scanner.find_roots()
        found = dict(self._roots.files)
        found |= {
            path: root for root, path in self._scanner.links.walk(self._roots.oldest_first(), self._scanner.unreadable)
        }
        for path, root in found.items():
            try:
                if not self._scanner.is_state_file(root, path) and self.dialect.storage(path).file_of(path) == path:
                    for stored in self._catalog.transcripts_in(path):
                        self._stamps[stored.path] = stored.stamp
                        self._catalog.file(root, stored.path, stored.written_at)
            except OSError as error:
                self._scanner.unreadable[path] = why(error)


def _lacks_a_price(reply: Reply) -> bool:
    return bool(reply.model and reply.tokens.total) and not reply.cost.total and not reply.estimated
