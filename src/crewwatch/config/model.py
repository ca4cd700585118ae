"""Every setting, with its parser and default."""

import os
import re
from typing import Annotated, NamedTuple

from msgspec import Struct, field
from msgspec.structs import asdict

from crewwatch.config import values as v
from crewwatch.core.alerting.catalog import Overrides
from crewwatch.core.alerting.notices import HOST_OFFLINE, NOTICES
from crewwatch.core.alerting.policy import ConfiguredRule, Policy, parse_severity
from crewwatch.core.jobs.naming import DeclaredJob
from crewwatch.core.model.facts import Schedule, Severity
from crewwatch.core.units import parse_duration
from crewwatch.sources.prices import Price
from crewwatch.sources.registry import CATALOG, FRAMEWORKS, Choices

File = Annotated[str | None, v.path]
Grade = Annotated[Severity, parse_severity]
SECRET_KEYS = {"url", "urls", "password", "command"}


class Section(Struct, frozen=True):
    """A table of the settings file. Each field is annotated with its parser."""

    def __repr__(self) -> str:
        """Without the secrets, so that it is safe to log."""
        shown = (f"{key}={value!r}" for key, value in asdict(self).items() if key not in SECRET_KEYS)
        return f"{type(self).__name__}({', '.join(shown)})"


def _own_name() -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", os.uname().nodename) or "localhost"


class Watch(Section, frozen=True):
    roots: Annotated[tuple[str, ...], v.paths] = ()
    discover: Annotated[bool, v.flag] = True
    sources: Annotated[tuple[str, ...], v.sources] = tuple(FRAMEWORKS)
    host: Annotated[str, v.host_name] = field(default_factory=_own_name)


class Sampler(Section, frozen=True):
    interval: Annotated[float, v.interval] = 1.0


class StoreLimits(Section, frozen=True):
    max_age: Annotated[float, v.seconds] = 30 * 86400.0
    max_size: Annotated[float, v.megabytes] = 1e9
    outbox: Annotated[int, v.count] = 10_000


class Outputs(Section, frozen=True):
    failing_after: Annotated[float, v.seconds] = 60.0
    excerpts: Annotated[bool, v.flag] = False


class Mqtt(Section, frozen=True):
    url: Annotated[v.Broker | None, v.broker] = None
    prefix: Annotated[str, v.topic] = "crewwatch"
    username: Annotated[str | None, v.text] = None
    password: Annotated[str | None, v.text] = None
    password_file: File = None
    ca_file: File = None
    cert_file: File = None
    key_file: File = None
    timeout: Annotated[float, v.seconds] = 10.0
    min_severity: Grade = "low"
    accept_control: Annotated[bool, v.flag] = False
    home_assistant: Annotated[bool, v.flag] = False
    home_assistant_prefix: Annotated[str, v.topic] = "homeassistant"


class Metrics(Section, frozen=True):
    listen: Annotated[v.Address | None, v.address] = None


class Alertmanager(Section, frozen=True):
    url: Annotated[str | None, v.base_url] = None
    urls: Annotated[tuple[str, ...], v.base_urls] = ()
    repeat: Annotated[float, v.seconds] = 60.0
    min_severity: Grade = "medium"


class Notify(Section, frozen=True):
    urls: Annotated[tuple[str, ...], v.texts] = ()
    group_wait: Annotated[float, parse_duration] = 2.0
    interval: Annotated[float, parse_duration] = 30.0
    min_severity: Grade = "high"
    repeat: Annotated[float | None, v.seconds] = None


class Hook(Section, frozen=True):
    command: Annotated[tuple[str, ...], v.command] = ()
    timeout: Annotated[float, v.seconds] = 30.0
    min_severity: Grade = "high"


class AlertFile(Section, frozen=True):
    path: File = None
    min_severity: Grade = "low"


class Heartbeat(Section, frozen=True):
    url: Annotated[str | None, v.http_url] = None
    interval: Annotated[float, v.seconds] = 60.0


class Access(Section, frozen=True):
    group: Annotated[str | None, v.text] = None


class Summary(Section, frozen=True):
    at: Annotated[Schedule | None, v.time_of_day] = None


class HostOffline(NamedTuple):
    """`[rules.host_offline]`, which a subscriber judges."""

    enabled: bool = True
    severity: Severity = HOST_OFFLINE.severity
    after: float = parse_duration(HOST_OFFLINE.limits["after"].default)


class Settings(Struct, frozen=True):
    watch: Watch = field(default_factory=Watch)
    sampler: Sampler = field(default_factory=Sampler)
    store: StoreLimits = field(default_factory=StoreLimits)
    outputs: Outputs = field(default_factory=Outputs)
    mqtt: Mqtt = field(default_factory=Mqtt)
    metrics: Metrics = field(default_factory=Metrics)
    alertmanager: Alertmanager = field(default_factory=Alertmanager)
    notify: Notify = field(default_factory=Notify)
    alert_file: AlertFile = field(default_factory=AlertFile)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    hook: Hook = field(default_factory=Hook)
    access: Access = field(default_factory=Access)
    summary: Summary = field(default_factory=Summary)
    host_offline: HostOffline = field(default_factory=HostOffline)
    labels: dict[str, str] = field(default_factory=dict)
    root_labels: dict[str, dict[str, str]] = field(default_factory=dict)
    rules: Overrides = field(default_factory=dict)
    roots: dict[str, Overrides] = field(default_factory=dict)
    prices: dict[str, Price] = field(default_factory=dict)
    jobs: tuple[DeclaredJob, ...] = ()

    def choices(self) -> Choices:
        return Choices(self.watch.sources, self.prices)

    def policy(self) -> Policy:
        return Policy(CATALOG, self.rules, self.roots, labels={"": self.labels, **self.root_labels}, jobs=self.jobs)

    def notices(self) -> dict[str, ConfiguredRule]:
        """The alerts about delivery. Of these, only `host_offline` has settings."""
        found = {name: ConfiguredRule(rule, True, None, {}, {}) for name, rule in NOTICES.items()}
        offline = self.host_offline
        limits = {"after": offline.after}
        found[HOST_OFFLINE.name] = ConfiguredRule(HOST_OFFLINE, offline.enabled, offline.severity, limits, {})
        return found

    def warnings(self) -> list[str]:
        """About settings that are accepted, because earlier versions took them, but have no effect."""
        return [
            f'roots."{root}".rules.{name} has no effect, because that rule judges the whole host. '
            f"Move it to [rules.{name}]."
            for root, rules in self.roots.items()
            for name in rules
            if CATALOG.rules[name].is_hostwide
        ]
