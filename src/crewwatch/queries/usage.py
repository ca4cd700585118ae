"""Usage in the fleet."""

from collections.abc import Sequence

from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.days import day_of
from crewwatch.usage.totals import Period, Totals, totals_of


async def in_fleet(settings: Settings, period: Period, by: Sequence[str]) -> Totals:
    """Each host has its own days and prices. Raises UsageError."""
    from crewwatch.delivery.base import OutputError
    from crewwatch.fleet.view import fleet_usage
    from crewwatch.queries.present import unreachable

    try:
        days, doubts = await fleet_usage(settings.mqtt)
    except OutputError as error:
        raise unreachable(error) from None
    rows = [replace(row, host=host, day=usage.day) for host, usage in days for row in usage.rows]
    first = earlier = ""
    if not period.is_endless:
        first = day_of(period.start)
        earlier = day_of(period.earlier)
    now = [row for row in rows if row.day >= first]
    return totals_of(now, (row for row in rows if earlier <= row.day < first), by, doubts)
