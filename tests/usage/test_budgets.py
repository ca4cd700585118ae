"""A budget warns once and pages once a day, and today's cost counts each reply once."""

import json
import os
import shutil
import time
from functools import partial
from types import SimpleNamespace

import pytest

from crewwatch import config
from crewwatch.core.days import day_of, midnight
from crewwatch.core.model.facts import Now
from crewwatch.core.model.host import OTHERS
from crewwatch.usage import reading
from crewwatch.usage.catch_up import CatchUp
from tests.support.conversations import ClaudeTalk, CodexTalk, PiTalk, watch
from tests.support.crew import started
from tests.support.programs import crewwatch, until


def costly(kind, night, **options):
    """Each of its replies costs a dollar."""
    talk = kind(night, **options)
    talk.model = "dollar"
    return talk


def begin(night, settings):
    night.wall = midnight(night.wall, -1) + 12 * 3600
    watch(night, f"[prices.dollar]\ninput = 10000\noutput = 0\ncache_read = 0\ncache_write = 0\n{settings}")


def spend(night, talk, dollars):
    talk.work(dollars)
    night.wait(2)


def catch_up(night):
    """What the daemon has another process do when it starts."""
    reading.catch_up(night.settings, night.state, 0.0)


def budget(night):
    return [(heard.message.state, heard.message.severity, heard.message.value) for heard in night.of("budget")]


def test_it_warns_and_pages_once_a_day_across_restarts(night):
    begin(night, "[rules.budget]\ndaily = 5")
    talk = costly(ClaudeTalk, night, attended=True)
    spend(night, talk, 3)
    assert budget(night) == []
    spend(night, talk, 1)
    night.stop()
    night.wait(3)
    assert budget(night) == [("firing", "medium", 4)]
    spend(night, talk, 1)
    assert "$5.00 today, which is 100% of the daily budget of $5.00" in night.of("budget")[-1].message.summary
    # The agent's own bill takes the cost below the budget, and more work takes it over again.
    talk.write(type="cost-state", modelUsage={"dollar": {"costUSD": 1, "inputTokens": 10**6}})
    night.wait(3)
    night.stop()
    night.wait(3)
    assert night.cost_today() == pytest.approx(1)
    spend(night, talk, 5)
    assert budget(night) == [("firing", "medium", 4), ("firing", "high", 5)]

    night.heard.clear()
    night.pass_time(13 * 3600)
    night.wait(2)
    assert night.cost_today() == 0
    spend(night, talk, 6)
    assert budget(night) == [("resolved", "high", 5), ("firing", "high", 6)]


def test_a_root_has_its_own_budget_and_a_working_folder_is_a_root(night):
    begin(night, f"[rules.budget]\ndaily = 100\n[roots.'{night.folder}/shop'.rules.budget]\ndaily = 2")
    elsewhere = costly(CodexTalk, night, started=False)
    elsewhere.folder = night.folder / "shopping"
    spend(night, elsewhere, 3)
    assert budget(night) == []
    spend(night, costly(PiTalk, night), 2)
    assert budget(night) == [("firing", "high", 2)]
    assert night.first("budget").message.context["budget_root"] == f"{night.folder}/shop"
    assert night.settings.warnings() == []


def test_a_higher_budget_ends_the_alert(night):
    begin(night, "[rules.budget]\ndaily = 1")
    spend(night, costly(PiTalk, night), 1)
    night.settings_file.write_text(night.settings_file.read_text().replace("daily = 1", "daily = 10"))
    night.monitor.configure(config.load(night.settings_file))
    night.wait(2)
    assert budget(night) == [("firing", "high", 1), ("resolved", "high", 1)]


def test_a_run_that_is_read_again_from_its_start_costs_no_more(night):
    begin(night, "")
    talk = costly(ClaudeTalk, night, attended=True)
    spend(night, talk, 3)
    night.stop()
    (night.state / "crewwatch.db").unlink()
    night.wait(1)
    assert night.cost_today() == pytest.approx(3)
    spend(night, talk, 1)
    assert (night.view(talk).cost, night.cost_today()) == pytest.approx((4, 4))


def test_an_open_run_that_the_usage_store_lags_behind_counts_whole_after_a_crash(night):
    begin(night, "")
    spend(night, costly(ClaudeTalk, night, attended=True), 3)
    night.stop()
    (night.state / "usage.db").unlink()
    night.wait(2)
    catch_up(night)
    assert night.cost_today() == pytest.approx(3)


def test_the_split_for_metrics_is_bounded_and_adds_up(night):
    run = night.run()
    run.begin("build", calls=0)
    for number in range(250):
        run.reply("build", model=f"model-{number}")
    night.wait(2)
    host = night.monitor.engine.host
    assert (len(host.usage_by), host.usage_by[OTHERS].input) == (201, 50 * 1000)
    assert sum(usage.cost for usage in host.usage_by.values()) == pytest.approx(host.usage.cost)


