"""The agent frameworks that crewwatch reads. No other module imports a framework's package.

Every command imports this module for the rules and names, so a source's own module is imported only when one is made.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import NamedTuple

from crewwatch.core.alerting.catalog import Judging, RuleCatalog
from crewwatch.core.model.facts import RunKey
from crewwatch.procs.claims import ProcessTraits
from crewwatch.sources.base import Memory, Source
from crewwatch.sources.conversations import rules as conversation_rules
from crewwatch.sources.conversations.dialect import Dialect
from crewwatch.sources.conversations.dialects.claude_code import ClaudeCode
from crewwatch.sources.conversations.dialects.codex import Codex
from crewwatch.sources.conversations.dialects.gemini import GeminiCli
from crewwatch.sources.conversations.dialects.opencode import Opencode
from crewwatch.sources.conversations.dialects.pi import Pi
from crewwatch.sources.pi_crew import rules as pi_crew_rules
from crewwatch.sources.prices import Price
from crewwatch.sources.rummy import rules as rummy_rules
from crewwatch.system.watching import NoWatcher, Watcher


class Framework(NamedTuple):
    """What every command needs to know of a framework. Its `Source` has the rest."""

    name: str
    source_class: str  # as "package:Class", for a class in that package's `source.py`
    judging: Judging  # its signals, and its own rules, causes, hints and default limits
    places: str  # what its roots are, for help and error messages
    arguments: tuple[object, ...] = ()  # for its class, before the memory and the watcher

    def source(self, memory: Memory, watcher: Watcher) -> Source:
        package, name = self.source_class.split(":")
        source_class = getattr(import_module(f"crewwatch.sources.{package}.source"), name)
        source: Source = source_class(*self.arguments, memory, watcher)
        return source


def conversations_of(dialect: Dialect) -> Framework:
    judging = conversation_rules.judging(dialect)
    places = "an agent's folder or one transcript"
    return Framework(dialect.name, "conversations:Conversations", judging, places, (dialect,))


# Where several frameworks could answer, such as for a process or a digest, the first one does.
_IN_ORDER = (
    Framework("pi-crew", "pi_crew:PiCrew", pi_crew_rules.JUDGING, "a pi-crew project or its .crew folder"),
    Framework("rummy", "rummy:Rummy", rummy_rules.JUDGING, "a rummy database or a folder of them"),
    conversations_of(ClaudeCode()),
    conversations_of(Codex()),
    conversations_of(Pi()),
    conversations_of(Opencode()),
    conversations_of(GeminiCli()),
)
FRAMEWORKS: dict[str, Framework] = {framework.name: framework for framework in _IN_ORDER}
CATALOG = RuleCatalog({framework.name: framework.judging for framework in _IN_ORDER})
# What a root may be, in words.
PLACES = ", or ".join(dict.fromkeys(framework.places for framework in _IN_ORDER))


@cache
def rootless_sources() -> Mapping[str, Source]:
    """Sources that read nothing, for questions about names, paths and processes."""
    return {name: framework.source(ReadOnlyMemory({}), NoWatcher()) for name, framework in FRAMEWORKS.items()}


def identity_of(key: RunKey) -> str:
    """A run's identity among those of all frameworks."""
    return ascii((key.source, rootless_sources()[key.source].identity(key)))


def itemizes(source: str) -> bool:
    return rootless_sources()[source].itemizes


def process_traits(key: RunKey) -> ProcessTraits:
    return rootless_sources()[key.source].processes


class Choices(NamedTuple):
    """The settings that hold for any roots."""

    sources: Sequence[str] = tuple(FRAMEWORKS)  # the others read nothing
    prices: Mapping[str, Price] = {}


def _database_owner(root: str) -> str | None:
    """The agent whose database a root is, by its name. Other sources would report it as a damaged one of theirs."""
    dialects = (each for framework in _IN_ORDER for each in framework.arguments if isinstance(each, Dialect))
    named = (each for each in dialects if root.endswith(".db") and "*.db" in each.patterns and each.owns(root))
    return next((dialect.name for dialect in named), None)


def configure(source: Source, roots: Sequence[str], choices: Choices, *, discover: bool) -> None:
    chosen = source.name in choices.sources
    roots = [root for root in roots if _database_owner(root) in (None, source.name)]
    source.configure(roots if chosen else (), discover=discover and chosen)
    source.set_prices(choices.prices)


class ReadOnlyMemory:
    """The memory of a command that looks once: it knows the daemon's roots, and stores nothing."""

    def __init__(self, known: dict[str, str | None]) -> None:
        self._known = known

    def since(self, root: str) -> float:
        return 0.0

    def roots(self, source: str) -> list[str]:
        return [root for root, found_by in self._known.items() if found_by == source]

    def remember(self, source: str, root: str) -> None:
        pass

    def stamp(self, key: RunKey) -> str | None:
        return None


def sources_for(
    roots: Sequence[str],
    choices: Choices | None = None,
    *,
    discover: bool = False,
    known: dict[str, str | None] | None = None,
) -> dict[str, Source]:
    """Sources for a command. `known` has the roots that the daemon discovered, and by which source."""
    memory = ReadOnlyMemory(known or {})
    sources = {name: framework.source(memory, NoWatcher()) for name, framework in FRAMEWORKS.items()}
    for source in sources.values():
        configure(source, roots, choices or Choices(), discover=discover)
    return sources
