"""The topics. Each is `<prefix>/<host>/<kind>`, and most have further levels."""

from enum import StrEnum

from crewwatch.core.alerting.messages import Message

ONLINE = b"online"
OFFLINE = b"offline"
# A user property of `online`: the daemon will publish it again within this many seconds.
REPEAT_PROPERTY = "repeat_s"
REPEAT_ONLINE = 60
# Another: it differs for each daemon, so that two with one host name can tell.
DAEMON_PROPERTY = "daemon"
# Takes a host's place in the topic of a request that is for the whole fleet. No host can have this name.
EVERY_HOST = "@all"


class TopicKind(StrEnum):
    STATUS = "status"
    ALERTS = "alerts"
    ACTIVE = "active"
    FINDINGS = "findings"
    RESOLVED = "resolved"
    ACKED = "acked"
    RUNS = "runs"
    JOBS = "jobs"
    USAGE = "usage"
    SILENCES = "silences"
    SUBSCRIBERS = "subscribers"
    CONTROL = "control"
    RECEIPTS = "receipts"


# The retained alerts that are not firing conditions.
PAST_ALERTS = (TopicKind.FINDINGS, TopicKind.ACKED, TopicKind.RESOLVED)


def topic_filter(prefix: str, host: str, kind: TopicKind) -> str:
    """Matches every topic of one kind. `host` may be `+`."""
    base = f"{prefix}/{host}/{kind}"
    if kind in {TopicKind.STATUS, TopicKind.CONTROL, TopicKind.RECEIPTS}:
        return base
    if kind is TopicKind.ALERTS:
        return f"{base}/#"
    return f"{base}/+"


def alert_topic(base: str, message: Message) -> str:
    return f"{base}/{TopicKind.ALERTS}/{message.severity}/{message.rule}"


def retained_kind(message: Message) -> TopicKind:
    """Where an alert's latest message is retained."""
    if message.state == "resolved":
        return TopicKind.RESOLVED
    if message.kind == "finding":
        return TopicKind.ACKED if message.acked_at else TopicKind.FINDINGS
    return TopicKind.ACTIVE