def test_a_run_that_has_lost_old_files_still_counts_today(night):
    begin(night, "")
    talk = costly(ClaudeTalk, night, attended=True)
    helper = talk.delegate("a1").work(5)
    spend(night, talk, 1)
    night.stop()
    helper.path.unlink()
    (night.state / "crewwatch.db").unlink()
    night.pass_time(86400)
    night.wait(1)
    spend(night, talk, 2)
    assert night.cost_today() == pytest.approx(2)


def test_a_budget_holds_while_the_usage_store_cannot_be_written(night):
    (night.state / "usage.db").mkdir()
    begin(night, "[rules.budget]\ndaily = 2")
    spend(night, costly(PiTalk, night), 2)
    assert budget(night) == [("firing", "high", 2)]
    shutil.rmtree(night.state / "usage.db")
    night.stop()
    night.wait(1)
    assert night.cost_today() == pytest.approx(2)


def test_a_copy_of_what_was_spent_before_the_start_adds_nothing(night):
    begin(night, "[rules.budget]\ndaily = 10")
    night.stop()
    talk = costly(ClaudeTalk, night, started=False).work(6)
    catch_up(night)
    night.pass_time(60)
    night.wait(3)
    for name in (f"{talk.run} (1)", "backup"):
        os.utime(shutil.copy(talk.path, talk.path.with_stem(name)), (night.wall, night.wall))
    night.wait(10)
    # Its name hides that this one is a copy, so it is followed.
    assert "backup" in {view.run for view in night.monitor.run_views()}
    assert (night.cost_today(), budget(night)) == (pytest.approx(6), [])


def test_spending_that_has_no_price_is_told_once_a_day_until_it_has_one(night):
    begin(night, "[rules.budget]\ndaily = 50")
    for _ in range(2):
        talk = ClaudeTalk(night, attended=True)
        talk.model = "acme-next"
        spend(night, talk, 1)
        night.wait(5)
        talk.write(type="cost-state", modelUsage={"acme-next": {"costUSD": 1, "inputTokens": 10**6}})
        night.wait(3)
    assert budget(night) == [("firing", "medium", None)]
    assert "a price is missing for acme-next" in night.first("budget").message.summary
    night.settings_file.write_text(night.settings_file.read_text() + "\n[prices.acme-next]\ninput = 1\noutput = 1")
    night.monitor.configure(config.load(night.settings_file))
    night.wait(3)
    assert budget(night)[1:] == [("resolved", "medium", None)]


def test_the_day_follows_a_new_time_zone_and_pages_once(night, zone, monkeypatch):
    zone("UTC")
    begin(night, "[rules.budget]\ndaily = 5")
    night.pass_time(11 * 3600)
    talk = costly(ClaudeTalk, night, attended=True)
    spend(night, talk, 3)
    night.pass_time(2 * 3600)
    spend(night, talk, 3)
    assert budget(night) == []
    # Both hours are on one day further west, and on another further east.
    for name in ("WEST+5", "EAST-5"):
        monkeypatch.setenv("TZ", name)
        night.wait(12)
        assert budget(night) == [("firing", "high", 6)]
    night.pass_time(86400)
    night.wait(2)
    spend(night, talk, 5)
    assert budget(night)[1:] == [("resolved", "high", 6), ("firing", "high", 5)]


def test_history_is_saved_unasked_and_a_failed_reading_is_tried_again(night, monkeypatch):
    started_since = []
    codes = iter([0, -9, 0, 0, 0])

    def start(_settings, _folder, since):
        started_since.append((second, since))
        return SimpleNamespace(poll=partial(next, codes))

    monkeypatch.setattr("crewwatch.usage.catch_up._start", start)
    catching_up = CatchUp(night.state, Now(0, night.wall))
    for second in [*range(40), 7 * 3600]:
        catching_up.tick(night.settings, Now(second, night.wall), has_budget=True)
    today = midnight(night.wall)
    assert started_since == [(0, today), (20, 0), (31, today), (32, 0), (7 * 3600, 0)]


def test_what_was_spent_before_the_daemon_started_counts_and_the_fleet_adds_up(daemons, broker):
    mqtt = f"[mqtt]\nurl = '{broker.start().url}'\n"
    early, live = daemons(f"{mqtt}[rules.budget]\ndaily = 0.01", "early"), daemons(mqtt, "live")
    run = started(early.root)
    run.start("build")
    run.work("build", 2)
    run.finish("build")
    run.set_status("completed")
    alert = early.start().alert("budget")
    assert (alert["severity"], alert["value"]) == ("high", 0.01)
    live.start()
    run = started(live.root)
    run.start("build")
    run.work("build", 1)
    run.finish("build")
    run.set_status("completed")
    until(lambda: sum(b'"cost":' in payload for payload in broker.retained("crewwatch/+/usage/+").values()) == 2)
    broker.listen().publish(f"crewwatch/odd/usage/{day_of(time.time())}", b"{", retain=True)
    result = crewwatch("usage", "--fleet", "--mqtt", broker.url, "--by", "host", "--by", "project", "--json")
    rows = json.loads(result.stdout)["rows"]
    assert [(row["host"], row["project"], row["cost"]) for row in rows if row["runs"]] == [
        ("early", "shop", 0.01),
        ("live", "shop", 0.005),
    ]
    assert "1 topic could not be read" in result.stderr
