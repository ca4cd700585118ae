"""An alert's states and transitions, as the top of lifecycle.py lists them."""

import pytest

from crewwatch.core.alerting.causes import Action, Cause, Notice
from crewwatch.core.model import facts as f
from crewwatch.core.model.statuses import RunState
from crewwatch.core.rules.breach import UNKNOWN, Identity, Label, Timing
from crewwatch.core.units import iso
from tests.core.alerting.rig import EPOCH, Scripted

KINDS = {"outage": "condition", "slow": "condition", "crash": "finding", "summary": "finding"}


def row(cause, effect, same=(Label.RUN,), **fields):
    return Cause(name=f"{cause} {effect}", causes=(cause,), effects=(effect,), same=same, reason="", **fields)


def scripted(*causes, **options):
    return Scripted(KINDS, causes, **options)


def silence(rig, seconds, **scope):
    rig.step(None, f.Silenced((f.Silence("s1", rig.now.wall + seconds, **scope),)))


@pytest.fixture
def rig():
    return scripted()


# Held


def test_a_condition_fires_when_its_hold_is_up_and_is_dated_from_its_start(rig):
    rig.breach("slow", timing=Timing(hold=5))
    assert rig.after(1) == rig.after(4.9) == []
    assert list(rig.engine.lifecycle.firing()) == rig.changes == []
    assert rig.after(0.1) == ["slow firing high"]
    assert rig.latest("slow").message.started_at == iso(EPOCH + 1)
    assert list(rig.engine.lifecycle.firing()) == [rig.latest("slow")]


def test_a_breach_that_ends_during_its_hold_leaves_no_trace_and_the_next_starts_over(rig):
    rig.breach("slow", timing=Timing(hold=5))
    assert rig.after(1) == rig.after(3) == []
    rig.end_breach("slow")
    assert rig.after(1) == []
    rig.breach("slow", timing=Timing(hold=5))
    assert rig.after(1) == rig.after(4) == rig.changes == []
    assert rig.after(1) == ["slow firing high"]


def test_a_rule_can_move_the_start_of_a_hold(rig):
    rig.breach("slow", timing=Timing(hold=5))
    rig.after(1)
    rig.breach("slow", timing=Timing(hold=5, hold_from_t=rig.now.t + 3))
    assert rig.after(7) == []
    assert rig.after(1) == ["slow firing high"]


# Announced


def test_a_condition_is_announced_once_for_each_step_up_and_resolves_at_its_highest(rig):
    for severity, news in [
        ("low", ["slow firing low"]),
        ("medium", ["slow firing medium"]),
        ("medium", []),
        ("high", ["slow firing high"]),
        ("medium", []),
        ("high", []),
        ("low", []),
    ]:
        rig.breach("slow", severity=severity)
        assert rig.after() == news
    rig.end_breach("slow")
    assert rig.after() == ["slow resolved high"]
    assert rig.after() == list(rig.engine.lifecycle.firing()) == []
    messages = rig.messages()
    assert [(m.revision, m.at) for m in messages] == [(n, iso(EPOCH + t)) for n, t in enumerate([1, 2, 4, 8], 1)]
    assert {(m.id, m.started_at, m.kind) for m in messages} == {(messages[0].id, iso(EPOCH + 1), "condition")}
    assert len(rig.changes) == 4


def test_a_finding_is_announced_again_only_if_it_gets_worse_and_never_resolves(rig):
    rig.breach("crash", severity="medium")
    assert (rig.after(), rig.after()) == (["crash firing medium"], [])
    rig.breach("crash")
    assert rig.after() == ["crash firing high"]
    rig.end_breach("crash")
    assert rig.after() == list(rig.engine.lifecycle.firing()) == []
    rig.breach("crash")
    assert rig.after(5000) == []
    assert [(m.id, m.revision) for m in rig.messages()] == [(rig.latest("crash").message.id, n) for n in (1, 2)]


