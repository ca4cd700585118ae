"""The metrics for Prometheus. They are built at each scrape, so a finished task leaves no series."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from crewwatch.core.alerting.messages import DaemonView, Message, RunView, Status
from crewwatch.core.model.facts import RANK, JobKey
from crewwatch.core.model.host import Spender
from crewwatch.core.model.statuses import TASK_ACTIVE
from crewwatch.core.model.usage import Usage
from crewwatch.core.model.views import Attribution

_MAX_JOBS = 200
_TOKEN_KINDS = ("input", "output", "cache_read", "cache_write")
_ALERT_LABELS = ["rule", "severity"]


class JobFigures(NamedTuple):
    key: JobKey
    origin: Attribution
    last_success_at: float
    next_due_at: float | None


class Figures(NamedTuple):
    status: Status
    usage: Usage  # since the daemon started
    usage_by: Mapping[Spender, Usage]  # the same, split
    announced: Counter[tuple[str, str]]  # by rule and severity
    findings: list[Message]  # the active ones
    rules: Sequence[str]  # every rule's name
    jobs: Sequence[JobFigures] = ()  # the one that changed longest ago first


def registry(figures: Figures) -> CollectorRegistry:
    collectors = CollectorRegistry()
    collectors.register(_Collector(figures))
    ProcessCollector(registry=collectors)
    return collectors


class _Collector(Collector):
    def __init__(self, figures: Figures) -> None:
        self._figures = figures

    def collect(self) -> Iterator[Metric]:
        yield from _totals(self._figures)
        yield from _split_totals(self._figures.usage_by)
        yield from _alerts(self._figures)
        yield from _tasks(self._figures.status.runs)
        yield from _jobs(self._figures.jobs)
        yield from _health(self._figures.status.daemon)


def _totals(figures: Figures) -> Iterator[Metric]:
    tokens = CounterMetricFamily("crewwatch_tokens", "Tokens used by all agents.", labels=["kind"])
    for kind in _TOKEN_KINDS:
        tokens.add_metric([kind], getattr(figures.usage, kind))
    yield tokens
    yield CounterMetricFamily("crewwatch_cost_dollars", "Cost of all agents.", figures.usage.cost)
    yield GaugeMetricFamily("crewwatch_runs", "Runs being followed.", len(figures.status.runs))


def _split_totals(usage_by: Mapping[Spender, Usage]) -> Iterator[Metric]:
    names = Spender._fields
    tokens = CounterMetricFamily("crewwatch_usage_tokens", "Tokens used.", labels=[*names, "kind"])
    cost = CounterMetricFamily("crewwatch_usage_cost_dollars", "Cost, reported or estimated.", labels=names)
    for spender, usage in usage_by.items():
        for kind in _TOKEN_KINDS:
            tokens.add_metric([*spender, kind], getattr(usage, kind))
        cost.add_metric(spender, usage.cost)
    yield from (tokens, cost)


def _alerts(figures: Figures) -> Iterator[Metric]:
    announced = CounterMetricFamily("crewwatch_alerts", "Alerts announced.", labels=_ALERT_LABELS)
    # Every series starts at zero: `increase()` sees no rise in one that first appears as 1.
    counts: dict[tuple[str, str], int] = dict.fromkeys(product(figures.rules, RANK), 0)
    counts.update(figures.announced)
    for labels, count in counts.items():
        announced.add_metric(labels, count)
    yield announced
    yield _count_of("crewwatch_alerts_firing", "Conditions firing now.", figures.status.alerts)
    yield _count_of("crewwatch_findings_active", "Findings announced in the last hour.", figures.findings)


def _count_of(name: str, meaning: str, alerts: Iterable[Message]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning)
    series = (_labels(alert, rule=alert.rule, severity=alert.severity).items() for alert in alerts)
    for labels, count in Counter(map(frozenset, series)).items():
        gauge.add_sample(name, dict(labels), count)
    return gauge


def _labels(item: Message | RunView, **ours: str) -> dict[str, str]:
    """The user's labels differ from root to root, so each series names its own."""
    labels = item.labels | ours
    if item.project:
        labels["project"] = item.project
    if item.job:
        # Prometheus sets `job` itself.
        labels["agent_job"] = item.job
    return labels


def _tasks(runs: list[RunView]) -> Iterator[Metric]:
    tokens = CounterMetricFamily("crewwatch_task_tokens", "Tokens used by a live task.")
    by_field: dict[str, CounterMetricFamily | GaugeMetricFamily] = {
        "cost": CounterMetricFamily("crewwatch_task_cost_dollars", "Cost of a live task."),
        "cpu_seconds": CounterMetricFamily("crewwatch_task_cpu_seconds", "CPU time of its processes."),
        "rss_bytes": GaugeMetricFamily("crewwatch_task_memory_bytes", "Memory of its processes."),
        "silent_s": GaugeMetricFamily("crewwatch_task_silent_seconds", "Time since its last activity."),
    }
    for run in runs:
        for task in run.tasks:
            if task.status not in TASK_ACTIVE:
                continue
            labels = _labels(run, source=run.source, root=run.root, run=run.run, task=task.id)
            for kind in _TOKEN_KINDS:
                _add(tokens, labels | {"kind": kind}, getattr(task.tokens, kind))
            for field, family in by_field.items():
                if (value := getattr(task, field)) is not None:
                    _add(family, labels, value)
    yield tokens
    yield from by_field.values()


def _add(family: Metric, labels: dict[str, str], value: float) -> None:
    family.add_sample(f"{family.name}_total" if family.type == "counter" else family.name, labels, value)


def _jobs(jobs: Sequence[JobFigures]) -> Iterator[Metric]:
    success = GaugeMetricFamily("crewwatch_job_last_success_timestamp_seconds", "When its last good run ended, or 0.")
    due = GaugeMetricFamily("crewwatch_job_next_due_timestamp_seconds", "When its next run should start.")
    # Two folders may have one name, and Prometheus takes each series only once.
    series = {}
    for job in sorted(jobs, key=lambda job: job.next_due_at is not None)[-_MAX_JOBS:]:
        key = job.key
        ours = {"agent_job": key.name, "project": job.origin.project or "", "source": key.source, "user": key.user}
        labels = dict(job.origin.labels) | {name: value for name, value in ours.items() if value}
        series[frozenset(labels.items())] = (labels, job)
    for labels, job in series.values():
        _add(success, labels, job.last_success_at)
        if job.next_due_at:
            _add(due, labels, job.next_due_at)
    yield from (success, due)


def _health(daemon: DaemonView) -> Iterator[Metric]:
    yield GaugeMetricFamily("crewwatch_lag_seconds", "How far behind the daemon is.", daemon.lag_s or 0.0)
    yield CounterMetricFamily("crewwatch_skipped_lines", "Malformed or oversized lines.", daemon.skipped_lines)
    depth = GaugeMetricFamily("crewwatch_outbox_depth", "Messages waiting.", labels=["output"])
    sent = CounterMetricFamily("crewwatch_outbox_sent", "Messages acknowledged.", labels=["output"])
    dropped = CounterMetricFamily("crewwatch_outbox_dropped", "Messages given up.", labels=["output"])
    up = GaugeMetricFamily("crewwatch_output_up", "Whether the output's last attempt worked.", labels=["output"])
    for name, output in daemon.outputs.items():
        depth.add_metric([name], output.waiting)
        sent.add_metric([name], output.sent)
        dropped.add_metric([name], output.dropped)
        up.add_metric([name], 0 if output.error else 1)
    yield from (depth, sent, dropped, up)
