"""journald's native protocol."""

import socket
import struct
from collections.abc import Mapping

from crewwatch.core.alerting.messages import Message, advice, one_line

SOCKET = "/run/systemd/journal/socket"
# Marks an entry as an alert. systemd/crewwatch.catalog explains it to `journalctl -x`.
ALERT_MESSAGE_ID = "7c1f6be04a9d4e0fb35d2a8c9e61d7f4"
_PRIORITIES = {"high": 3, "medium": 4, "low": 6}
_RESOLVED = 5
_MAX_FIELD = 16_000


def alert_fields(message: Message) -> dict[str, object]:
    text = f"{message.host}: {one_line(message)}"
    if message.is_loud:
        text += f" → {advice(message)}"
    return {
        "MESSAGE": text,
        "MESSAGE_ID": ALERT_MESSAGE_ID,
        "PRIORITY": _RESOLVED if message.state == "resolved" else _PRIORITIES[message.severity],
        "CREWWATCH_ALERT_ID": message.id,
        "CREWWATCH_REVISION": message.revision,
        "CREWWATCH_RULE": message.rule,
        "CREWWATCH_SEVERITY": message.severity,
        "CREWWATCH_STATE": message.state,
        "CREWWATCH_ROOT": message.root,
        "CREWWATCH_RUN": message.run,
        "CREWWATCH_TASK": message.task,
        "CREWWATCH_HINT": message.hint,
        "CREWWATCH_HOST": message.host,
        "CREWWATCH_SOURCE": message.source,
        "CREWWATCH_PROJECT": message.project,
        "CREWWATCH_JOB": message.job,
        **{f"CREWWATCH_LABEL_{name.upper()}": value for name, value in message.labels.items()},
    }


def datagram(fields: Mapping[str, object]) -> bytes:
    """Every value is length-prefixed, so no text can pose as another field."""
    parts = []
    for name, value in {"SYSLOG_IDENTIFIER": "crewwatch", **fields}.items():
        if value is not None:
            data = str(value)[:_MAX_FIELD].encode(errors="replace")
            parts.append(name.encode() + b"\n" + struct.pack("<Q", len(data)) + data + b"\n")
    return b"".join(parts)


class Journal:
    def __init__(self, timeout: float | None = None) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(timeout)

    def send(self, data: bytes) -> None:
        """Blocks while journald is frozen. Raises OSError."""
        self._socket.sendto(data, SOCKET)
