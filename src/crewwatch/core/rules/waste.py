"""Is it wasting time or money?"""

from collections import defaultdict

from crewwatch.core.model.facts import Now
from crewwatch.core.model.host import Host
from crewwatch.core.model.lineage import AgentId, Descendant
from crewwatch.core.model.run import Run, Spawns
from crewwatch.core.model.task import Task
from crewwatch.core.rules.base import PROVIDER_OUTAGE, Limits, Rule, Signal, above, fault_labels, number_limit
from crewwatch.core.rules.breach import About, Breach, Identity, Measure, Verdict
from crewwatch.core.rules.loops import streak_identity, streak_timing
from crewwatch.core.rules.series import job_overspends
from crewwatch.core.text import plain_name
from crewwatch.core.units import compact, money


def api_error_storm(run: Run, task: Task, limits: Limits, _: Now) -> list[Breach]:
    return [
        Breach(
            f"{task.id} got {storm.count} errors in a row from {plain_name(storm.model, 'its model')}",
            "Check the provider's status, your quota and the API key. If the errors go on, "
            "the task may end without having done its work.",
            Measure(storm.count, limits["errors"], "errors"),
            {"model": plain_name(storm.model, "")},
            error=storm.error,
            diagnosis=storm.diagnosis,
            severity="high" if storm.count >= limits["high"] else "medium",
            at=storm.started_at,
            labels={**PROVIDER_OUTAGE, **fault_labels(run, task, storm.diagnosis.kind, storm.error)},
            identity=streak_identity(run, storm),
            timing=streak_timing(run, task, storm),
        )
        for storm in task.replies.storms.found
        if storm.count >= limits["errors"]
    ]


API_ERROR_STORM = Rule(
    "api_error_storm",
    "condition",
    "medium",
    "Several requests to the model fail in a row, even across attempts. Resolves at the next good reply.",
    {"errors": number_limit(3, "errors in a row"), "high": number_limit(8, "errors that make it high")},
    task=api_error_storm,
)


def _spawn_storm(run: Run, limits: Limits, _: Now) -> Verdict:
    spawns = run.spawns
    limit = limits["per_minute"]
    hint = "Workers are multiplying. Cancel the run before it exhausts the host or the budget."
    if spawns.peak > limit:
        summary = f"The run started {spawns.peak} workers in a minute (limit {limit:g})"
        return Breach(summary, hint, Measure(spawns.peak, limit, "workers"), at=spawns.peak_at)
    if nested := spawns.nested:
        summary = f"{nested.task} runs a worker nested {nested.depth} deep (limit {nested.limit})"
        return Breach(summary, hint, Measure(nested.depth, nested.limit, "levels"))
    return None


def _agents_start_agents(host: Host, limits: Limits, _: Now) -> Verdict:
    """One alert for each run from which too many others descend."""
    families: dict[AgentId, list[Descendant]] = defaultdict(list)
    for descendant in host.lineage.descendants.values():
        families[descendant.first].append(descendant)
    breaches = []
    for first, family in families.items():
        depth = max(each.depth for each in family)
        # One agent may rightly start a large batch, so only the agents that those start are counted.
        spawns = Spawns()
        for each in family:
            if each.depth > 2:
                spawns.add(each.started_at)
        if depth > limits["depth"]:
            summary = f"Agents are starting agents, {depth} deep (limit {limits['depth']:g})"
            measure = Measure(depth, limits["depth"], "levels")
        elif spawns.peak > limits["per_minute"]:
            summary = f"Its agents started {spawns.peak} more agents in a minute (limit {limits['per_minute']:g})"
            measure = Measure(spawns.peak, limits["per_minute"], "workers")
        else:
            continue
        key = family[0].first_run
        name = host.runs[key].name if key in host.runs else key.run
        hint = "Look for a hook or command that starts an agent, which then runs it too. Stop them all."
        breaches.append(Breach(summary, hint, measure, about=About(key, name), identity=Identity(key=ascii(first))))
    return breaches


SPAWN_STORM = Rule(
    "spawn_storm",
    "finding",
    "high",
    "A run starts workers too fast, or nests them deeper than its framework allows. Or agents start other runs' "
    "agents too fast or too deep, which is judged by the host's settings and names the first run.",
    {
        "per_minute": number_limit(30, "workers allowed in a minute"),
        "depth": number_limit(5, "runs allowed in a chain, each started by the last"),
    },
    host=_agents_start_agents,
    run=_spawn_storm,
)


def _tool_churn(_: Run, task: Task, limits: Limits, __: Now) -> Verdict:
    calls = task.calls.total - task.calls.before_turn
    if calls <= limits["limit"]:
        return None
    return Breach(
        f"{task.id} has made {calls:,} tool calls (limit {limits['limit']:g})",
        "It may have lost its way. Look at what it is doing, and steer or cancel it.",
        Measure(calls, limits["limit"], "calls"),
        at=task.activity.recorded_at,
        identity=Identity(spans_lives=True),
    )


TOOL_CHURN = Rule(
    "tool_churn",
    "finding",
    "medium",
    "A task makes far more tool calls than healthy ones do. In a conversation, each turn counts separately.",
    {"limit": number_limit(300, "calls allowed")},
    needs=(Signal.TOOL_CALLS,),
    per_turn=True,
    counts_work=True,
    task=_tool_churn,
)


def _spend(run: Run, limits: Limits, _: Now) -> Verdict:
    usage = run.turn.usage
    what = "This turn" if run.turn.number else "The run"
    # If both limits are passed, the alert is about the one that is passed by more.
    if usage.cost > limits["cost"] and usage.cost * limits["tokens"] >= usage.tokens * limits["cost"]:
        limit = limits["cost"]
        measure = Measure(usage.cost, limit, "dollars")
        summary = f"{what} has cost {money(usage.cost)} (limit {money(limit)})"
    elif usage.tokens > limits["tokens"]:
        limit = limits["tokens"]
        measure = Measure(usage.tokens, limit, "tokens")
        summary = f"{what} has used {compact(usage.tokens)} tokens (limit {compact(limit)})"
    else:
        return None
    top = max(run.tasks.values(), key=lambda task: (task.usage.cost, task.usage.tokens))
    return Breach(
        f"{summary}; {top.id} used the most",
        "Cancel it if that is more than the job is worth.",
        measure,
        severity=above(measure.value, limit, 2 * limit),
        at=run.log.last_at,
        report_shows="splits the cost",
        identity=Identity(spans_lives=True),
    )


SPEND = Rule(
    "spend",
    "finding",
    "medium",
    "A run, or one turn of a conversation, passes its cost or token limit; high at twice the limit. "
    "So does an unbroken series of a job's runs, which stays medium while the job advances.",
    {"cost": number_limit(25, "dollars"), "tokens": number_limit(50_000_000, "tokens of all kinds")},
    per_turn=True,
    counts_work=True,
    run=_spend,
    job=job_overspends,
)

RULES = (API_ERROR_STORM, SPAWN_STORM, TOOL_CHURN, SPEND)
