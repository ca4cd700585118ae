"""A conversation's replies and bills as the ledger wants them. The ledger knows which of them it has had before."""

from msgspec import Struct

from crewwatch.core.model.charges import Charge, Item, Pricing, RunningBill
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.dialect import MAIN
from crewwatch.sources.prices import PriceList

_MAX_MODELS = 64


class LastReply(Struct, array_like=True):
    """Of the agent that was prompted. It is saved with the cursor."""

    model: str = ""
    at: float = 0.0


class Charging:
    def __init__(self, run: str, last: LastReply, prices: PriceList, *, remembered: int) -> None:
        """A reply has several rows. So many replies are `remembered`, to give each its first row's time."""
        self.items: list[Item] = []
        self._run = run
        self._last = last
        self._prices = prices
        self._remembered = remembered
        self._recent: dict[str, Charge] = {}

    def take(self) -> list[Item]:
        items = self.items
        self.items = []
        return items

    def used(self, task: str, used: e.Used) -> None:
        reply = used.id or f"{self._run} {task} {used.at} {used.tokens.total}"
        earlier = self._recent.get(reply)
        if earlier and used.tokens.total <= earlier.tokens.total:
            return
        at = earlier.at if earlier else used.at
        model = used.model or self._last.model
        if task == MAIN and used.model:
            self._last.model = model
            self._last.at = at
        charge = Charge(reply, at, model, used.tokens, 0.0, Pricing.UNKNOWN, 0.0, used.copied_from)
        if used.cost is not None:
            charge.cost = used.cost.total
            charge.pricing = Pricing.REPORTED
        elif price := self._prices.get(model, used.provider, used.tier, at):
            charge.cost = price.for_request(used.tokens).of(used.tokens, used.long_cache, used.searches).total
            charge.pricing = Pricing.LOWER_BOUND if price.is_lower_bound else Pricing.ESTIMATED
            if used.searches:
                charge.fees = price.of_searches(used.searches)
                if price.searches is None:
                    charge.pricing = Pricing.LOWER_BOUND
        if self.items and self.items[-1] is earlier:
            self.items.pop()
        self.items.append(charge)
        self._recent[reply] = charge
        if len(self._recent) > 2 * self._remembered:
            self._recent = dict(list(self._recent.items())[-self._remembered :])

    def billed(self, bill: e.Bill) -> None:
        if bill.models:
            self.items.append(RunningBill(bill.at, self._last.at, dict(list(bill.models.items())[:_MAX_MODELS])))
