"""What the ledger is told of a conversation: a charge for each reply, and the agent's own bills."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from crewwatch.core.model.facts import TokenCount


class Pricing(IntEnum):
    """Where a charge's cost comes from. It is stored."""

    UNKNOWN = 0
    LOWER_BOUND = 1
    ESTIMATED = 2
    REPORTED = 3


class Charge(Struct, array_like=True, gc=False):
    """All that one reply has used so far. It may come again, the same or higher, and in a copy of its file."""

    id: str
    at: float  # when the reply began
    model: str
    tokens: TokenCount
    cost: float
    pricing: Pricing
    fees: float = 0.0  # the part of `cost` that is not for tokens
    copied_from: str = ""  # the conversation that paid for it, if this one is a fork


class ModelBill(Struct, array_like=True):
    cost: float
    tokens: int


class RunningBill(Struct, array_like=True):
    """The agent's own totals since its conversation began. A fork starts from its parent's. It is stored."""

    at: float
    last_reply_at: float
    models: dict[str, ModelBill]


Item = Charge | RunningBill


class Settlement(NamedTuple):
    """What a bill says that some models' replies cost."""

    models: list[str]
    cost: float
    is_short: bool = False  # the bill has fewer tokens than those replies


def settle(
    bill: Mapping[str, ModelBill], earlier: Mapping[str, ModelBill], estimates: Mapping[str, ModelBill]
) -> Iterator[Settlement]:
    """Match what a bill adds to the one before with the replies between them, whose estimates are given by model.

    A bill names the model that was asked for, and a reply the one that answered. They differ for an alias, and on
    Bedrock, Vertex and gateways. So whatever does not match by name and tokens is settled together.
    """
    unmatched = dict(estimates)
    others: dict[str, ModelBill] = {}
    for model, total in bill.items():
        before = earlier.get(model, ModelBill(0.0, 0))
        added = ModelBill(total.cost - before.cost, total.tokens - before.tokens)
        if added.cost <= 0:
            continue
        if model in unmatched and added.tokens >= unmatched[model].tokens:
            del unmatched[model]
            yield Settlement([model], added.cost)
        else:
            others[model] = added
    if not unmatched:
        # The agent's side calls leave no reply.
        yield from (Settlement([model], added.cost) for model, added in others.items())
        return
    cost = sum(added.cost for added in others.values())
    is_short = sum(added.tokens for added in others.values()) < sum(each.tokens for each in unmatched.values())
    # A bill lacks the share of a process that was killed, so the estimate may be the better figure.
    if cost and not (is_short and cost < sum(each.cost for each in unmatched.values())):
        yield Settlement(list(unmatched), cost, is_short)


def shares(cost: float, estimates: list[ModelBill]) -> list[float]:
    """Split a cost in proportion to estimates, or to tokens if some have no price."""
    by_cost = all(each.cost > 0 for each in estimates)
    weights = [each.cost if by_cost else max(1, each.tokens) for each in estimates]
    whole = sum(weights)
    return [cost * weight / whole for weight in weights]
