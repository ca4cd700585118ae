"""The engine: facts in, changes of alerts out. The same steps always give the same changes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from crewwatch.core.alerting.alert import Alert, AlertChange, Slot
from crewwatch.core.alerting.causes import OUTAGE
from crewwatch.core.alerting.lifecycle import Lifecycle, SetKey
from crewwatch.core.alerting.policy import Policy, RuleCheck, RuleSet
from crewwatch.core.alerting.wording import FoundBreach
from crewwatch.core.jobs import schedules
from crewwatch.core.jobs.agenda import JobAgenda
from crewwatch.core.jobs.runs import duties_to_check, news_of
from crewwatch.core.jobs.state import Job
from crewwatch.core.model import facts as f
from crewwatch.core.model.constants import LEADER, MAIN, NEVER
from crewwatch.core.model.facts import JobKey, Now, Place, RunKey
from crewwatch.core.model.fold import fold
from crewwatch.core.model.host import Host
from crewwatch.core.model.run import Run
from crewwatch.core.model.statuses import TASK_ENDED, Outcome, Stage
from crewwatch.core.model.views import Attribution
from crewwatch.core.rules.alive import LEADER_DIED
from crewwatch.core.rules.breach import UNKNOWN, Breach
from crewwatch.core.rules.outcome import PROBLEM_WAIT

# A finished run stays in memory this long after its last change, because events follow its final status.
_LINGER = PROBLEM_WAIT + 1.0
# A folder that never gets a status, or a dead leader that no rule reports, is given up after this.
_GIVE_UP = 300.0
# A running run whose leader was never found is followed until it has been silent this long.
_LEADERLESS = 86400.0
# These facts cannot start a breach by themselves, so a step that has only these need not be judged.
_UNEVENTFUL = frozenset({f.SignOfLife, f.ToolStarted, f.ToolEnded, f.Logged})
# Most other steps hold only these, which few rules need to see before the next tick.
PLAIN_WORK = _UNEVENTFUL | {f.Reply, f.ToolResult}
# These facts say that time has passed, so everything that is live is judged.
_TIME_PASSES = frozenset({f.Tick, f.Sample})


@dataclass(slots=True)
class _Judgement:
    """What one pass over the rules found, for a run, for a job or for the host."""

    run: Run | None
    rules: RuleSet
    tasks: set[str] = field(default_factory=set)  # those that were judged
    with_trees: bool = False
    job: Job | None = None
    found: list[FoundBreach] = field(default_factory=list)
    unknown: set[tuple[str, str]] = field(default_factory=set)  # rules that lacked their inputs, with the subject

    def covers(self, slot: Slot) -> bool:
        """Whether this pass would have found the slot's breach, had there been one."""
        if (slot.rule, slot.subject) in self.unknown:
            return False
        configured = self.rules.all.get(slot.rule)
        if configured and configured.rule.tree and not self.with_trees:
            return False
        return not slot.subject or slot.subject in self.tasks


