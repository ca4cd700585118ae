"""A conversation's replies and bills as the ledger wants them. The ledger knows which of them it has had before."""

from itertools import starmap

from msgspec import Struct
from msgspec.structs import replace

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
        self._run = run
        self._last = last
        self._prices = prices
        self._remembered = remembered
        self._recent: dict[str, e.Used] = {}  # the fullest row of each reply, with the time of its first
        self._unpriced: dict[str, e.Used] = {}
        self._bills: list[Item] = []

    def __len__(self) -> int:
        """How many items `take` would give."""
        return len(self._unpriced) + len(self._bills)

    def take(self) -> list[Item]:
        """A reply is priced only now, since its rows often raise its counts."""
        items = [*starmap(self._charge, self._unpriced.items()), *self._bills]
        self._unpriced = {}
        self._bills = []
        return items

    def used(self, task: str, used: e.Used) -> None:
        reply = used.id or f"{self._run} {task} {used.at} {used.tokens.total}"
        if earlier := self._recent.get(reply):
            if used.tokens.total <= earlier.tokens.total:
                return
            used = replace(used, at=earlier.at)
        if not used.model:
            used = replace(used, model=self._last.model)
        elif task == MAIN:
            self._last.model = used.model
            self._last.at = used.at
        self._unpriced[reply] = self._recent[reply] = used
        if len(self._recent) > 2 * self._remembered:
            self._recent = dict(list(self._recent.items())[-self._remembered :])

    def _charge(self, reply: str, used: e.Used) -> Charge:
        tokens = used.tokens
        cost = fees = 0.0
        if used.cost is not None:
            cost = used.cost.total
            pricing = Pricing.REPORTED
        elif price := self._prices.get(used.model, used.provider, used.tier, used.at):
            cost = price.for_request(tokens).of(tokens, used.long_cache, used.searches).total
            pricing = Pricing.LOWER_BOUND if price.is_lower_bound else Pricing.ESTIMATED
            if used.searches:
                fees = price.of_searches(used.searches)
                if price.searches is None:
                    pricing = Pricing.LOWER_BOUND
        else:
            pricing = Pricing.UNKNOWN
        return Charge(reply, used.at, used.model, tokens, cost, pricing, fees, used.copied_from)

    def billed(self, bill: e.Bill) -> None:
        if bill.models:
            self._bills.append(RunningBill(bill.at, self._last.at, dict(list(bill.models.items())[:_MAX_MODELS])))