def test_a_finding_about_the_host_is_a_new_alert_after_an_hour(rig):
    rig.breach("crash", "host")
    assert (rig.after(), rig.after(3600), rig.after()) == (["crash firing high"], [], ["crash firing high"])
    assert len({message.id for message in rig.messages()}) == 2


def test_a_final_breach_of_a_condition_is_a_finding(rig):
    rig.breach("slow", timing=Timing(final=True))
    rig.after()
    rig.end_breach("slow")
    assert (rig.after(), rig.latest("slow").message.kind) == ([], "finding")


def test_each_rule_subject_run_and_key_is_an_alert_of_its_own(rig):
    rig.open_run("second")
    for rule, where, run in [("crash", "a", "second"), ("slow", "a", "first"), ("crash", "b", "first")]:
        rig.breach(rule, where, run)
    for key in ("one", "two"):
        for where in ("a", "run", "host"):
            rig.breach("crash", where, identity=Identity(key))
        rig.after()
    assert len({message.id for message in rig.messages()}) == len(rig.messages()) == 9


@pytest.mark.parametrize(("spans_lives", "news"), [(False, ["crash firing high"]), (True, [])])
def test_after_a_resume_the_same_finding_is_news_unless_it_spans_lives(rig, spans_lives, news):
    rig.breach("crash", "run", identity=Identity(spans_lives=spans_lives))
    rig.after()
    rig.step(rig.key, f.Resumed(rig.now.wall))
    assert rig.after() == news


@pytest.mark.parametrize(("per_turn", "news"), [(True, ["crash firing high"]), (False, [])])
def test_in_a_new_turn_the_same_finding_is_news_if_its_rule_counts_turns(per_turn, news):
    rig = scripted(per_turn=per_turn)
    rig.breach("crash", "run")
    rig.after()
    for _ in range(2):
        rig.step(rig.key, f.TurnBegan(rig.now.wall))
        assert (rig.after(), rig.after()) == (news, [])


@pytest.mark.parametrize(
    ("graded", "natural", "told"), [("medium", "high", "medium"), ("high", "medium", "high"), ("high", "low", "low")]
)
def test_the_users_grade_applies_except_to_a_mere_note(graded, natural, told):
    rig = scripted(settings={"slow": {"severity": graded}})
    rig.breach("slow", severity=natural)
    assert (rig.after(), rig.after()) == ([f"slow firing {told}"], [])


# Resolved


def test_a_pause_shorter_than_the_calm_period_is_the_same_alert():
    rig = scripted(calm=20)
    for news in (["slow firing high"], []):
        rig.breach("slow")
        assert rig.after() == news
        rig.end_breach("slow")
        assert rig.after(19) == []
    assert rig.after(1) == ["slow resolved high"]


@pytest.mark.parametrize("where", ["a", "run", "host"])
def test_a_condition_that_comes_back_is_held_again_and_has_a_new_id(rig, where):
    for _ in range(3):
        rig.breach("slow", where, timing=Timing(hold=2))
        assert (rig.after(), rig.after(2)) == ([], ["slow firing high"])
        rig.end_breach("slow", where)
        assert rig.after() == ["slow resolved high"]
    assert len({message.id for message in rig.messages()}) == 3
    assert [message.revision for message in rig.messages()] == [1, 2, 1, 2, 1, 2]


def test_a_breach_that_was_over_before_anybody_looked_fires_and_resolves_once(rig):
    rig.breach("slow", timing=Timing(over=True))
    assert (rig.after(), rig.after()) == (["slow firing high", "slow resolved high"], [])


def test_a_rule_that_lacks_its_inputs_resolves_nothing(rig):
    rig.breach("slow", "a")
    rig.breach("slow", "b")
    rig.after()
    rig.wrong["slow", "a", "first"] = UNKNOWN
    rig.end_breach("slow", "b")
    assert (rig.after(), rig.messages()[-1].task) == (["slow resolved high"], "b")


