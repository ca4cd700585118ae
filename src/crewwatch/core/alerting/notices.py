"""The alerts about crewwatch's own delivery. They judge no run, so they have no check and no cause."""

from crewwatch.core.rules.base import Rule, duration_limit

SUBJECT = "Delivery and the fleet"

OUTPUT_FAILING = Rule(
    "output_failing",
    "condition",
    "high",
    "An output has been failing for `outputs.failing_after`. It is announced on the other outputs.",
)
MESSAGE_SET_ASIDE = Rule(
    "message_set_aside",
    "finding",
    "medium",
    "An output accepts other messages but keeps refusing one, so that one was dropped.",
)
HOST_OFFLINE = Rule(
    "host_offline",
    "condition",
    "high",
    "A host has lost its connection to the broker. A subscriber raises it.",
    # A broker that shuts down publishes every host's will.
    {"after": duration_limit("10s", "time for the host to restart or reconnect")},
)
BROKER_OFFLINE = Rule(
    "broker_offline",
    "condition",
    "high",
    "A subscriber cannot reach the broker, so it gets no host's alerts.",
)
DAILY_SUMMARY = Rule(
    "daily_summary",
    "finding",
    "low",
    "How the jobs did, with the medium alerts, at `summary.at`. Notifications and MQTT get it whatever their "
    "`min_severity`.",
)

NOTICES = {rule.name: rule for rule in (OUTPUT_FAILING, MESSAGE_SET_ASIDE, HOST_OFFLINE, BROKER_OFFLINE, DAILY_SUMMARY)}
