"""Counting each reply once, whichever files, copies and readings it comes from.

The store has a row for every reply. A reply is known again by its id within a run, and by its id and time across
runs, since some gateways use the same ids again. Rows are only added or raised, so losing a file loses nothing.
A run's entries are worked out from its rows and its bills. Where a source's replies have no ids, the fuller
account of the run is kept.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from msgspec.structs import replace

from crewwatch.core.model.charges import Charge, Item, ModelBill, RunningBill, settle, shares
from crewwatch.core.model.facts import NO_TOKENS, RunKey
from crewwatch.core.model.timesheet import QUARTER, CopiedReplies, RunUsage, TimesheetEntry, quarter_of
from crewwatch.core.text import session_of
from crewwatch.sources.registry import identity_of, itemizes
from crewwatch.usage.store import ChargeRow, UsageStore


class Posting:
    """One reading of a run, on its way into the store. Its items may come in several transactions."""

    def __init__(self, store: UsageStore, key: RunKey, *, as_guest: bool = False) -> None:
        self._store = store
        self._key = key
        self._identity = identity_of(key)
        self._is_guest = as_guest
        self._changed_at = math.inf
        self._former_name = session_of(key.run) if session_of(key.run) != key.run else ""
        self._old_sums_until: dict[str, float] = {}  # by identity
        self._bills: list[RunningBill] = []
        self._copied: CopiedReplies | None = None
        self._taken_from: dict[str, float] = {}  # the runs that lose replies to this one, with the latest's time

    def add(self, items: Iterable[Item]) -> None:
        store = self._store
        run, self._is_guest = store.enter(self._identity, as_guest=self._is_guest)
        has_old_runs = store.has_old_runs()
        rows: dict[int, ChargeRow] = {}
        for item in items:
            if isinstance(item, RunningBill):
                self._bills.append(item)
            elif (has_old_runs or self._former_name or item.copied_from) and (owner := self._old_owner(item)):
                self._note_copy(owner, item.at)
            else:
                reply = _number(item.id)
                rows[reply] = _row(run, reply, item)
        self._changed_at = min([self._changed_at, *[row.at for row in rows.values()]])
        if not store.add_charges([rows[reply] for reply in sorted(rows)]):
            for row in rows.values():
                self._add_again(row)

    def finish(self, told: RunUsage, *, is_whole_reading: bool) -> None:
        """The entries of `told` count only for a source that has no items."""
        self._store.enter(self._identity, as_guest=self._is_guest)
        known = self._store.get(self._identity)
        usage = _updated(known, told, is_whole_reading=is_whole_reading)
        if not itemizes(told.source):
            usage.entries = _fuller(usage.entries, told)
            self._store.put(self._identity, usage)
            return
        new_bills = [bill for bill in self._bills if all(bill.models != each.models for each in usage.bills)]
        usage.bills = sorted([*usage.bills, *new_bills], key=_order_of_bills)
        if self._copied and (usage.copied is None or self._copied.until >= usage.copied.until):
            usage.copied = self._copied
        since = self._changed_at
        if known is None or is_whole_reading or new_bills or self._copied:
            since = -math.inf
        self._add_up(self._identity, usage, since)
        for identity, until in self._taken_from.items():
            if fork := self._store.get(identity):
                if fork.copied is None or until >= fork.copied.until:
                    fork.copied = CopiedReplies(self._identity, until)
                self._add_up(identity, fork, -math.inf)

    def _add_again(self, row: ChargeRow) -> None:
        known, owner, is_guest = self._store.charge_like(row)
        if known.run != row.run:
            # The host's runs come before guests, and an original before a fork's copy.
            if (self._is_guest, row.is_copy) >= (is_guest, known.is_copy):
                self._note_copy(owner, known.at)
                return
            self._taken_from[owner] = max(known.at, self._taken_from.get(owner, 0.0))
        # With as many tokens, the newer price counts.
        fuller = row if row.tokens >= known.tokens else known
        fuller = replace(fuller, run=row.run, at=known.at, is_copy=row.is_copy)
        if fuller != known:
            self._store.replace_charge(known, fuller)
            self._changed_at = min(self._changed_at, known.at)

    def _note_copy(self, owner: str, at: float) -> None:
        if self._copied is None or at >= self._copied.until:
            self._copied = CopiedReplies(owner, at)

    def _old_owner(self, charge: Charge) -> str | None:
        """Another run whose sums from format 1 include this reply."""
        owner = self._store.old_owner(_number(f"{charge.id} {charge.at}"))
        # The daemon saved sums with no record of their replies: a fork's parent's, or this run's under its bare name.
        if owner is None and (name := charge.copied_from or self._former_name):
            other = identity_of(self._key._replace(run=name))
            if other not in self._old_sums_until:
                self._old_sums_until[other] = _end_of_old_sums(self._store.get(other))
            owner = other if charge.at < self._old_sums_until[other] else None
        return None if owner == self._identity else owner

    def _add_up(self, identity: str, usage: RunUsage, since: float) -> None:
        """Entries before `since` stay as they are, unless a bill or older sums tie them to later ones."""
        if usage.carried is None:
            usage.carried = [entry for entry in usage.entries if entry.tokens.total or entry.reported]
            since = -math.inf
        if since == math.inf:
            self._store.put(identity, usage)
            return
        start = quarter_of(max(0.0, since))
        if any(bill.at >= start for bill in usage.bills) or any(entry.at >= start for entry in usage.carried):
            start = 0
        parts = self._store.charges_of(identity, start, [bill.at for bill in usage.bills])
        if start:
            parts += [entry for entry in usage.entries if entry.at < start]
        else:
            parts += _not_itemized(usage, parts)
            other = self._store.get(usage.copied.run) if usage.copied else None
            parts += _apply_bills(usage, parts, other.bills if other else [])
        usage.entries = _by_quarter(parts)
        if usage.copied:
            usage.failures = [at for at in usage.failures if at > usage.copied.until]
        elif not usage.entries and usage.began_at:
            usage.entries = [TimesheetEntry(quarter_of(usage.began_at), "")]
        self._store.put(identity, usage)


def _end_of_old_sums(usage: RunUsage | None) -> float:
    if usage is None:
        return -math.inf
    entries = usage.entries if usage.carried is None else usage.carried
    return max((entry.at + QUARTER for entry in entries if entry.tokens.total), default=-math.inf)


def _updated(known: RunUsage | None, told: RunUsage, *, is_whole_reading: bool) -> RunUsage:
    """The stored record with what a reading tells, apart from its entries."""
    if known is None:
        return replace(told, entries=[], failures=list(told.failures))
    if known.is_judged_from_files:
        known = replace(known, outcome="", reason="", ended_at=0.0, is_judged_from_files=False)
    usage = replace(known, root=told.root)
    # A copy of a file has the original's name with something added.
    if not told.name.startswith(known.name) or not known.root:
        usage.name = told.name
    for name in ("folder", "job", "user", "unit", "repository", "outcome", "reason", "ended_at"):
        setattr(usage, name, getattr(told, name) or getattr(known, name))
    # Only the daemon sees a run's service, and whether pi has a terminal.
    usage.attended = told.attended or known.attended
    if usage.attended:
        usage.job = ""
    elif known.unit and not told.unit:
        usage.job = known.job
    usage.began_at = min(filter(None, (known.began_at, told.began_at)), default=0.0)
    # Only the daemon sees a death, and it leaves no trace in the files.
    earlier = [at for at in known.failures if at < told.began_at]
    usage.failures = earlier + max(told.failures, known.failures[len(earlier) :], key=len)
    has_seen_all = is_whole_reading and told.began_at <= usage.began_at
    usage.incomplete = told.incomplete or (known.incomplete and not has_seen_all)
    return usage


def _fuller(known: list[TimesheetEntry], told: RunUsage) -> list[TimesheetEntry]:
    """A run that has lost old files is smaller as a whole, and may still have spent more since."""
    known_tokens = sum(entry.tokens.total for entry in known)
    entries = {(entry.at, entry.model): entry for entry in known if entry.tokens.total or entry.cost}
    # A record with no time gets that of its reading. So two accounts may be the same work at different times.
    overlap = told.incomplete or any((entry.at, entry.model) in entries for entry in told.entries)
    if not entries or not overlap or told.tokens == known_tokens:
        return told.entries if told.tokens >= known_tokens else known
    for entry in told.entries:
        key = (entry.at, entry.model)
        if entry.tokens.total >= entries.get(key, entry).tokens.total:
            entries[key] = entry
    return list(entries.values())


def _number(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest(), signed=True)


def _row(run: int, reply: int, charge: Charge) -> ChargeRow:
    tokens = charge.tokens
    return ChargeRow(
        run,
        reply,
        charge.at,
        charge.model,
        tokens.input,
        tokens.output,
        tokens.cache_read,
        tokens.cache_write,
        charge.cost,
        charge.fees,
        int(charge.pricing),
        1 if charge.copied_from else 0,
    )


def _order_of_bills(bill: RunningBill) -> tuple[float, float]:
    return bill.at, sum(line.cost for line in bill.models.values())


def _by_quarter(parts: Iterable[TimesheetEntry]) -> list[TimesheetEntry]:
    entries: dict[tuple[float, str], TimesheetEntry] = {}
    for part in parts:
        key = (quarter_of(part.at), part.model)
        if part.tokens.total or part.reported:
            entries.setdefault(key, TimesheetEntry(*key)).add(part)
    return [entries[key] for key in sorted(entries)]


def _not_itemized(usage: RunUsage, parts: list[TimesheetEntry]) -> list[TimesheetEntry]:
    """What the sums that were carried over hold beyond the replies, because files were gone before those were read."""
    carried = usage.carried or []
    if not carried:
        return []
    itemized = {(entry.at, entry.model): entry.tokens for entry in _by_quarter(parts)}
    last_at = max(entry.at for entry in carried)
    found = sum(tokens.total for (at, _), tokens in itemized.items() if at <= last_at)
    if found >= sum(entry.tokens.total for entry in carried):
        usage.carried = []
        return []
    rest = (entry.without(itemized.get((entry.at, entry.model), NO_TOKENS)) for entry in carried)
    return [entry for entry in rest if entry.tokens.total]


def _apply_bills(
    usage: RunUsage, parts: list[TimesheetEntry], others_bills: Sequence[RunningBill]
) -> list[TimesheetEntry]:
    """Give the parts that a bill covers their share of it. Returns what was billed with no reply.

    `others_bills` are those of the run that this one has copied replies from.
    """
    times = [bill.at for bill in usage.bills]
    covered: list[list[TimesheetEntry]] = [[] for _ in range(len(times) + 1)]
    for part in parts:
        covered[bisect_left(times, part.at)].append(part)
    copied_until = usage.copied.until if usage.copied else -math.inf
    extra = []
    earlier: RunningBill | None = None
    for bill, its_parts in zip(usage.bills, covered, strict=False):
        if bill.last_reply_at <= copied_until:
            # The bill is a copy too. If the other run has paid it, that includes what only this one has a record of.
            if any(bill.models == each.models for each in others_bills):
                for part in its_parts:
                    part.bill(0.0)
        elif (earlier.last_reply_at if earlier else -math.inf) >= copied_until:
            extra += _spread(usage, bill, earlier, its_parts)
        elif inherited := [each for each in others_bills if each.last_reply_at == copied_until]:
            # A fork's totals begin at its parent's. If those are unknown, the estimates stay.
            extra += _spread(usage, bill, inherited[-1], its_parts)
        earlier = bill
    return extra


def _spread(
    usage: RunUsage, bill: RunningBill, earlier: RunningBill | None, parts: list[TimesheetEntry]
) -> list[TimesheetEntry]:
    estimates: dict[str, ModelBill] = {}
    for part in parts:
        line = estimates.setdefault(part.model, ModelBill(0.0, 0))
        line.cost += part.cost
        line.tokens += part.tokens.total
    extra = []
    for models, cost, is_short in settle(bill.models, earlier.models if earlier else {}, estimates):
        billed = [part for part in parts if part.model in models]
        if not billed:
            extra.append(TimesheetEntry(quarter_of(bill.at), models[0], reported=cost))
        weights = [ModelBill(part.cost, part.tokens.total) for part in billed]
        if is_short and not all(weight.cost for weight in weights):
            usage.incomplete = True
        for part, share in zip(billed, shares(cost, weights), strict=True):
            part.bill(share)
    return extra