def test_closing_a_run_resolves_its_conditions(rig):
    rig.breach("slow")
    rig.breach("crash")
    rig.after()
    rig.step(rig.key, f.Closed())
    _, alerts = rig.engine.release(rig.key)
    assert rig.after() == ["slow resolved high"]
    assert {(alert.slot.rule, alert.message.state) for alert in alerts} == {("slow", "resolved"), ("crash", "firing")}


# Muted and lowered


@pytest.mark.parametrize(("action", "at_first"), [(Action.MUTE, []), (Action.LOWER, ["slow firing medium"])])
def test_a_condition_that_outlasts_its_cause_is_announced_in_full(action, at_first):
    rig = scripted(row("outage", "slow", action=action))
    rig.breach("slow")
    rig.breach("outage")
    assert rig.after() == ["outage firing high", *at_first]
    assert (rig.after(5000), len(rig.changes)) == ([], 2)
    rig.end_breach("outage")
    assert (rig.after(), rig.after(10), rig.after()) == (["outage resolved high"], [], ["slow firing high"])
    alert = rig.latest("slow")
    assert (alert.muted_by, alert.message.revision) == (None, 1 + len(at_first))
    assert (alert.message.started_at, "related" in alert.message.context) == (iso(EPOCH + 1), False)


def test_a_muted_condition_resolves_unannounced_and_a_muted_finding_stays_muted():
    rig = scripted(row("outage", "slow"), row("outage", "crash"))
    for rule in ("outage", "slow", "crash"):
        rig.breach(rule)
    rig.after()
    rig.end_breach("outage")
    rig.end_breach("slow")
    assert (rig.after(), rig.after(60)) == (["outage resolved high"], [])
    assert rig.latest("slow").message.state == "resolved"
    assert rig.latest("slow").muted_by == rig.latest("crash").muted_by == rig.latest("outage").message.id


def test_an_effect_that_gets_worse_than_its_cause_is_announced():
    rig = scripted(row("outage", "crash"))
    rig.breach("outage", severity="medium")
    rig.breach("crash", severity="medium")
    assert rig.after() == ["outage firing medium"]
    rig.breach("crash")
    assert rig.after() == ["crash firing high"]


def test_what_people_were_told_stays_on_record_when_a_step_up_is_muted():
    rig = scripted(row("outage", "slow"))
    rig.breach("slow", severity="medium")
    rig.after()
    rig.breach("outage")
    rig.breach("slow", summary="Worse")
    assert rig.after() == ["outage firing high"]
    alert = rig.latest("slow")
    assert (alert.message, alert.natural, alert.told) == (rig.messages()[0], "high", "medium")
    rig.end_breach("slow")
    assert rig.after() == ["slow resolved medium"]


def test_a_page_is_handed_down_a_chain_of_causes():
    rig = scripted(row("outage", "crash"), row("crash", "summary", needs=Notice.PAGE))
    rig.breach("summary")
    rig.breach("crash", severity="medium")
    rig.breach("outage")
    assert rig.after() == ["outage firing high"]
    assert rig.latest("summary").muted_by == rig.latest("crash").message.id


def test_two_conditions_that_explain_each_other_do_not_hide_both():
    rig = scripted(row("outage", "slow"), row("slow", "outage", mutual=True))
    silence(rig, 10)
    rig.breach("outage")
    rig.breach("slow")
    assert (rig.after(), rig.after(8), rig.after(), rig.after()) == ([], [], ["outage firing high"], [])


def test_a_silence_hides_a_condition_until_the_moment_it_ends(rig):
    silence(rig, 10, rule="slow")
    rig.breach("slow")
    assert (rig.after(9.9), rig.latest("slow").muted_by) == ([], "silence:s1")
    assert rig.after(0.1) == ["slow firing high"]


def test_among_equals_the_task_has_the_page_and_not_the_run():
    rig = scripted(row("crash", "crash", mutual=True))
    for where in ("run", "b"):
        rig.breach("crash", where)
    assert (rig.after(), rig.messages()[0].task) == (["crash firing high"], "b")


