"""Deciding whether an alert is announced, lowered or muted.

`decide` is the only place where that happens, and the table of causes is all that it goes by.
Whatever the table says, a cause hides an alert only if a person has had at least as much notice of
the cause as they would have had of the alert. So a page is hidden only by another page, or by
one that somebody silenced on purpose.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from crewwatch.core.alerting.alert import HISTORY, Alert
from crewwatch.core.alerting.causes import Action, Cause, Notice
from crewwatch.core.model.facts import Severity
from crewwatch.core.model.providers import GoodRequests
from crewwatch.core.rules.base import CauseRole, Rule
from crewwatch.core.rules.breach import Label

_NOTICE_OF: dict[Severity, Notice] = {"low": Notice.LOW, "medium": Notice.MEDIUM, "high": Notice.PAGE}
_MAX_RETIRED = 256
# A shortage is noticed only after it has lasted, so its effects may begin this long before its alert does.
_NOTICED_WITHIN = 60.0
# The start of a condition is only roughly known, so good replies this soon after it prove nothing.
_ROUGH_START = 5.0
_MOST_NOTICE_FIRST = sorted(Notice, reverse=True)


class Candidate(NamedTuple):
    """An alert that is about to be raised or escalated."""

    severity: Severity  # with the user's grading applied
    is_history: bool = False
    silence: str | None = None  # the id of a silence that matches it


class Explanation(NamedTuple):
    """An alert that a row of the table offers as the candidate's cause."""

    row: Cause
    alert_id: str
    notice: Notice


class Decision(NamedTuple):
    severity: Severity
    muted_by: str | None = None
    related: str | None = None  # the id of the cause that lowered it
    paged: bool = False  # as in Alert


def decide(candidate: Candidate, explanations: Iterable[Explanation]) -> Decision:
    """Muting beats lowering. Where several rows apply, the first one names the cause."""
    severity = candidate.severity
    related = None
    for row, alert_id, notice in explanations:
        if notice < row.needs or notice < _NOTICE_OF[severity]:
            continue
        if row.action is Action.MUTE:
            return Decision(severity, muted_by=alert_id, paged=notice >= Notice.PAGE)
        if severity == "high" and related is None:
            related = alert_id
    # A page is either sent now, silenced on purpose, or lowered because its cause had one.
    paged = severity == "high"
    if related:
        severity = "medium"
    if candidate.is_history:
        return Decision(severity, HISTORY, related)
    if candidate.silence:
        return Decision(severity, f"silence:{candidate.silence}", related, paged)
    return Decision(severity, None, related, paged)


def notice_of(alert: Alert) -> Notice:
    if alert.told == "high":
        return Notice.OWN_PAGE
    if alert.paged:
        return Notice.PAGE
    if alert.muted_by == HISTORY or alert.message.is_note:
        return Notice.LOW
    return Notice.MEDIUM


class Variety(NamedTuple):
    """One kind of alert that the table can tell from others."""

    rule: str
    variety: str = ""

    def __str__(self) -> str:
        return f"{self.rule}:{self.variety}" if self.variety else self.rule


class CauseTable:
    """The rows, looked up by kind of alert. Raises ValueError if they name unknown rules, or go in a circle."""

    def __init__(self, rows: Iterable[Cause], rules: Iterable[Rule]) -> None:
        self.rows = tuple(rows)
        if len({row.name for row in self.rows}) < len(self.rows):
            raise ValueError("two rows of the table of causes have the same name")
        self._named: dict[str, set[Variety]] = defaultdict(set)
        self._playing: dict[CauseRole, list[str]] = defaultdict(list)
        for rule in rules:
            for role in rule.roles:
                self._playing[role].append(rule.name)
            for variety, role in rule.variety_roles.items():
                self._playing[role].append(str(Variety(rule.name, variety)))
            for variety in ("", *rule.varieties):
                kind = Variety(rule.name, variety)
                self._named[rule.name].add(kind)
                self._named[str(kind)].add(kind)
        self.as_cause: dict[Variety, list[Cause]] = defaultdict(list)
        self.as_effect: dict[Variety, list[Cause]] = defaultdict(list)
        for row in self.rows:
            for kind in self.expand(row.causes):
                self.as_cause[kind].append(row)
            for kind in self.expand(row.effects):
                self.as_effect[kind].append(row)
        self._depths = self._find_depths()

    def names(self, named: Iterable[str | CauseRole]) -> list[str]:
        """With each role replaced by the rules and varieties that declare it."""
        names = []
        for each in named:
            names += self._playing[each] if isinstance(each, CauseRole) else [each]
        return names

    def expand(self, named: Iterable[str | CauseRole]) -> set[Variety]:
        """Every kind of alert that the names stand for. A rule's name stands for all of its varieties."""
        kinds: set[Variety] = set()
        for name in self.names(named):
            if name not in self._named:
                raise ValueError(f"there is no rule or variety named {name}")
            kinds |= self._named[name]
        return kinds

    def depth(self, kind: Variety) -> int:
        """The length of its longest chain of causes. Raising alerts in this order puts causes before their effects."""
        return self._depths.get(kind, 0)

    def _find_depths(self) -> dict[Variety, int]:
        causes_of: dict[Variety, set[Variety]] = defaultdict(set)
        for row in self.rows:
            if not row.mutual:
                effects = self.expand(row.effects)
                # A kind that is on both sides of one row comes with the effects.
                causes = self.expand(row.causes) - effects
                for effect in effects:
                    causes_of[effect] |= causes
        depths: dict[Variety, int] = {}
        try:
            for kind in TopologicalSorter(causes_of).static_order():
                depths[kind] = max((depths[cause] + 1 for cause in causes_of.get(kind, ())), default=0)
        except CycleError as error:
            _, kinds = error.args
            circle = " → ".join(map(str, kinds))
            raise ValueError(f"these alerts explain each other, so one row must be mutual: {circle}") from None
        return depths


