"""Sums of tokens and cost."""

from crewwatch.core.model.facts import TokenCount
from crewwatch.core.model.mutable import Mutable
from crewwatch.core.model.statuses import CostBasis


class TokenSum(Mutable):
    """Sums of tokens. `input` never includes cached ones."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0

    @property
    def tokens(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write

    def add_tokens(self, tokens: "TokenCount | TokenSum", sign: int = 1) -> None:
        self.input += sign * tokens.input
        self.output += sign * tokens.output
        self.cache_read += sign * tokens.cache_read
        self.cache_write += sign * tokens.cache_write


class Usage(TokenSum):
    cost: float = 0.0
    partial: bool = False  # there were also model calls whose usage is in no file
    estimated: float = 0.0  # the part of the cost that is from list prices
    has_price: bool = False  # so a cost of zero is right, as for a local model

    @property
    def is_unknown(self) -> bool:
        """Whether there were model calls, and none of them was recorded."""
        return self.partial and not self.tokens

    @property
    def known_cost(self) -> float | None:
        """None where tokens were used and no price is known for any of them."""
        if (self.tokens or self.partial) and not self.cost and not self.has_price:
            return None
        return self.cost

    @property
    def rounded_cost(self) -> float | None:
        return None if self.known_cost is None else round(self.cost, 8)

    @property
    def basis(self) -> CostBasis:
        if self.known_cost is None:
            return CostBasis.UNKNOWN
        return CostBasis.ESTIMATED if round(self.estimated, 8) else CostBasis.REPORTED

    def add(self, tokens: TokenCount, cost: float, *, is_estimate: bool = False) -> None:
        """Every reply comes through here several times, so it does not call `add_tokens`."""
        self.input += tokens.input
        self.output += tokens.output
        self.cache_read += tokens.cache_read
        self.cache_write += tokens.cache_write
        self.cost += cost
        if is_estimate:
            self.estimated += cost
            self.has_price = True