def test_the_cause_with_the_most_notice_counts_and_one_that_has_expired_does_not():
    rig = scripted(row("crash", "summary", finding_lasts=10))
    rig.breach("crash", "a")
    rig.after()
    rig.breach("crash", "run", severity="medium")
    rig.after(8)
    rig.breach("crash", "b")
    rig.after()
    rig.breach("summary")
    assert rig.after(5) == []
    assert rig.latest("summary").muted_by == rig.latest("crash").message.id


def test_an_alert_that_lacks_a_label_equals_nothing_but_other_rows_still_apply():
    rig = scripted(row("outage", "summary", (Label.SYMPTOM,)), row("crash", "summary", action=Action.LOWER))
    for rule in ("outage", "crash", "summary"):
        rig.breach(rule)
    assert rig.after()[-1] == "summary firing medium"


@pytest.mark.parametrize("fresh_start", [f.Resumed, f.TurnBegan])
def test_a_cause_does_not_reach_into_the_next_life_or_turn(fresh_start):
    rig = scripted(row("crash", "summary"))
    rig.breach("crash", "run")
    rig.after()
    rig.end_breach("crash", "run")
    rig.step(rig.key, fresh_start(rig.now.wall))
    rig.breach("summary", "run")
    assert rig.after() == ["summary firing high"]


def test_a_page_still_lowers_its_own_condition_each_time_that_it_comes_back():
    rig = scripted(row("slow", "slow", action=Action.LOWER, needs=Notice.OWN_PAGE, after_resolving=600, mutual=True))
    for pause, severity in [(1, "high"), (1, "medium"), (1, "medium"), (600, "high")]:
        rig.breach("slow")
        assert rig.after(pause) == [f"slow firing {severity}"]
        rig.end_breach("slow")
        rig.after()


def test_a_run_that_has_left_memory_explains_nothing():
    rig = scripted(row("crash", "summary", same=()))
    rig.breach("crash")
    rig.after()
    rig.engine.release(rig.key)
    rig.open_run("second")
    rig.breach("summary", run="second")
    assert rig.after() == ["summary firing high"]


@pytest.mark.parametrize(("later", "news"), [(10, []), (11, ["summary firing high"])])
def test_a_finding_with_a_time_limit_explains_other_runs_after_its_own_has_left_memory(later, news):
    rig = scripted(row("crash", "summary", same=(), finding_lasts=10))
    rig.breach("crash")
    rig.after()
    rig.engine.release(rig.key)
    rig.open_run("second")
    rig.breach("summary", run="second")
    assert rig.after(later) == news


def test_only_the_latest_findings_of_runs_that_have_left_memory_are_kept(monkeypatch):
    monkeypatch.setattr("crewwatch.core.alerting.inhibition._MAX_RETIRED", 1)
    rig = scripted(row("crash", "summary", (Label.TASK,), finding_lasts=10))
    second = rig.open_run("second")
    rig.breach("crash", "a")
    rig.breach("crash", "b", "second")
    rig.after()
    rig.engine.release(rig.key)
    rig.engine.release(second)
    rig.open_run("third")
    rig.breach("summary", "a", "third")
    rig.breach("summary", "b", "third")
    rig.after()
    assert [message.task for message in rig.messages() if message.rule == "summary"] == ["a"]


def test_a_cause_reaches_only_the_runs_of_its_own_group_and_root():
    rig = scripted(row("crash", "summary", (Label.GROUP,)))
    runs = [("cause", "/root", "g1"), ("kin", "/root", "g1"), ("other", "/root", "g2"), ("far", "/far", "g1")]
    for name, root, group in runs:
        rig.step(rig.open_run(name, root), f.RunStatus(RunState.RUNNING, rig.now.wall, group=group))
    rig.breach("crash", run="cause")
    for name in ("first", "kin", "other", "far"):
        rig.breach("summary", run=name)
    rig.after()
    assert {message.run for message in rig.messages() if message.rule == "summary"} == {"first", "other", "far"}