class Effect(NamedTuple):
    """An alert whose causes are looked for."""

    id: str
    kind: Variety
    labels: Mapping[Label, str]
    began_at: float


class _Shelf(NamedTuple):
    """Alerts are filed together if one row offers them alike as a cause."""

    row: str
    values: tuple[str, ...]  # of the labels that the row compares
    notice: Notice


class CauseIndex:
    """The alerts that may explain others, filed by row, labels and notice.

    Finding an alert's causes takes a few look-ups, however many alerts are open.
    """

    def __init__(self, table: CauseTable) -> None:
        self.table = table
        self._shelves: dict[_Shelf, dict[str, Alert]] = {}
        self._retired: deque[tuple[_Shelf, Alert]] = deque()

    def add(self, alert: Alert) -> None:
        for shelf in self._shelves_of(alert):
            self._shelves.setdefault(shelf, {})[alert.message.id] = alert

    def remove(self, alert: Alert) -> None:
        for shelf in self._shelves_of(alert):
            self._take_off(shelf, alert.message.id)

    def retire(self, alert: Alert) -> None:
        """Its run has left memory. For as long as a row says, a finding still explains the alerts of other runs."""
        self.remove(alert)
        if alert.message.kind != "finding":
            return
        rows = {row.name for row in self.table.rows if Label.RUN not in row.same and row.finding_lasts < math.inf}
        for shelf in self._shelves_of(alert):
            if shelf.row in rows:
                self._shelves.setdefault(shelf, {})[alert.message.id] = alert
                self._retired.append((shelf, alert))
        self.forget_retired(keep=_MAX_RETIRED)

    def forget_retired(self, keep: int = 0) -> None:
        while len(self._retired) > keep:
            shelf, alert = self._retired.popleft()
            if self._shelves.get(shelf, {}).get(alert.message.id) is alert:
                self._take_off(shelf, alert.message.id)

    def explanations(self, effect: Effect, good_requests: GoodRequests, t: float) -> Iterator[Explanation]:
        """For each row that applies, the cause of which a person has had the most notice."""
        for row in self.table.as_effect.get(effect.kind, ()):
            values = _values(row, effect.labels)
            if values is None:
                continue
            for notice in _MOST_NOTICE_FIRST:
                if cause := self._oldest(row, _Shelf(row.name, values, notice), effect, good_requests, t):
                    yield Explanation(row, cause.message.id, notice)
                    break

    def _oldest(self, row: Cause, shelf: _Shelf, effect: Effect, good_requests: GoodRequests, t: float) -> Alert | None:
        found = None
        expired = []
        for alert in self._shelves.get(shelf, {}).values():
            if not _still_counts(row, alert, t):
                expired.append(alert.message.id)
            # No alert explains itself. Nor may two mute each other: that would hide both.
            elif effect.id not in {alert.message.id, alert.muted_by} and _reaches(row, alert, effect, good_requests):
                found = alert
                break
        for alert_id in expired:
            self._take_off(shelf, alert_id)
        return found

    def _shelves_of(self, alert: Alert) -> Iterator[_Shelf]:
        notice = notice_of(alert)
        for row in self.table.as_cause.get(Variety(alert.slot.rule, alert.variety), ()):
            values = _values(row, alert.labels)
            if values is not None and notice >= row.needs:
                yield _Shelf(row.name, values, notice)

    def _take_off(self, shelf: _Shelf, alert_id: str) -> None:
        alerts = self._shelves.get(shelf, {})
        if alerts.pop(alert_id, None) and not alerts:
            del self._shelves[shelf]


def _values(row: Cause, labels: Mapping[Label, str]) -> tuple[str, ...] | None:
    """The values of the labels that the row compares. None if one is missing, since that equals nothing."""
    try:
        return tuple([labels[label] for label in row.same])
    except KeyError:
        return None


def _reaches(row: Cause, cause: Alert, effect: Effect, good_requests: GoodRequests) -> bool:
    """Whether the two began close enough together, with no sign in between that the provider was working."""
    if row.begins_within == math.inf:
        return True
    may_lead_by = row.begins_within if row.mutual else _NOTICED_WITHIN
    if not -may_lead_by <= effect.began_at - cause.began_at <= row.begins_within:
        return False
    if Label.SERVICE not in row.same:
        return True
    earlier, later = sorted((cause.began_at, effect.began_at))
    if cause.message.kind == "condition":
        earlier += _ROUGH_START
    return not good_requests.any_between(effect.labels[Label.USER], effect.labels[Label.SERVICE], earlier, later)


def _still_counts(row: Cause, alert: Alert, t: float) -> bool:
    if alert.firing:
        return True
    lasts = row.finding_lasts if alert.message.kind == "finding" else row.after_resolving
    return lasts > 0 and t - alert.t <= lasts
