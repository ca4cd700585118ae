"""Reading a run with no daemon: from its files, or from the store where that knows more."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from crewwatch.core.model import facts as f
from crewwatch.core.model.facts import Now, RunKey
from crewwatch.core.model.fold import fold
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import RUN_ACTIVE, RunState
from crewwatch.procs.kernel import Kernel
from crewwatch.procs.sampler import ProcessSampler
from crewwatch.sources.base import Reader, Source, pieces
from crewwatch.sources.registry import process_traits
from crewwatch.sources.repositories import repository_of
from crewwatch.system import forks
from crewwatch.system.users import owner_of

# Reading this much takes about as long as starting copies of the process.
_SHORT_RUN = 2**20
# It does not depend on the host, so that facts come in the same order everywhere.
_SHARES = 4


class FromFiles(NamedTuple):
    run: Run
    is_whole: bool = True
    processes: Sequence[f.Fact] = ()  # one look at them, if the run has not ended

    @property
    def leader_alive(self) -> bool | None:
        sample = self.processes[-1] if self.processes else None
        return sample.leader_alive if isinstance(sample, f.Sample) else None


def fold_all(key: RunKey, batches: Iterable[Sequence[f.Fact]], wall: float) -> Run:
    """A run's state from its facts, as if they were read at this moment."""
    run = Run(key, user=owner_of(key.root))
    _fold_into(run, batches, wall)
    return run


def _fold_into(run: Run, batches: Iterable[Sequence[f.Fact]], wall: float) -> None:
    now = Now(wall, wall)
    for facts in batches:
        for fact in facts:
            fold(run, fact, now)
    if repository := repository_of(run.key, run.info.folder):
        fold(run, repository, now)
    fold(run, f.Behind(False), now)


def from_files(
    source: Source,
    key: RunKey,
    wall: float,
    *,
    watch: Callable[[list[f.Fact]], Sequence[f.Fact]] = lambda facts: facts,
    most_bytes: float = math.inf,
    kernel: Kernel | None = None,
) -> FromFiles:
    """`watch` sees each piece of the facts before it is folded."""
    with contextlib.closing(source.open(key, None)) as reader:
        facts = _all_pieces(source, reader) if most_bytes == math.inf else pieces(reader, most_bytes=most_bytes)
        run = fold_all(key, map(watch, facts), wall)
        if reader.dirty:
            return FromFiles(run, is_whole=False)
        read = FromFiles(run, processes=_look_at_processes(run, wall, kernel))
        if read.leader_alive is False:
            # The run may have ended, and its leader with it, while its files were being read. A reader trusts
            # what it has just seen, so this look counts as a second later.
            reader.sweep()
            _fold_into(run, map(watch, pieces(reader, later=1.0)), wall)
            read = FromFiles(run, processes=_look_at_processes(run, wall, kernel))
    return read


def _all_pieces(source: Source, reader: Reader) -> Iterator[list[f.Fact]]:
    """Of a long run, the logs that can be read apart are read on other cores, while this one folds."""
    yield from pieces(reader, most_bytes=_SHORT_RUN)
    for facts in pieces(reader):
        yield facts
        if shares := source.share_out(reader, _SHARES):
            yield from forks.interleaved(shares, list[f.Fact])


def _look_at_processes(run: Run, wall: float, kernel: Kernel | None) -> Sequence[f.Fact]:
    if run.status not in RUN_ACTIVE:
        return ()
    with contextlib.closing(ProcessSampler(lambda _: None, process_traits, kernel or Kernel())) as sampler:
        return sampler.sample({run.key: run}, Now(wall, wall))[run.key]


def store_knows_more(files: FromFiles, stored: Callable[[], Run], *, is_followed: bool) -> bool:
    """The files are fresher, so the store is used only if they lack something and it knows at least as much.

    `stored` is called only where the answer depends on it, since folding a run again takes time.
    """
    read = files.run
    if read.status is RunState.UNKNOWN or not files.is_whole:
        return True
    if not is_followed and not read.over and _only_the_daemon_saw_it_end(stored(), read):
        return True
    # Workers that keep no log, such as a dynamic workflow's, were seen only by the daemon.
    if read.reading.gap or read.reading.blind or read.info.unmetered:
        return stored().status == read.status and stored().usage.tokens >= read.usage.tokens
    return False


def _only_the_daemon_saw_it_end(stored: Run, read: Run) -> bool:
    """A killed agent writes no ending. Its files count again once it has been resumed or prompted."""
    has_gone_on = read.life > stored.life or read.turn.number > stored.turn.number
    return stored.over and not has_gone_on and stored.usage.tokens >= read.usage.tokens