def test_a_cause_is_raised_first_whatever_the_order_of_the_rules():
    rig = scripted(row("summary", "outage:odd"), row("outage:odd", "slow"))
    for rule in ("outage", "slow", "summary"):
        rig.breach(rule, variety="odd")
    assert rig.after() == ["summary firing high"]
    assert rig.latest("slow").muted_by == rig.latest("outage").message.id


def test_a_row_whose_cause_is_too_weak_does_not_stand_in_the_way_of_the_next():
    rig = scripted(row("outage", "summary"), row("crash", "summary", action=Action.LOWER))
    rig.breach("outage", severity="medium")
    rig.breach("crash")
    rig.breach("summary")
    assert rig.after()[-1] == "summary firing medium"
    assert rig.messages()[-1].context["related"] == rig.latest("crash").message.id


def test_a_note_does_not_hide_a_warning():
    rig = scripted(row("outage", "slow"))
    rig.breach("outage", severity="low")
    rig.breach("slow", severity="medium")
    assert rig.after() == ["outage firing low", "slow firing medium"]


def test_a_cause_that_escalated_and_resolved_stops_counting_at_every_severity():
    rig = scripted(row("outage", "slow", after_resolving=0))
    for severity in ("medium", "high"):
        rig.breach("outage", severity=severity)
        rig.after()
    rig.end_breach("outage")
    rig.after()
    rig.breach("slow", severity="medium")
    assert rig.after(0) == ["slow firing medium"]


def test_a_findings_time_as_a_cause_runs_from_when_it_was_first_raised():
    rig = scripted(row("crash", "summary", finding_lasts=100))
    rig.breach("crash", severity="medium")
    rig.after()
    rig.breach("crash")
    rig.after(50)
    rig.breach("summary", "a")
    assert rig.after(50) == []
    rig.breach("summary", "b")
    assert rig.after(1) == ["summary firing high"]


def test_a_cause_that_goes_leaves_the_others_in_force():
    rig = scripted(row("outage", "crash", after_resolving=0))
    rig.breach("outage", "a")
    rig.breach("outage", "b")
    rig.after()
    rig.end_breach("outage", "a")
    rig.after()
    for where in ("a", "b"):
        rig.breach("crash", where)
    assert rig.after() == []


@pytest.mark.parametrize(
    ("label", "hidden"),
    [(Label.RUN, {"a", "b"}), (Label.TASK, {"a", "near", "far"}), (Label.MOUNT, {"a", "b", "near"})],
)
def test_every_alert_of_a_run_is_labelled_with_its_run_task_and_disk(label, hidden):
    rig = scripted(row("crash", "summary", (label,)))
    disks = (f.Pool("/", 1, 1, ("/root", "/near")), f.Pool("/far", 1, 1, ("/far",)))
    rig.step(None, f.HostSample(disks=disks))
    places = {"a": ("a", "first"), "b": ("b", "first"), "near": ("a", "near"), "far": ("a", "far")}
    for name in ("near", "far"):
        rig.open_run(name, f"/{name}")
    rig.breach("crash", "a")
    for task, run in places.values():
        rig.breach("summary", task, run)
    rig.after()
    told = {(message.task, message.run) for message in rig.messages() if message.rule == "summary"}
    assert {name for name, place in places.items() if place not in told} == hidden


@pytest.mark.parametrize(("scope", "told"), [({"run": "first"}, ["second a"]), ({"task": "a"}, ["first b"])])
def test_a_silence_is_matched_against_the_alerts_run_and_task(rig, scope, told):
    rig.open_run("second")
    silence(rig, 10, **scope)
    for task, run in [("a", "first"), ("b", "first"), ("a", "second")]:
        rig.breach("crash", task, run)
    rig.after()
    assert [f"{message.run} {message.task}" for message in rig.messages()] == told


@pytest.mark.parametrize(("host", "news"), [("devbox", []), ("laptop", ["crash firing high"])])
def test_a_silence_for_one_host_applies_only_there(rig, host, news):
    silence(rig, 10, host=host)
    rig.breach("crash")
    assert rig.after() == news


