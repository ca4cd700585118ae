"""The rules for any agent: pure functions of state, limits and time, each declared beside its function."""

from crewwatch.core.rules import (
    alive,
    budget,
    expected,
    hostwide,
    leftovers,
    loops,
    notes,
    outcome,
    resources,
    stalls,
    waste,
)

BY_SUBJECT = {
    "The whole host": (*hostwide.RULES, *budget.RULES),
    "Deaths": alive.RULES,
    "Errors and spending": waste.RULES,
    "Stalls and waiting": stalls.RULES,
    "Loops": loops.RULES,
    "Results": outcome.RULES,
    "Jobs": expected.RULES,
    "Processes, memory and CPU": (*leftovers.RULES, *resources.RULES),
    "Notes for reports": notes.RULES,
}
SHARED_RULES = tuple(rule for rules in BY_SUBJECT.values() for rule in rules)
