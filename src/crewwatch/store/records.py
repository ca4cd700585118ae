"""What goes into the store and comes out of it."""

import zlib
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from crewwatch.core.alerting.alert import Alert
from crewwatch.core.alerting.messages import Message
from crewwatch.core.encoding import encode
from crewwatch.core.jobs.state import Job
from crewwatch.core.model.facts import JobKey, RunKey, Step
from crewwatch.store import format1
from crewwatch.store.sqlite import CorruptError

# Steps of format 2 begin with this. Those of format 1 begin with zlib's header, which never does.
_FORMAT_2 = b"\2"
_STEPS = msgspec.msgpack.Decoder(list[Step])
_ALERT = msgspec.json.Decoder(Alert)
_JOB = msgspec.json.Decoder(Job)
_MESSAGE = msgspec.json.Decoder(Message)


class StoredRun(NamedTuple):
    id: int
    key: RunKey
    name: str
    open: bool
    updated: float
    stamp: str | None
    cursor: bytes | None


class StoredRoot(NamedTuple):
    since: float  # when it was first watched
    found_by: str | None  # the source that discovered it, if it was not configured


class Original(NamedTuple):
    """The run that was followed under an identity, and how far it had come."""

    key: RunKey
    progress: float


class RunBatch(Struct):
    """One run's part of a batch, or the host's."""

    steps: list[Step] = field(default_factory=list)
    alerts: dict[str, Alert] = field(default_factory=dict)
    name: str = ""
    open: bool = True
    stamp: str | None = None
    cursor: bytes | None = None
    fresh: bool = False  # read from its start, so it replaces any steps that are stored
    snapshot: bytes | None = None  # the run's state after `steps`


class OutboxChanges(Struct):
    """The messages that have joined or left a queue since the last write, by output and number."""

    queued: dict[tuple[str, int], Message] = field(default_factory=dict)
    dequeued: set[tuple[str, int]] = field(default_factory=set)

    def note(self, output: str, number: int, message: Message | None) -> None:
        """None means that the message has left its queue."""
        if message:
            self.queued[output, number] = message
        elif not self.queued.pop((output, number), None):
            self.dequeued.add((output, number))


class Batch(Struct):
    """What commits together, so that a crash keeps all of it or none."""

    runs: dict[RunKey | None, RunBatch] = field(default_factory=dict)
    outbox: OutboxChanges = field(default_factory=OutboxChanges)
    roots: dict[str, StoredRoot] = field(default_factory=dict)
    originals: dict[tuple[str, str], Original] = field(default_factory=dict)  # by source and identity
    moved_from: dict[RunKey, RunKey] = field(default_factory=dict)  # by new key: the key that is stored
    jobs: dict[JobKey, Job | None] = field(default_factory=dict)  # None for one that has been forgotten
    alert_parts: dict[str, RunBatch] = field(default_factory=dict)  # by id, the part that holds each alert
    meta: dict[str, Any] = field(default_factory=dict)


def pack_json(value: Alert | Message | Job | JobKey) -> bytes:
    return encode(msgspec.json.encode, value)


def pack_steps(steps: list[Step]) -> bytes:
    data = encode(msgspec.msgpack.encode, steps)
    # Setting up the default window costs more than deflating a second's worth of steps.
    is_small = len(data) <= 8192
    packer = zlib.compressobj(level=1, wbits=10, memLevel=3) if is_small else zlib.compressobj(level=1)
    return _FORMAT_2 + packer.compress(data) + packer.flush()


def unpack_steps(data: bytes) -> list[Step]:
    try:
        if data.startswith(_FORMAT_2):
            return _STEPS.decode(zlib.decompress(data[1:]))
        steps = _STEPS.decode(zlib.decompress(data))
        return [Step(step.order, step.now, list(map(format1.upgrade_fact, step.facts))) for step in steps]
    except (zlib.error, msgspec.DecodeError, TypeError, AttributeError) as error:
        raise CorruptError(f"stored facts are damaged: {error}") from None


def unpack_alert(data: bytes, key: RunKey | None = None) -> Alert:
    """An alert of format 1 can explain others only if the key of its run is given."""
    try:
        return format1.upgrade_alert(_ALERT.decode(data), data, key)
    except (ValueError, TypeError) as error:
        raise CorruptError(f"a stored alert is damaged: {error}") from None


def unpack_job(data: bytes) -> Job:
    try:
        return _JOB.decode(data)
    except (ValueError, TypeError) as error:
        raise CorruptError(f"a stored job is damaged: {error}") from None


def unpack_message(data: bytes) -> Message:
    try:
        return _MESSAGE.decode(data)
    except (ValueError, TypeError) as error:
        raise CorruptError(f"a queued message is damaged: {error}") from None
