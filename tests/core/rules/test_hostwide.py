"""Rules about all runs together, on the engine alone."""

import pytest

from crewwatch.core.alerting.policy import Policy
from crewwatch.core.model import facts as f
from crewwatch.sources.registry import CATALOG
from tests.core.alerting.rig import Rig


def history(rig, rule):
    return [(message.state, message.severity) for message in rig.messages() if message.rule == rule]


def spend(rates, **settings):
    """Ten minutes at each rate, in dollars an hour."""
    rig = Rig(Policy(CATALOG, {"spend_rate": settings}))
    key = rig.open(f.RunKey("pi", "/ann/.pi", "sweep"), f.TaskStatus("main", "running"))
    for rate in rates:
        for _ in range(20):
            rig.step(key, f.Reply("main", rig.now.wall, cost=f.Cost(total=rate / 120)))
            rig.tick(30)
    return history(rig, "spend_rate")


@pytest.mark.parametrize(
    ("rate", "settings", "grades"),
    [
        (150, {}, []),
        (350, {}, ["medium"]),
        (600, {}, ["medium", "high"]),
        (60, {"per_hour": 50}, ["high"]),
        (250, {"per_hour": 200}, ["high"]),
        (600, {"per_hour": 1000, "warn": 1000}, []),
    ],
)
def test_a_sweep_is_no_page_unless_it_passes_the_users_own_limit(rate, settings, grades):
    assert spend([rate], **settings) == [("firing", grade) for grade in grades]


def test_spending_that_hovers_about_the_limit_is_one_alert():
    assert spend([120, 85, 120, 85, 120, 20], per_hour=100) == [("firing", "high"), ("resolved", "high")]
