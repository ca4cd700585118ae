"""Counting each reply once, however many rows and files repeat it."""

from crewwatch.core.model.charges import ModelBill
from crewwatch.core.model.facts import NO_TOKENS, TokenCount

Bills = dict[str, ModelBill]


class CountedReplies:
    """Shared by the conversations of one agent, since a fork repeats its parent's replies.

    Past the `limit`, the conversations that were used longest ago are forgotten first.
    """

    def __init__(self) -> None:
        self.limit = 100_000
        self._counted: dict[int, TokenCount] = {}  # by the hash of a reply's id
        self._by_run: dict[str, list[int]] = {}
        self._bills: dict[str, dict[str, Bills]] = {}  # by run, then by the last reply that a bill covers

    def count(self, run: str, reply: str, tokens: TokenCount) -> TokenCount:
        """The part of `tokens` that has not been counted before."""
        if not reply:
            return tokens
        key = hash(reply)
        before = self._counted.get(key)
        if before is None:
            self._make_room()
            self._counted[key] = tokens
            self._by_run.setdefault(run, []).append(key)
            return tokens
        if before == tokens:
            return NO_TOKENS
        new = TokenCount(
            input=max(0, tokens.input - before.input),
            output=max(0, tokens.output - before.output),
            cache_read=max(0, tokens.cache_read - before.cache_read),
            cache_write=max(0, tokens.cache_write - before.cache_write),
        )
        self._counted[key] = before + new
        return new

    def counted(self, reply: str) -> TokenCount:
        return self._counted.get(hash(reply), NO_TOKENS)

    def note_bill(self, run: str, last_reply: str, bills: Bills) -> None:
        self._bills.setdefault(run, {})[last_reply] = bills

    def bill_after(self, run: str, last_reply: str) -> Bills | None:
        """The totals that a fork inherits, if it was made after this reply."""
        return self._bills.get(run, {}).get(last_reply)

    def forget(self, run: str) -> None:
        """For a conversation that is read again from its start."""
        self._bills.pop(run, None)
        for key in self._by_run.pop(run, ()):
            del self._counted[key]

    def _make_room(self) -> None:
        if len(self._counted) < self.limit:
            return
        run, keys = next(iter(self._by_run.items()))
        older = len(keys) // 2 + 1
        for key in keys[:older]:
            del self._counted[key]
        del self._by_run[run]
        self._bills.pop(run, None)
        if keys[older:]:
            self._by_run[run] = keys[older:]
