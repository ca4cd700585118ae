"""Every rule and cause there is: the shared ones, and those that the frameworks bring."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec import Struct, field

from crewwatch.core.alerting import notices
from crewwatch.core.alerting.causes import SHARED_CAUSES, Cause
from crewwatch.core.alerting.inhibition import CauseTable
from crewwatch.core.jobs.naming import DeclaredJob, job_at
from crewwatch.core.model.facts import JobKey, Place
from crewwatch.core.rules import BY_SUBJECT, SHARED_RULES
from crewwatch.core.rules.base import Rule, Signal
from crewwatch.core.text import label

# By rule: `enabled`, `severity` or a limit's name, and its value as it would be written in settings.
Overrides = Mapping[str, Mapping[str, Any]]


class Judging(Struct, frozen=True, kw_only=True):
    """How one framework's runs are judged."""

    signals: frozenset[Signal]
    rules: tuple[Rule, ...] = ()  # one that has a shared rule's name takes its place
    causes: tuple[Cause, ...] = ()
    # Better hints than the rules' own, by `rule:variety` or `rule`. `{run}` becomes the run's name.
    hints: Mapping[str, str] = field(default_factory=dict)
    defaults: Overrides = field(default_factory=dict)
    attended_defaults: Overrides = field(default_factory=dict)  # on top of those, while a person has the run open
    # The project's folder, given a run's root. It is used for runs that name no working folder.
    project_folder: Callable[[str], str] = lambda root: ""


_ANY_FRAMEWORK = Judging(signals=frozenset(Signal))


class RuleCatalog:
    """Raises ValueError if a framework names a rule, variety or limit that does not exist."""

    def __init__(self, frameworks: Mapping[str, Judging]) -> None:
        self.frameworks = frameworks
        every_rule = [*SHARED_RULES, *(rule for judging in frameworks.values() for rule in judging.rules)]
        self.rules: dict[str, Rule] = {}
        for rule in every_rule:
            self.rules.setdefault(rule.name, rule)
        # Frameworks that are built alike may bring the same rows.
        rows = dict.fromkeys([*SHARED_CAUSES, *(row for judging in frameworks.values() for row in judging.causes)])
        self.causes = CauseTable(rows, every_rule)
        for judging in frameworks.values():
            self.causes.expand(judging.hints)
            self._check(judging.defaults)
            self._check(judging.attended_defaults)

    def judging(self, source: str) -> Judging:
        return self.frameworks.get(source, _ANY_FRAMEWORK)

    def project(self, source: str, root: str, folder: str = "") -> str | None:
        """The name of a run's repository or working folder, if that is known."""
        path = folder or self.judging(source).project_folder(root)
        return label(path.rstrip("/").rpartition("/")[2]) or None

    def project_at(self, place: Place) -> str | None:
        return self.project(place.source, place.root, place.repository or place.folder)

    def job(self, place: Place, declared: Iterable[DeclaredJob]) -> JobKey:
        """The job of a headless run."""
        folder = place.folder or self.judging(place.source).project_folder(place.root)
        project = self.project(place.source, place.root, place.repository or folder)
        return job_at(place._replace(folder=folder), project, declared)

    def rules_for(self, source: str) -> dict[str, Rule]:
        """The rules that apply to a source's runs. With no source, every rule."""
        if not source:
            return self.rules
        judging = self.judging(source)
        shared = {rule.name: rule for rule in SHARED_RULES if judging.signals.issuperset(rule.needs)}
        return shared | {rule.name: rule for rule in judging.rules}

    def sources_of(self, rule: str) -> list[str]:
        return [source for source in self.frameworks if rule in self.rules_for(source)]

    def subject_of(self, rule: str) -> str:
        """The heading under which a rule is listed."""
        if rule in notices.NOTICES:
            return notices.SUBJECT
        for subject, rules in BY_SUBJECT.items():
            if self.rules[rule] in rules:
                return subject
        return f"Only for {', '.join(self.sources_of(rule))}"

    def _check(self, overrides: Overrides) -> None:
        for name, given in overrides.items():
            if name not in self.rules or given.keys() - {"enabled", "severity", *self.rules[name].limits}:
                raise ValueError(f"the defaults for {name} name a rule or a limit that does not exist")
