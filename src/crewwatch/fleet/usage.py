"""The days of usage that the hosts of a fleet retain."""

import asyncio
import secrets
from datetime import date

import aiomqtt

from crewwatch.config.model import Mqtt
from crewwatch.core.units import plural
from crewwatch.fleet.connector import Connector, Login
from crewwatch.fleet.incoming import BadMessageError, Incoming, decode, incoming
from crewwatch.fleet.link import Link
from crewwatch.fleet.topics import TopicKind, topic_filter
from crewwatch.usage.totals import DayUsage

_LARGEST_DAY = 8_000_000
_LARGEST_FIGURE = 1e15
_QUIET = 0.5
_LONGEST_GATHER = 30.0


class _Replay:
    def __init__(self, prefix: str) -> None:
        self.hosts: set[str] = set()
        self.days: dict[tuple[str, str], DayUsage] = {}
        self.unreadable: set[str] = set()
        self._prefix = prefix

    async def follow(self, link: Link) -> None:
        async for message in link.messages:
            try:
                received = incoming(self._prefix, message)
                if received.payload:
                    self.hosts.add(received.host)
                if received.payload and received.kind is TopicKind.USAGE:
                    self.days[received.host, received.item] = _read_day(received)
            except BadMessageError:
                self.unreadable.add(message.topic.value)

    async def gather(self, link: Link) -> None:
        """A broker drops what overflows a client's queue, so each host's days are asked for once more by themselves."""
        await link.listen(
            *(topic_filter(self._prefix, "+", kind) for kind in (TopicKind.STATUS, TopicKind.USAGE)), qos=0
        )
        await link.wait_for_replay(_QUIET)
        if len(self.hosts) > 1:
            for host in sorted(self.hosts):
                await link.ask_for_replay([topic_filter(self._prefix, host, TopicKind.USAGE)])
            await link.wait_for_replay(_QUIET)


async def fleet_usage(settings: Mqtt) -> tuple[list[tuple[str, DayUsage]], list[str]]:
    """Each day with its host, and why some may be missing. Raises SinkError."""
    replay = _Replay(settings.prefix)
    doubts = []
    async with Connector(settings).connect(Login(f"crewwatch-view-{secrets.token_hex(4)}")) as link:
        following = asyncio.create_task(replay.follow(link))
        try:
            async with asyncio.timeout(_LONGEST_GATHER):
                await replay.gather(link)
        except (TimeoutError, aiomqtt.MqttError):
            doubts.append("the broker took too long to send its retained messages, so days may be missing.")
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)
    if silent := sorted(replay.hosts - {host for host, _ in replay.days}):
        doubts.append(f"no usage is published by {', '.join(silent)}: it has had none, or runs an older crewwatch.")
    if replay.unreadable:
        doubts.append(f"{plural(len(replay.unreadable), 'topic')} could not be read, such as {min(replay.unreadable)}.")
    return [(host, usage) for (host, _), usage in sorted(replay.days.items())], doubts


def _read_day(received: Incoming) -> DayUsage:
    """Raises BadMessageError."""
    usage = decode(received.payload, DayUsage, _LARGEST_DAY)
    if usage.day != received.item or not _is_date(usage.day):
        raise BadMessageError("it has no valid day")
    for row in usage.rows:
        if not all(abs(figure) < _LARGEST_FIGURE for figure in (row.all_tokens, row.cost, row.estimated_cost)):
            raise BadMessageError("a figure is out of range")
    return usage


def _is_date(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False