class Engine:
    """Holds the open runs and their alerts. The key None stands for the host."""

    def __init__(self, policy: Policy) -> None:
        self.host = Host()
        self.policy = policy
        self.lifecycle = Lifecycle(self.host, policy.catalog.causes, self.origin)
        self.faults: list[Exception] = []  # bugs met and survived, for the caller to log
        self._due: dict[RunKey, set[str]] = {}  # the tasks to judge when time next passes
        self._rules: dict[RunKey, RuleSet] = {}
        # The idle runs that have no condition held or firing. Time alone can change nothing in them.
        # Each has a number that changes with its every step.
        self.resting: dict[RunKey, int] = {}
        self._step_numbers = count()
        self.agenda = JobAgenda()
        self.unchecked_runs: dict[RunKey, f.Duties] = {}  # whose endings wait for the daemon to check their duties

    @property
    def runs(self) -> dict[RunKey, Run]:
        return self.host.runs

    def origin(self, key: SetKey) -> Attribution:
        if key is None:
            return self.policy.origin()
        if isinstance(key, JobKey):
            return self.policy.origin(self.host.jobs.by_key[key].place, key)
        if key in self.runs:
            run = self.runs[key]
            return self.policy.origin(run.place, self._job_of(run))
        return self.policy.origin(Place(key.source, key.root))

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        self._rules = {key: policy.for_run(run) for key, run in self.runs.items()}
        self._check_waiting_jobs_again()

    def admit(self, run: Run, alerts: Iterable[Alert], now: Now) -> None:
        """Take in a run, new or restored, with the alerts that it has had."""
        self.runs[run.key] = run
        self.lifecycle.open(run.key, alerts, now)
        self._due[run.key] = set(run.tasks)
        self._rules[run.key] = self.policy.for_run(run)

    def release(self, key: RunKey) -> tuple[Run, list[Alert]]:
        del self._due[key], self._rules[key]
        self.resting.pop(key, None)
        self.unchecked_runs.pop(key, None)
        return self.runs.pop(key), self.lifecycle.close(key)

    def start(self, name: str, alerts: Iterable[Alert], now: Now) -> None:
        """Begin as a fresh daemon does. Of the host's past, only its jobs, their alerts and what is firing remain."""
        self.host = self.lifecycle.host = Host(name, now, self.runs, self.host.jobs)
        sets: dict[SetKey, list[Alert]] = defaultdict(list, {None: []})
        for alert in alerts:
            if alert.is_about_job:
                sets[alert.job].append(alert)
            elif alert.firing:
                sets[None].append(alert)
        for key, kept in sets.items():
            self.lifecycle.open(key, kept, now)
        self._check_waiting_jobs_again()

    def job_news(self, key: RunKey, facts: Sequence[f.Fact], now: Now) -> list[f.Fact]:
        """Ask after each step of a run, with that step's facts, and give the answer to the host as its own step."""
        kinds = set(map(type, facts))
        if kinds <= PLAIN_WORK:
            return []
        run = self.runs[key]
        news = news_of(run, self._job_of(run), self._place_of(run), self.host.jobs, now, is_leaving=f.Closed in kinds)
        self.unchecked_runs.pop(key, None)
        if f.Closed not in kinds and (duties := duties_to_check(run, news, self.host.jobs)):
            self.unchecked_runs[key] = duties
            return []
        return news

    def _job_of(self, run: Run) -> JobKey | None:
        return None if run.info.attended else self.policy.job_at(self._place_of(run))

    def _place_of(self, run: Run) -> Place:
        return run.place if run.processes.sampled else self.host.jobs.likely_place(run.place)

    def step(self, key: RunKey | None, facts: Sequence[f.Fact], now: Now) -> list[AlertChange]:
        """Fold the facts, then judge the tasks that they touch. If time has passed, judge all that is live."""
        if key is None:
            return self._step_host(facts, now)
        run = self.runs[key]
        changes = self._step_run(run, facts, now)
        changes += self._end_incidents(run, facts, now)
        if run.stage is Stage.IDLE and not run.reading.behind and not self.lifecycle.alert_sets[key].watched:
            self.resting[key] = next(self._step_numbers)
        else:
            self.resting.pop(key, None)
        return changes

    def _step_host(self, facts: Sequence[f.Fact], now: Now) -> list[AlertChange]:
        for fact in facts:
            self.host.fold(fact, now)
        jobs = [fact.job for fact in facts if isinstance(fact, f.JobFact)]
        is_only_about_jobs = bool(jobs) and len(jobs) == len(facts)
        changes = [] if is_only_about_jobs else self._judge_host(now)
        has_come_due = now.wall >= self.agenda.next_check_at
        if has_come_due:
            jobs += self.agenda.to_check(now.wall)
        for key in dict.fromkeys(jobs):
            changes += self._judge_job(key, now)
        if has_come_due:
            self.agenda.find_next_check()
        return changes

    def _end_incidents(self, run: Run, facts: Sequence[f.Fact], now: Now) -> list[AlertChange]:
        incidents = self.lifecycle.incidents
        changes = []
        if incidents.refusals:
            good = {fact.task for fact in facts if isinstance(fact, f.Reply) and _is_good_reply(fact)}
            for task in map(run.tasks.__getitem__, sorted(good & run.tasks.keys())):
                if task.replies.last_outcome is Outcome.OK:
                    changes += incidents.after_good_reply(run, task, now)
        # A failure may be read after the success that followed it.
        if facts and isinstance(facts[-1], f.Closed) and (key := self._job_of(run)) in self.host.jobs.by_key:
            changes += incidents.after_success(self.host.jobs.by_key[key], now)
        return changes

    def _step_run(self, run: Run, facts: Sequence[f.Fact], now: Now) -> list[AlertChange]:
        key = run.key
        touched = self._fold(run, facts, now)
        kinds = set(map(type, facts))
        due = self._due[key]
        watched = self.lifecycle.alert_sets[key].watched
        due |= touched
        if f.RunStatus in kinds or f.InRepository in kinds:
            self._rules[key] = self.policy.for_run(run)
        if f.Closed in kinds:
            return self.lifecycle.apply(key, [], lambda *_: True, now)
        if run.reading.behind or (kinds <= _UNEVENTFUL and not watched):
            return []
        if kinds.isdisjoint(_TIME_PASSES):
            rules = self._rules[key]
            if kinds <= PLAIN_WORK and not watched and touched <= run.active and not _has_bad_reply(facts):
                rules = rules.counting_work
            return self._judge_run(_Judgement(run, rules, touched), run, now)
        due.update(run.active, run.processes.owners.values(), (slot.subject for slot in watched))
        due.discard(LEADER)
        changes = self._judge_run(_Judgement(run, self._rules[key], due, with_trees=True), run, now)
        self._due[key] = {name for name in due if _is_settling(run, name, now)}
        return changes

    def finished(self, key: RunKey, now: Now) -> bool:
        """Whether nothing more is expected of a run, so that it may leave memory."""
        run = self.runs[key]
        quiet = now.t - run.changes.anything_t
        if run.reading.behind or quiet < _LINGER or _has_own_processes(run):
            return False
        if key in self.unchecked_runs or self._may_explain_others(run, now):
            return False
        if run.reading.vanished_t is not None:
            return True
        match run.stage:
            case Stage.UNKNOWN:
                return not run.reading.blind and not run.tasks and quiet > _GIVE_UP
            case Stage.ACTIVE:
                return not run.leader.alive and (self._death_was_reported(run) or _is_given_up(run, quiet, now))
            case Stage.IDLE:
                return False
            case Stage.OVER:
                main = run.tasks.get(MAIN)
                if main and main.may_be_resumed(now._replace(wall=now.wall - _LINGER)):
                    return False
                return not run.reading.blind and not run.blocked_on_person

    def _may_explain_others(self, run: Run, now: Now) -> bool:
        """An alert explains others only while its run is in memory, so a page waits for the rest of its group."""
        if not run.info.group:
            return False
        paged_t = self._last_page(run)
        if now.t - paged_t > OUTAGE:
            return False
        return any(
            (other.key.root, other.info.group) == (run.key.root, run.info.group) and self._last_page(other) < paged_t
            for other in self.runs.values()
        )

    def _last_page(self, run: Run) -> float:
        alerts = self.lifecycle.alert_sets[run.key].alerts.values()
        return max((alert.t for alert in alerts if alert.paged), default=NEVER)

    def _death_was_reported(self, run: Run) -> bool:
        return Slot(LEADER_DIED.name, "", run.life, "") in self.lifecycle.alert_sets[run.key].alerts

    def _fold(self, run: Run, facts: Sequence[f.Fact], now: Now) -> set[str]:
        """Returns the tasks that the facts touch."""
        touched = set()
        project = None  # plain work cannot change it
        for fact in facts:
            try:
                touched.add(fold(run, fact, now))
                if type(fact) is f.Reply:
                    project = project or self._project_of(run)
                    self.host.note_reply(run, fact, project, now)
                elif type(fact) not in PLAIN_WORK:
                    project = None
                    self._note_on_host(run, fact, now)
            except Exception as error:  # noqa: BLE001 - one run must not stop the others
                self._fault(run, error)
        return touched & run.tasks.keys()

    def _note_on_host(self, run: Run, fact: f.Fact, now: Now) -> None:
        if isinstance(fact, f.Billed):
            self.host.note_bill(run, fact, self._project_of(run), now)
        elif isinstance(fact, (f.TaskEnded, f.TaskStatus)):
            self.host.note_ending(run, fact, now)

    def _project_of(self, run: Run) -> str:
        return self.policy.catalog.project_at(run.place) or ""

    def _judge_host(self, now: Now) -> list[AlertChange]:
        judgement = _Judgement(None, self.policy.rules())
        self._check(judgement, self.policy.host_checks, "", (self.host,), now)
        return self._conclude(None, judgement, now)

    def _judge_job(self, key: JobKey, now: Now) -> list[AlertChange]:
        sets = self.lifecycle.alert_sets
        job = self.host.jobs.by_key.get(key)
        judgement = _Judgement(None, self.policy.rules_at(job.place) if job else self.policy.rules(), job=job)
        if job:
            job.next_due_at = schedules.due_at(job)
            self._check(judgement, judgement.rules.job, "", (job,), now)
        if key not in sets:
            self.lifecycle.open(key, (), now)
        changes = self._conclude(key, judgement, now)
        if job:
            changes += self.lifecycle.incidents.after_success(job, now)
        self.agenda.plan(key, job, now.wall, has_condition=bool(sets[key].watched))
        if not sets[key].watched and not judgement.found:
            self.lifecycle.close(key)
        return changes

    def _check_waiting_jobs_again(self) -> None:
        """After a start or new settings, the next step of the host judges each job that is due or has an alert."""
        keys = [key for key, job in self.host.jobs.by_key.items() if job.expected]
        keys += [key for key in self.lifecycle.alert_sets if isinstance(key, JobKey)]
        self.agenda.start_over(keys)

    def _judge_run(self, judgement: _Judgement, run: Run, now: Now) -> list[AlertChange]:
        rules = judgement.rules
        for name in sorted(judgement.tasks):
            task = run.tasks[name]
            self._check(judgement, rules.task, name, (run, task), now)
            if run.task_settled(task, now) and not run.is_bystander(task):
                self._check(judgement, rules.ended, name, (run, task), now)
            if judgement.with_trees and task.tree.procs:
                self._check(judgement, rules.tree, name, (run, name, task.tree), now)
        self._check(judgement, rules.run, "", (run,), now)
        if judgement.with_trees and run.leader.tree.procs:
            self._check(judgement, rules.tree, "", (run, LEADER, run.leader.tree), now)
        return self._conclude(run.key, judgement, now)

    def _check(
        self, judgement: _Judgement, checks: Sequence[RuleCheck], subject: str, inputs: tuple[Any, ...], now: Now
    ) -> None:
        for configured, function in checks:
            try:
                verdict = function(*inputs, configured.limits, now)
            except Exception as error:  # noqa: BLE001 - one rule must not stop the others
                self._fault(judgement.run, error)
                verdict = UNKNOWN
            if not verdict:
                continue
            if verdict is UNKNOWN:
                judgement.unknown.add((configured.rule.name, subject))
            else:
                breaches = [verdict] if isinstance(verdict, Breach) else verdict
                judgement.found += [
                    FoundBreach(configured, judgement.run, subject, breach, judgement.job) for breach in breaches
                ]

    def _conclude(self, key: SetKey, judgement: _Judgement, now: Now) -> list[AlertChange]:
        if not judgement.found and not self.lifecycle.alert_sets[key].watched:
            return []

        def has_ended(slot: Slot, absent_for: float) -> bool:
            if not judgement.covers(slot):
                return False
            configured = judgement.rules.all.get(slot.rule)
            if configured is None:
                return True
            calm = configured.rule.calm
            if not self.lifecycle.is_firing(key, slot):
                # During a hold, a pause is forgiven only up to a tenth of the hold: 0.3 s of a 3 s one.
                calm = min(calm, configured.limits.get("after", 0.0) / 10)
            return absent_for >= calm

        return self.lifecycle.apply(key, judgement.found, has_ended, now)

    def _fault(self, run: Run | None, error: Exception) -> None:
        blind = run.reading.blind if run else self.host.blind
        if "crewwatch" not in blind:
            blind["crewwatch"] = f"an internal {type(error).__name__}; the log has the details"
            self.faults.append(error)


