"""A conversation's tokens and cost as facts. Each fact carries only what has not been counted before."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from msgspec import Struct, field

from crewwatch.core.model import facts as f
from crewwatch.core.model.charges import ModelBill, settle, shares
from crewwatch.sources.conversations import events as e
from crewwatch.sources.conversations.charging import LastReply
from crewwatch.sources.conversations.counted import Bills, CountedReplies
from crewwatch.sources.conversations.dialect import MAIN
from crewwatch.sources.prices import PriceList

# The rows of one reply are next to each other, so a few ids carry a count across a restart.
_RECENT = 8
_MAX_MODELS = 64
_NO_COST = f.Cost()


class _Unbilled(Struct, array_like=True):
    tokens: int = 0
    estimate: float = 0.0


class SpentSoFar(Struct):
    """What is saved with the cursor."""

    model: str = ""
    last_reply: str = ""
    last_charged: LastReply = field(default_factory=LastReply)
    recent: dict[str, f.TokenCount] = field(default_factory=dict)
    unbilled: dict[str, dict[str, _Unbilled]] = field(default_factory=dict)  # by model and task, since the last bill
    billed: Bills | None = field(default_factory=dict)  # None in a fork whose parent's totals are unknown


class Spending:
    def __init__(
        self,
        run: str,
        spent: SpentSoFar,
        counted_replies: CountedReplies,
        prices: PriceList,
        exists: Callable[[str], bool],
    ) -> None:
        """`exists` says whether another conversation's transcript is still there."""
        self._run = run
        self._spent = spent
        self._replies = counted_replies
        self._prices = prices
        self._exists = lru_cache(maxsize=8)(exists)
        for reply, tokens in spent.recent.items():
            counted_replies.count(run, reply, tokens)

    def used(self, task: str, used: e.Used) -> Iterator[f.Reply]:
        spent = self._spent
        if task == MAIN and used.model:
            spent.model = used.model
            spent.last_reply = used.id
        # If the parent is gone, the copy is the only record of what was spent.
        if used.copied_from and self._exists(used.copied_from):
            spent.billed = self._replies.bill_after(used.copied_from, used.id)
            return
        tokens = self._replies.count(self._run, used.id, used.tokens)
        total = tokens.total
        if not total:
            return
        self._remember(used.id)
        model = used.model or spent.model
        if used.cost is not None:
            yield f.Reply(task, used.at, model, tokens, used.cost if tokens == used.tokens else _NO_COST, part=True)
            return
        unbilled = self._unbilled(model, task)
        unbilled.tokens += total
        cost = _NO_COST
        if price := self._prices.get(model, used.provider, used.tier, used.at):
            # A reply's later rows repeat its searches.
            searches = used.searches if tokens == used.tokens else 0
            cost = price.for_request(used.tokens).of(tokens, used.long_cache, searches)
            unbilled.estimate += cost.total
        yield f.Reply(task, used.at, model, tokens, cost, part=True, estimated=price is not None)

    def billed(self, bill: e.Bill) -> Iterator[f.Billed]:
        """The agent's own cost takes the place of the estimates since its last bill."""
        spent = self._spent
        before = spent.billed
        spent.billed = dict(list(bill.models.items())[:_MAX_MODELS])
        unbilled = spent.unbilled
        spent.unbilled = {}
        self._replies.note_bill(self._run, spent.last_reply, spent.billed)
        if before is None:
            return
        estimates = {
            model: ModelBill(sum(own.estimate for own in tasks.values()), sum(own.tokens for own in tasks.values()))
            for model, tasks in unbilled.items()
        }
        for models, cost, _ in settle(spent.billed, before, estimates):
            # The bill does not say which subagent spent what.
            parts = [(model, task, own) for model in models for task, own in unbilled.get(model, {}).items()]
            parts = parts or [(models[0], MAIN, _Unbilled())]
            weights = [ModelBill(own.estimate, own.tokens) for _, _, own in parts]
            for (model, task, own), share in zip(parts, shares(cost, weights), strict=True):
                yield f.Billed(task, bill.at, model, share, own.estimate, own.tokens)

    def _remember(self, reply: str) -> None:
        recent = self._spent.recent
        if reply:
            recent[reply] = self._replies.counted(reply)
        if len(recent) > _RECENT:
            del recent[next(iter(recent))]

    def _unbilled(self, model: str, task: str) -> _Unbilled:
        unbilled = self._spent.unbilled
        if model not in unbilled and len(unbilled) >= _MAX_MODELS:
            return _Unbilled()
        return unbilled.setdefault(model, {}).setdefault(task, _Unbilled())
