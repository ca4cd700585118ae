"""What delivery keeps across restarts. Commands read it too."""

import msgspec

from crewwatch.core.alerting.messages import Message


class Told(msgspec.Struct, frozen=True):
    """When people last heard of an alert, by our own clock: its host's may differ."""

    revision: int
    at: float
    reminders: int = 0


class DeliveryState(msgspec.Struct):
    outputs: list[str] = []  # the names that were last configured
    failing: dict[str, Message] = {}  # the announced `output_failing` alerts, by output
    told: dict[str, Told] = {}  # for reminders

    @classmethod
    def parse(cls, saved: str) -> "DeliveryState":
        """Empty if nothing was saved, or that is damaged."""
        try:
            return msgspec.json.decode(saved, type=cls)
        except msgspec.DecodeError:
            return cls()
