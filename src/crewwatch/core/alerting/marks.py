"""What people have said about alerts: which ones they have seen, and which they do not want to hear of."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import asdict, replace

from crewwatch.core.alerting.messages import Message, SilenceView
from crewwatch.core.model.facts import Silence
from crewwatch.core.units import epoch, iso

# An acknowledgement is forgotten after this long. A condition that is still firing then becomes active again.
_ACK_LASTS = 90 * 86400.0


class Ack(Struct, frozen=True):
    """Somebody has seen an alert at this revision. An escalation has a higher one, so it is not covered."""

    host: str
    id: str
    revision: int
    at: float
    until: float

    def covers(self, message: Message) -> bool:
        return firing_revision(message) <= self.revision


def ack_of(message: Message, wall: float) -> Ack:
    return Ack(message.host, message.id, firing_revision(message), at=wall, until=wall + _ACK_LASTS)


def key_of(message: Message) -> str:
    """`Message.key` as text, which can be a key in JSON."""
    return f"{message.host} {message.id}"


def firing_revision(message: Message) -> int:
    """The revision of the last announcement before any resolve."""
    return message.revision - 1 if message.state == "resolved" else message.revision


class Marks:
    def __init__(self, acks: Iterable[Ack] = (), silences: Iterable[Silence] = ()) -> None:
        self.acks = {(ack.host, ack.id): ack for ack in sorted(acks, key=lambda ack: ack.revision)}
        self.silences = list(silences)

    def in_force(self, wall: float) -> list[Silence]:
        return [silence for silence in self.silences if wall < silence.until]

    def silence_for(self, message: Message, wall: float) -> Silence | None:
        for silence in self.in_force(wall):
            if silence.matches(
                message.rule,
                message.run,
                message.task,
                project=message.project,
                host=message.host,
                job=message.job,
                folder=message.context.get("folder"),
                user=message.user,
            ):
                return silence
        return None

    def mark(self, message: Message, wall: float) -> Message:
        """The message with `acked_at` and `silenced_by` filled in, where they apply."""
        ack = self.acks.get(message.key)
        if ack and ack.covers(message):
            message = replace(message, acked_at=iso(ack.at))
        if message.state == "firing" and (silence := self.silence_for(message, wall)):
            message = replace(message, silenced_by=silence.id)
        return message


def silence_view(silence: Silence) -> SilenceView:
    fields = asdict(silence)
    fields["until"] = iso(silence.until)
    return SilenceView(**fields)


def silence_from(view: SilenceView) -> Silence:
    """One whose time cannot be read has expired."""
    fields = asdict(view)
    fields["until"] = epoch(view.until) or 0.0
    return Silence(**fields)
