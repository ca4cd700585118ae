"""Checking the options that choose alerts."""

from collections.abc import Mapping

from crewwatch.core.alerting.notices import NOTICES
from crewwatch.core.errors import UsageError, did_you_mean
from crewwatch.sources.registry import CATALOG


def check_filters(options: Mapping[str, str | None]) -> None:
    """`options` has each flag's value. A typo must not silently match nothing, or everything."""
    for flag, value in options.items():
        if value is not None and not value.strip():
            raise UsageError(f"{flag} is empty. To match every alert, leave it out.")
    if rule := options.get("--rule"):
        check_rule(rule)


def check_rule(rule: str) -> None:
    known = [*CATALOG.rules, *NOTICES]
    if rule not in known:
        fix = did_you_mean(rule, known) or "`crewwatch rules` lists them."
        raise UsageError(f"There is no rule {rule}. {fix}")
