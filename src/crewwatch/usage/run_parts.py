"""What runs' files say of their usage, run after run. A long history is read on several cores."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import cycle

import msgspec
from msgspec import Struct

from crewwatch.core.model.charges import Charge, Item, RunningBill
from crewwatch.core.model.timesheet import RunUsage
from crewwatch.sources.base import Listed, Source, UsageRead
from crewwatch.sources.io.files import why
from crewwatch.sources.registry import CATALOG
from crewwatch.sources.repositories import repository_of
from crewwatch.system import forks
from crewwatch.usage.totals import place_of_usage, usage_of

# Most readings are over by then. In a longer one, the copies inherit decoders and prices that are ready.
_ALONE_FOR = 0.03

Progress = Callable[[Sequence[Listed]], Iterable[Listed]]


class SomeItems(Struct, array_like=True, tag=1):
    charges: list[Charge]
    bills: list[RunningBill]


class RunEnd(Struct, array_like=True, tag=2):
    """The last part of each run."""

    usage: RunUsage | None  # None if nothing of it can be read
    unreadable: dict[str, str]  # the reason for each place
    is_settled: bool = False  # it need not be read again until its files change


RunPart = SomeItems | RunEnd


def read_runs(
    sources: Mapping[str, Source], runs: Sequence[Listed], take: Callable[[Listed, RunPart], None], progress: Progress
) -> None:
    """The parts come to `take` in the order of the runs, however many processes read them."""
    began = time.monotonic()
    done = 0
    while done < len(runs) and time.monotonic() - began < _ALONE_FOR:
        _read_run(sources, runs[done], partial(take, runs[done]))
        done += 1
    rest = runs[done:]
    if not rest:
        return
    with contextlib.ExitStack() as stack:
        readers = _start_readers(sources, rest, stack)
        for listed, reader in zip(progress(rest), cycle(readers)):
            if reader is None:
                _read_run(sources, listed, partial(take, listed))
                continue
            for part in reader.messages():
                take(listed, part)
                if type(part) is RunEnd:
                    break


def _start_readers(
    sources: Mapping[str, Source], runs: Sequence[Listed], stack: contextlib.ExitStack
) -> list[forks.Fork[RunPart] | None]:
    """They take the runs in turn. None stands for this process, where no other can be started."""

    def read_share(share: Sequence[Listed], send: Callable[[RunPart], None]) -> None:
        for listed in share:
            _read_run(sources, listed, send)

    count = min(forks.usable_cores(), len(runs))
    if count == 1:
        return [None]
    decoder = msgspec.msgpack.Decoder(RunPart)
    return [forks.start(partial(read_share, runs[first::count]), decoder, stack) for first in range(count)]


def _read_run(sources: Mapping[str, Source], listed: Listed, send: Callable[[RunPart], None]) -> None:
    source = sources[listed.key.source]
    try:
        if source.itemizes:
            usage, unreadable = _itemized(source, listed, send)
            is_over = True
        else:
            # It brings in the code for processes, which conversations do not need.
            from crewwatch.history.reading import from_files

            run = from_files(source, listed.key, time.time()).run
            usage, unreadable = usage_of(run), run.reading.blind
            # A listing's time need not change while the run goes on.
            is_over = run.over
    except OSError as error:
        send(RunEnd(None, {listed.name: why(error)}))
        return
    usage.incomplete = usage.incomplete or bool(unreadable)
    places = {f"{listed.name}: {where}": reason for where, reason in unreadable.items()}
    send(RunEnd(usage, places, is_settled=is_over and not unreadable))


def _itemized(source: Source, listed: Listed, send: Callable[[RunPart], None]) -> UsageRead:
    def send_items(items: list[Item]) -> None:
        charges = [item for item in items if type(item) is Charge]
        send(SomeItems(charges, [item for item in items if type(item) is RunningBill]))

    read = source.read_usage(listed.key, send_items)
    usage = read.usage
    if repository := repository_of(listed.key, usage.folder):
        usage.repository = repository.path
    if not usage.attended:
        usage.job = CATALOG.job(place_of_usage(usage), ()).name
    return read
