"""The user's own labels, such as a team or a runbook link."""

import re

MOST_LABELS = 20
_LONGEST_VALUE = 500
# What Prometheus, Alertmanager and journald all take as a name.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")
# crewwatch sets these itself, apart from the last four, which Prometheus does.
_RESERVED = frozenset(
    {"alertname", "alert_id", "host", "kind", "project", "root", "rule", "run", "service", "severity", "source", "task"}
    | {"agent_job"}
    | {"instance", "job", "le", "quantile"}
)


def fault_in(name: str, value: object) -> str | None:
    """What is wrong with a label, as advice. None if nothing is."""
    if not _NAME.fullmatch(name):
        return "begin its name with a letter, and use at most 40 letters, digits and underscores"
    if name in _RESERVED:
        return "crewwatch or Prometheus sets a label of that name, so choose another"
    if not isinstance(value, str) or not value.strip() or not value.isprintable() or len(value) > _LONGEST_VALUE:
        return f"write one line of text in quotes, not empty and at most {_LONGEST_VALUE} characters"
    return None
