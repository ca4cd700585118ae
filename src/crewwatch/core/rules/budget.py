"""The daily budget, of the host or of one root."""

from crewwatch.core.model.facts import Now, Severity, Spent
from crewwatch.core.model.host import Host
from crewwatch.core.rules.base import ROOT, Limits, Rule, number_limit
from crewwatch.core.rules.breach import UNKNOWN, Breach, Identity, Measure, Verdict
from crewwatch.core.text import encodable, plain_name
from crewwatch.core.units import money


def _budget(host: Host, limits: Limits, _: Now) -> Verdict:
    daily = limits["daily"]
    if not daily:
        return None
    root = encodable(limits.get(ROOT, ""))
    if host.spent is None or root not in host.spent.by_root:
        return UNKNOWN
    breaches = [_over_budget(host.spent, root, limits), _cannot_be_priced(host.spent, root, daily)]
    return [breach for breach in breaches if breach]


def _over_budget(today: Spent, root: str, limits: Limits) -> Breach | None:
    daily = limits["daily"]
    spent = today.by_root[root]
    if spent < min(daily, round(daily * limits["warn_percent"] / 100, 6)):
        return None
    severity: Severity = "high" if spent >= daily else "medium"
    at_least = "at least " if today.unpriced.get(root) else ""
    return Breach(
        f"{_agents(root)} have spent {at_least}{money(spent)} today, which is {int(100 * spent / daily)}% of the daily "
        f"budget of {money(daily)}",
        "`crewwatch usage --since 24h --by run` shows where it went. crewwatch stops nothing by itself.",
        Measure(spent, daily, "dollars"),
        {"day": today.day, "budget_root": root or None},
        severity=severity,
        identity=Identity(key=f"{today.first_called or today.day} {root}"),
    )


def _cannot_be_priced(today: Spent, root: str, daily: float) -> Breach | None:
    if not today.unpriced.get(root):
        return None
    models = ", ".join(dict.fromkeys(plain_name(model, "a model") for model in today.unpriced[root]))
    return Breach(
        f"{_agents(root)} have spent money today that the daily budget of {money(daily)} cannot count, because a "
        f"price is missing for {models}",
        'Give the model\'s dollars per million tokens under [prices."MODEL"], and run `crewwatch reload`.',
        None,
        {"day": today.day, "budget_root": root or None, "unpriced_models": models},
        severity="medium",
        identity=Identity(key=f"{today.first_called or today.day} unpriced {root}"),
    )


def _agents(root: str) -> str:
    return f"Agents in {root}" if root else "Agents"


BUDGET = Rule(
    "budget",
    "condition",
    "high",
    "Today's cost, on the host or in one root, is near its budget (medium) or has reached it, or part of it has no "
    "price (medium). It ends at midnight.",
    {
        "daily": number_limit(0, "dollars in a local day; 0 is no budget"),
        "warn_percent": number_limit(80, "share of the budget that is medium"),
    },
    host=_budget,
    for_each_root=True,
)

RULES = (BUDGET,)
