"""Which rules are in force, at what severity and with what limits, for the host and for each run."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from crewwatch.core.alerting.catalog import Overrides, RuleCatalog
from crewwatch.core.jobs.naming import DeclaredJob, is_within
from crewwatch.core.model.facts import RANK, JobKey, Place, Severity
from crewwatch.core.model.run import Run
from crewwatch.core.model.views import Attribution
from crewwatch.core.rules.base import ROOT, Limits, LimitType, Rule
from crewwatch.core.rules.breach import Verdict
from crewwatch.core.rules.budget import BUDGET
from crewwatch.core.units import parse_duration, parse_number, parse_size


def parse_severity(value: object) -> Severity:
    for severity in RANK:
        if str(value).lower() == severity:
            return severity
    raise ValueError('write "low", "medium" or "high"')


PARSERS: dict[LimitType, Callable[[object], Any]] = {
    LimitType.DURATION: parse_duration,
    LimitType.SIZE: parse_size,
    LimitType.NUMBER: parse_number,
    LimitType.SEVERITY: parse_severity,
}


class ConfiguredRule(Struct, frozen=True):
    """A rule with the settings applied."""

    rule: Rule
    enabled: bool
    severity: Severity | None  # None unless it was graded differently
    limits: Limits
    hints: Mapping[str, str]  # the framework's own, by variety; the empty one is for any


class RuleCheck(NamedTuple):
    configured: ConfiguredRule
    function: Callable[..., Verdict]


class RuleSet:
    """The rules for some runs, and the checks of the enabled ones by what they judge."""

    def __init__(self, rules: Iterable[ConfiguredRule]) -> None:
        self.all = {configured.rule.name: configured for configured in rules}
        enabled = [configured for configured in self.all.values() if configured.enabled]
        self.host = [RuleCheck(item, item.rule.host) for item in enabled if item.rule.host]
        self.job = [RuleCheck(item, item.rule.job) for item in enabled if item.rule.job]
        self.run = [RuleCheck(item, item.rule.run) for item in enabled if item.rule.run]
        self.task = [RuleCheck(item, item.rule.task) for item in enabled if item.rule.task]
        self.ended = [RuleCheck(item, item.rule.ended) for item in enabled if item.rule.ended]
        self.tree = [RuleCheck(item, item.rule.tree) for item in enabled if item.rule.tree]

    @cached_property
    def counting_work(self) -> "RuleSet":
        """Those that a good reply or a tool's result can set off."""
        return RuleSet(configured for configured in self.all.values() if configured.rule.counts_work)


class Policy:
    """Each of these overrides the one before: a rule's own defaults, its framework's, the host's settings,
    and the settings of each folder or pattern in `roots` that holds the run, the longest last.
    """

    def __init__(
        self,
        catalog: RuleCatalog,
        settings: Overrides | None = None,
        roots: Mapping[str, Overrides] | None = None,
        off: Iterable[str] = (),
        labels: Mapping[str, Mapping[str, str]] | None = None,
        jobs: Iterable[DeclaredJob] = (),
    ) -> None:
        """The rules in `off` are disabled whatever the settings say.

        `labels` are the user's own, by folder or pattern. Those under the empty one are for everything.
        """
        self._labels = labels or {}
        self.catalog = catalog
        self.jobs = {job.name: job for job in jobs}
        self.job_at = lru_cache(maxsize=1024)(self._find_job)
        self._settings = settings or {}
        self._roots = roots or {}
        self._off = frozenset(off)
        self._sets: dict[tuple[str, bool, tuple[str, ...]], RuleSet] = {}

    def for_run(self, run: Run) -> RuleSet:
        return self.rules_at(run.place, attended=bool(run.info.attended))

    def rules(self, root: str = "", source: str = "", *, attended: bool = False) -> RuleSet:
        return self.rules_at(Place(source, root), attended=attended)

    def rules_at(self, place: Place, *, attended: bool = False) -> RuleSet:
        patterns = tuple(pattern for pattern in sorted(self._roots, key=len) if is_within(pattern, place))
        key = (place.source, attended, patterns)
        if key not in self._sets:
            self._sets[key] = self._configure(place.source, attended, patterns)
        return self._sets[key]

    @cached_property
    def host_checks(self) -> list[RuleCheck]:
        checks = list(self.rules().host)
        for pattern, settings in self._roots.items():
            for configured, function in self._configure("", False, [pattern]).host:
                if configured.rule.for_each_root and configured.rule.name in settings:
                    checks.append(RuleCheck(replace(configured, limits={**configured.limits, ROOT: pattern}), function))
        return checks

    def budgets(self) -> list[str]:
        """The folders and patterns that have a daily budget. The empty one is the host."""
        limits = [configured.limits for configured, _ in self.host_checks if configured.rule is BUDGET]
        return [each.get(ROOT, "") for each in limits if each["daily"]]

    def without(self, rules: Iterable[str]) -> "Policy":
        return Policy(
            self.catalog, self._settings, self._roots, self._off.union(rules), self._labels, self.jobs.values()
        )

    def job_of(self, run: Run) -> JobKey | None:
        """None for a conversation that a person has open."""
        return None if run.info.attended else self.job_at(run.place)

    def origin_of(self, run: Run) -> Attribution:
        return self.origin(run.place, self.job_of(run))

    def origin(self, place: Place | None = None, job: JobKey | None = None) -> Attribution:
        """With no place, the host's."""
        labels = dict(self._labels.get("", {}))
        if place is None:
            return Attribution(None, labels)
        for pattern in sorted(self._labels, key=len):
            if is_within(pattern, place):
                labels.update(self._labels[pattern])
        project = self.catalog.project_at(place)
        folder = self.catalog.project(place.source, place.root, place.folder)
        return Attribution(project, labels, place.user or None, job, None if folder == project else folder)

    def _find_job(self, place: Place) -> JobKey:
        return self.catalog.job(place, self.jobs.values())

    def _configure(self, source: str, attended: bool, patterns: Iterable[str]) -> RuleSet:
        judging = self.catalog.judging(source)
        layers = [judging.defaults]
        if attended:
            layers.append(judging.attended_defaults)
        layers.append(self._settings)
        by_root = [self._roots[pattern] for pattern in patterns]
        configured = []
        for name, rule in self.catalog.rules_for(source).items():
            given: dict[str, Any] = {}
            for layer in layers if rule.is_hostwide else layers + by_root:
                given.update(layer.get(name, {}))
            limits = {key: PARSERS[limit.type](given.get(key, limit.default)) for key, limit in rule.limits.items()}
            enabled = given.get("enabled", True) and name not in self._off
            configured.append(ConfiguredRule(rule, enabled, given.get("severity"), limits, _hints(judging.hints, name)))
        return RuleSet(configured)


def _hints(hints: Mapping[str, str], rule: str) -> dict[str, str]:
    found = {}
    for name, hint in hints.items():
        hinted_rule, _, variety = name.partition(":")
        if hinted_rule == rule:
            found[variety] = hint
    return found
