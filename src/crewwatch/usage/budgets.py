"""What the budget rule is told: by the daemon as it saves, and by `backtest` from the same records."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from crewwatch.core.alerting.messages import Message
from crewwatch.core.alerting.policy import Policy
from crewwatch.core.days import day_of, midnight
from crewwatch.core.jobs.naming import holds
from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import NEVER
from crewwatch.core.model.facts import Now
from crewwatch.core.model.timesheet import QUARTER
from crewwatch.core.text import encodable
from crewwatch.history.player import Player
from crewwatch.usage.totals import Row, Splitter, StoredUsage

_MOST_MODELS_NAMED = 5


class BudgetSums:
    """One day's spending against each budget. A budget is a folder or a pattern, and the empty one is the host."""

    def __init__(self, budgets: Sequence[str]) -> None:
        self._costs = dict.fromkeys(budgets, 0.0)
        self._unpriced: dict[str, Counter[str]] = {budget: Counter() for budget in budgets}

    def add(self, run: StoredUsage, row: Row, sign: int = 1) -> None:
        usage = run.usage
        for budget in self._costs:
            if not budget or any(holds(budget, path) for path in (usage.root, usage.folder, usage.repository)):
                self._costs[budget] += sign * row.cost
                self._unpriced[budget].update(dict.fromkeys(row.unpriced_models, sign))

    def fact(self, began_at: float, ends_at: float) -> f.Spent:
        day = day_of(began_at)
        costs = {budget: round(cost, 6) for budget, cost in self._costs.items()}
        unpriced = {budget: sorted(+models)[:_MOST_MODELS_NAMED] for budget, models in self._unpriced.items()}
        return f.Spent(day, costs, unpriced, ends_at)


def budgets_in(policy: Policy) -> list[str]:
    return [encodable(budget) for budget in policy.budgets()]


def once_a_day(earlier: f.Spent | None, spent: f.Spent, began_at: float, priced: Container[str]) -> f.Spent:
    """Keep what a day has reached, so that nothing but the next day can make its alerts fire again.

    A bill can lower an estimate, and prices one run of a model whose next run is unpriced again until it ends.
    A new time zone can give the same hours another date. `priced` are the models that the user has given a price.
    """
    if earlier is None:
        return spent
    if earlier.day != spent.day:
        is_the_same_time = began_at < earlier.ends_at < spent.ends_at + 86400
        return replace(spent, first_called=earlier.first_called or earlier.day) if is_the_same_time else spent
    costs = {budget: max(cost, earlier.by_root.get(budget, 0.0)) for budget, cost in spent.by_root.items()}
    unpriced = {}
    for budget, models in spent.unpriced.items():
        still = {model for model in earlier.unpriced.get(budget, ()) if model not in priced}
        unpriced[budget] = sorted(still.union(models))[:_MOST_MODELS_NAMED]
    return replace(spent, by_root=costs, unpriced=unpriced, first_called=earlier.first_called)


def past_alerts(
    runs: Sequence[StoredUsage],
    splitter: Splitter,
    policy: Policy,
    host: str,
    now: float,
) -> list[Message]:
    """What the budgets would have announced, each at the end of its quarter of an hour."""
    player = Player(policy, host)
    return [
        change.alert.message
        for at, spent in _past_spending(runs, splitter, budgets_in(policy), now)
        for change in player.step(None, [spent], Now(at, at))
        if change.fires
    ]


def _past_spending(
    runs: Iterable[StoredUsage], splitter: Splitter, budgets: Sequence[str], now: float
) -> Iterator[tuple[float, f.Spent]]:
    by_quarter: Mapping[float, list[StoredUsage]] = defaultdict(list)
    for run in runs:
        for entry in run.usage.entries:
            by_quarter[entry.at].append(StoredUsage(run.identity, replace(run.usage, entries=[entry], failures=[])))
    sums = BudgetSums(budgets)
    day_began_at = NEVER
    for quarter in sorted(by_quarter):
        if midnight(quarter) != day_began_at:
            day_began_at = midnight(quarter)
            sums = BudgetSums(budgets)
        for run in by_quarter[quarter]:
            for row in splitter.rows([run], quarter):
                sums.add(run, row)
        yield min(now, quarter + QUARTER - 1), sums.fact(day_began_at, midnight(quarter, 1))