def _is_good_reply(reply: f.Reply) -> bool:
    return reply.outcome is Outcome.OK and not reply.part


def _has_bad_reply(facts: Sequence[f.Fact]) -> bool:
    return any(isinstance(fact, f.Reply) and fact.outcome is not Outcome.OK for fact in facts)


def _is_settling(run: Run, name: str, now: Now) -> bool:
    task = run.tasks[name]
    return task.status in TASK_ENDED and (not run.task_settled(task, now) or task.may_be_resumed(now))


def _has_own_processes(run: Run) -> bool:
    """A shared leader, or one in the foreground, does not end with the run, so it does not count."""
    if run.shared:
        return False
    owners = run.processes.owners
    return any(owner != LEADER or run.is_background_leader(pid) for pid, owner in owners.items())


def _is_given_up(run: Run, quiet: float, now: Now) -> bool:
    gone_t = run.leader.gone_t
    return quiet > _LEADERLESS or (gone_t is not None and now.t - gone_t > _GIVE_UP)


def refold(run: Run, steps: Iterable[f.Step]) -> Run:
    """Apply stored steps to a run, judging nothing."""
    for step in steps:
        for fact in step.facts:
            try:
                fold(run, fact, step.now)
            except Exception:  # noqa: BLE001 - it was reported when it was first folded
                run.reading.gap = True
    return run
