"""Every setting, with its parser and default."""

import re
import socket
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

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


def _own_name() -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", socket.gethostname()) or "localhost"


@dataclass(frozen=True)
class Watch:
    roots: Annotated[tuple[str, ...], v.paths] = ()
    discover: Annotated[bool, v.flag] = True
    sources: Annotated[tuple[str, ...], v.sources] = tuple(FRAMEWORKS)
    host: Annotated[str, v.host_name] = field(default_factory=_own_name)


@dataclass(frozen=True)
class Sampler:
    interval: Annotated[float, v.interval] = 1.0


@dataclass(frozen=True)
class Store:
    max_age: Annotated[float, v.seconds] = 30 * 86400.0
    max_size: Annotated[float, v.megabytes] = 1e9
    outbox: Annotated[int, v.count] = 10_000


@dataclass(frozen=True)
class Outputs:
    failing_after: Annotated[float, v.seconds] = 60.0
    excerpts: Annotated[bool, v.flag] = False


@dataclass(frozen=True)
class Mqtt:
    url: Annotated[v.Broker | None, v.broker] = None
    prefix: Annotated[str, v.topic] = "crewwatch"
    username: Annotated[str | None, v.text] = None
    password: Annotated[str | None, v.text] = field(default=None, repr=False)
    password_file: File = None
    ca_file: File = None
    cert_file: File = None
    key_file: File = None
    timeout: Annotated[float, v.seconds] = 10.0
    min_severity: Grade = "low"
    accept_control: Annotated[bool, v.flag] = False
    home_assistant: Annotated[bool, v.flag] = False
    home_assistant_prefix: Annotated[str, v.topic] = "homeassistant"


@dataclass(frozen=True)
class Metrics:
    listen: Annotated[v.Address | None, v.address] = None


@dataclass(frozen=True)
class Alertmanager:
    url: Annotated[str | None, v.base_url] = field(default=None, repr=False)
    urls: Annotated[tuple[str, ...], v.base_urls] = field(default=(), repr=False)
    repeat: Annotated[float, v.seconds] = 60.0
    min_severity: Grade = "medium"


@dataclass(frozen=True)
class Notify:
    urls: Annotated[tuple[str, ...], v.texts] = field(default=(), repr=False)
    group_wait: Annotated[float, parse_duration] = 2.0
    interval: Annotated[float, parse_duration] = 30.0
    min_severity: Grade = "high"
    repeat: Annotated[float | None, v.seconds] = None


@dataclass(frozen=True)
class Hook:
    command: Annotated[tuple[str, ...], v.command] = field(default=(), repr=False)
    timeout: Annotated[float, v.seconds] = 30.0
    min_severity: Grade = "high"


@dataclass(frozen=True)
class AlertFile:
    path: File = None
    min_severity: Grade = "low"


@dataclass(frozen=True)
class Heartbeat:
    url: Annotated[str | None, v.http_url] = field(default=None, repr=False)
    interval: Annotated[float, v.seconds] = 60.0


@dataclass(frozen=True)
class Summary:
    at: Annotated[Schedule | None, v.time_of_day] = None


class HostOffline(NamedTuple):
    """`[rules.host_offline]`, which a subscriber judges."""

    enabled: bool = True
    severity: Severity = HOST_OFFLINE.severity
    after: float = parse_duration(HOST_OFFLINE.limits["after"].default)


@dataclass(frozen=True)
class Settings:
    watch: Watch = field(default_factory=Watch)
    sampler: Sampler = field(default_factory=Sampler)
    store: Store = field(default_factory=Store)
    outputs: Outputs = field(default_factory=Outputs)
    mqtt: Mqtt = field(default_factory=Mqtt)
    metrics: Metrics = field(default_factory=Metrics)
    alertmanager: Alertmanager = field(default_factory=Alertmanager)
    notify: Notify = field(default_factory=Notify)
    alert_file: AlertFile = field(default_factory=AlertFile)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    hook: Hook = field(default_factory=Hook)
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