@pytest.mark.parametrize("fresh_start", [f.Resumed, f.TurnBegan])
def test_a_task_that_has_no_part_in_a_new_life_or_turn_is_not_reported_again(fresh_start):
    rig = scripted(per_turn=True)
    rig.breach("crash", "a")
    rig.after()
    failed = f.TaskStatus("a", "failed")
    rig.step(rig.key, failed)
    rig.step(rig.key, fresh_start(rig.now.wall), failed)
    assert (rig.after(), rig.latest("crash").life) == ([], 1)


def test_only_the_latest_pages_of_a_condition_that_keeps_coming_back_are_kept(rig):
    for _ in range(20):
        rig.breach("slow")
        rig.after()
        rig.end_breach("slow")
        rig.after()
    _, kept = rig.engine.release(rig.key)
    assert [alert.message for alert in kept] == rig.messages()[1::2][-17:]


def test_a_condition_that_was_announced_does_not_become_history(rig):
    rig.breach("slow", at=EPOCH - 5, severity="medium")
    rig.after()
    rig.breach("slow", at=EPOCH - 5, timing=Timing(over=True))
    assert rig.after() == ["slow firing high", "slow resolved high"]


# History and restarts


@pytest.mark.parametrize(
    ("at", "timing", "announced"),
    [(-1, Timing(over=True), False), (0, Timing(over=True), True), (-1, Timing(), True)],
)
def test_a_condition_is_history_only_if_it_ended_and_began_before_watching(rig, at, timing, announced):
    rig.breach("slow", at=EPOCH + at, timing=timing)
    assert bool(rig.after()) == announced


@pytest.mark.parametrize(
    ("then", "life", "announced"),
    [
        (f.Tick(), 1, True),
        (f.RunStatus(RunState.FAILED, EPOCH - 1), 1, False),
        (f.RunStatus(RunState.IDLE, EPOCH - 1), 1, False),
        (f.RunStatus(RunState.FAILED, EPOCH), 1, True),
        (f.Resumed(EPOCH - 1), 1, False),
        (f.Resumed(EPOCH - 1), 2, True),
        (f.Resumed(EPOCH - 9), 1, True),
        (f.TurnBegan(EPOCH - 1), 1, False),
        (f.TurnBegan(EPOCH - 5), 1, True),
    ],
    ids=str,
)
def test_a_finding_from_before_watching_is_history_only_if_its_run_life_or_turn_is_over(rig, then, life, announced):
    rig.open(f.RunKey("toy", "/root", "old"), then)
    rig.breach("crash", "run", "old", at=EPOCH - 5, identity=Identity(life=life))
    assert bool(rig.after()) == announced


def test_history_hides_nothing_that_happens_now():
    rig = scripted(row("outage", "summary"))
    rig.breach("outage", at=EPOCH - 5, timing=Timing(over=True))
    rig.breach("summary", severity="medium")
    assert rig.after() == ["summary firing medium"]
    assert rig.latest("outage").muted_by == "history"


@pytest.mark.parametrize("where", ["a", "host"])
def test_a_restart_repeats_nothing_and_forgets_no_cause(where):
    rig = scripted(row("outage", "crash", same=()), calm=5)
    rig.breach("outage", where)
    rig.breach("summary")
    rig.after()
    rig.end_breach("outage", where)
    rig.t += 100
    rig.restart()
    rig.breach("crash")
    assert (rig.after(4), rig.after()) == ([], ["outage resolved high"])
    assert len({message.id for message in rig.messages()}) == 2


def test_a_condition_that_goes_on_across_a_restart_keeps_its_id_and_the_hosts_alerts_stay(rig):
    rig.breach("slow", severity="medium")
    rig.breach("outage", "host")
    rig.after()
    rig.restart()
    rig.engine.admit(rig.engine.runs[rig.key], [rig.latest("slow")], rig.now)
    rig.breach("slow")
    assert rig.after() == ["slow firing high"]
    assert len({message.id for message in rig.messages()}) == 2
