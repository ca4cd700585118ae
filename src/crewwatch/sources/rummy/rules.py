"""How rummy's runs are judged. Its own rules report the marks that its reader sets."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from crewwatch.core.alerting.catalog import Judging
from crewwatch.core.alerting.causes import SAME_RUN, Cause
from crewwatch.core.model.diagnosis import UNDIAGNOSED
from crewwatch.core.model.facts import Mark, Now, Severity
from crewwatch.core.model.run import Run
from crewwatch.core.rules.base import CauseRole, Limits, Rule, Signal, number_limit
from crewwatch.core.rules.breach import Breach, Identity, Measure, Timing, Verdict
from crewwatch.core.rules.loops import TOOL_LOOP
from crewwatch.core.rules.outcome import FALSE_COMPLETION, RUN_NOT_COMPLETED, run_not_completed

USUAL_TURN_CAP = 99
_LOST_DATABASE = ("exfil_fail", "digest_failed")


class _Marked(Struct, frozen=True):
    """A check that fires once a life on a rule's marks."""

    rule: str
    summary: str  # may use `{value}`, and `{detail}` if the reader writes that itself; any other detail is an error
    hint: str
    limit: str = ""  # if it names one of the rule's limits, the mark's value must reach it
    unit: str = ""
    severity: Severity | None = None
    variety: str = ""
    names_cause: bool = False  # the rule does not say what went wrong, so the kind of the error is added

    def __call__(self, run: Run, limits: Limits, _: Now) -> Verdict:
        return [
            self._breach(run, mark, life, limits)
            for mark, life in run.log.marks.get(self.rule, ())
            if not self.limit or (mark.value or 0) >= limits[self.limit]
        ]

    def _breach(self, run: Run, mark: Mark, life: int, limits: Limits) -> Breach:
        job = f"{run.info.workflow}: " if run.info.workflow else ""
        return Breach(
            job + self.summary.format(detail=mark.detail, value=f"{mark.value or 0:,.0f}"),
            self.hint,
            Measure(mark.value or 0, limits[self.limit], self.unit) if self.limit else None,
            error="" if "{detail}" in self.summary else mark.detail,
            diagnosis=None if self.names_cause else UNDIAGNOSED,
            severity=self.severity,
            at=mark.at,
            report_shows="has the details" if run.tasks else "",
            variety=self.variety,
            identity=Identity(life=life),
            timing=Timing(final=True),
        )


def _finding(
    name: str,
    severity: Severity,
    description: str,
    summary: str,
    hint: str,
    *,
    names_cause: bool = False,
    roles: tuple[CauseRole, ...] = (),
) -> Rule:
    check: Callable[[Run, Limits, Now], Verdict] = _Marked(name, summary, hint, names_cause=names_cause)
    return Rule(name, "finding", severity, description, roles=roles, run=check)


def _not_completed(run: Run, limits: Limits, now: Now) -> Verdict:
    """A task whose database is lost shows as failed, but its work may well have been done. That is no page."""
    breach = run_not_completed(run, limits, now)
    if breach and not run.log.marks.keys().isdisjoint(_LOST_DATABASE):
        breach.severity = "medium"
    return breach


_RULES = (
    replace(FALSE_COMPLETION, description="A run fell short of what its job must do.", needs=(), ended=None),
    _finding(
        "context_overflow",
        "high",
        "A rummy run ended because its context no longer fits the model.",
        "The run ended because its context is too large for the model",
        "Use a model with a larger context, or a smaller task.",
        roles=(CauseRole.ENDS_RUN,),
    ),
    _finding(
        "dispatch_500",
        "high",
        "A rummy run crashed, usually on a provider's error.",
        "The run crashed",
        "Check the provider's status and the API key.",
        names_cause=True,
        roles=(CauseRole.ENDS_RUN,),
    ),
    _finding(
        "strike_abandon",
        "high",
        "rummy abandoned a run after consecutive bad turns.",
        "rummy gave up on the run after too many bad turns",
        "The model keeps sending replies that rummy rejects. Try another model.",
        roles=(CauseRole.ENDS_RUN,),
    ),
    Rule(
        "max_loop_turns",
        "finding",
        "high",
        "A rummy run was aborted at its turn cap.",
        {"turns": number_limit(USUAL_TURN_CAP, "rummy's `RUMMY_MAX_LOOP_TURNS`")},
        run=_Marked(
            "max_loop_turns",
            "The run was stopped unfinished after {value} turns",
            "Split the task or raise rummy's cap.",
            limit="turns",
            unit="turns",
        ),
        roles=(CauseRole.ENDS_RUN,),
    ),
    _finding(
        "claim_success_verifier_fail",
        "high",
        "A rummy run claimed success, and the benchmark's verifier gave it 0.",
        "The run claimed success, but the verifier failed it",
        "Do not rely on its result.",
    ),
    Rule(
        "reasoning_runaway",
        "finding",
        "medium",
        "A rummy turn ended with long reasoning, but no action and no update.",
        {"chars": number_limit(8000, "characters of reasoning")},
        run=_Marked(
            "reasoning_runaway",
            "The model reasoned for {value} characters in {detail} and did nothing",
            "Limit the model's reasoning if this recurs.",
            limit="chars",
            unit="characters",
        ),
    ),
    _finding(
        "exfil_fail",
        "medium",
        "A benchmark task was scored, but its rummy database is missing or empty.",
        "The task left no database: {detail}",
        "Check how it is copied out of the container.",
    ),
    _finding(
        "digest_failed",
        "medium",
        "A benchmark task was scored, but its rummy database cannot be read.",
        "The task's database cannot be read: {detail}",
        "Copy it again, with its -wal file.",
    ),
    _finding(
        "parser_warning",
        "low",
        "rummy had to repair a model's reply.",
        "rummy repaired a reply",
        "Harmless unless frequent.",
    ),
    replace(
        TOOL_LOOP,
        varieties=(*TOOL_LOOP.varieties, "mark"),
        variety_roles={"mark": CauseRole.ENDS_RUN},
        run=_Marked(
            "tool_loop",
            "rummy ended the run because it kept repeating the same actions",
            "Rephrase the task, or remove what it was waiting for.",
            severity="high",
            variety="mark",
        ),
    ),
    replace(RUN_NOT_COMPLETED, run=_not_completed),
)

_CAUSES = (
    Cause(
        name="overflow_looks_like_a_loop",
        causes=("context_overflow",),
        effects=("strike_abandon", "tool_loop"),
        same=SAME_RUN,
        reason="rummy retries a request that is too large, and then calls that a loop or gives up.",
    ),
    Cause(
        name="database_lost",
        causes=_LOST_DATABASE,
        effects=("run_not_completed",),
        same=SAME_RUN,
        reason="The run shows as failed only because its database cannot be read.",
    ),
)


def _project_folder(database: str) -> str:
    """A benchmark keeps its database in its task's `agent` folder, and a project may keep one in `.rummy`."""
    return database.rpartition("/")[0].removesuffix("/agent").removesuffix("/.rummy")


JUDGING = Judging(signals=frozenset({Signal.LEADER}), rules=_RULES, causes=_CAUSES, project_folder=_project_folder)
