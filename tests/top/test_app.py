"""`top`, driven by keys through Textual's pilot."""

import asyncio
import contextlib
import re
import time

from crewwatch.core.alerting.messages import HostView, RunView, TaskView
from crewwatch.core.errors import UsageError
from crewwatch.queries import present
from crewwatch.queries.host import LocalHost
from crewwatch.store import marks
from crewwatch.top import drawing
from crewwatch.top.app import Top
from crewwatch.top.feeds import FleetFeed, HostFeed, Picture
from tests.support.programs import PATIENCE
from tests.support.receiver import alert


class Person:
    def __init__(self, pilot):
        self.pilot = pilot
        self.press = pilot.press

    def lines(self):
        return [strip.text.rstrip() for strip in self.pilot.app.screen._compositor.render_strips()]

    async def sees(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not re.search(pattern, screen := "\n".join(self.lines()), re.DOTALL):
            assert time.monotonic() < deadline, f"no {pattern} in\n{screen}"
            await asyncio.sleep(0.02)
        return screen


@contextlib.asynccontextmanager
async def watching(feed, interval=60):
    async with Top(feed, interval).run_test(size=(80, 24), notifications=True) as pilot:
        person = Person(pilot)
        await person.sees("Runs")
        yield person


class StagedFleet(FleetFeed):
    """It shows the given hosts, and no daemon obeys it."""

    def __init__(self, night, hosts):
        super().__init__(night.state, night.settings)
        self.hosts = hosts
        self.asked = []

    async def pictures(self, interval):
        yield Picture(self.hosts, [])

    async def acknowledge(self, alerts):
        self.asked += alerts
        raise UsageError("No [b]answer.")


def run_of(project, status="running", **task):
    tasks = [TaskView(id="agent", status=status, queue="running", phase="model", **task)]
    return RunView(source="codex", root="/r", run=f"id-{project}", status=status, project=project, tasks=tasks)


def host(name, runs=(), alerts=(), online=True):
    return HostView(host=name, online=online, stale=not online, runs=list(runs), alerts=list(alerts))


def test_a_page_is_opened_silenced_and_acknowledged(night):
    run = night.run(goal="Fix the [b]basket")
    run.begin("build")
    run.begin("docs")
    run.complete_after_sigkill("explore")
    night.wait(5)
    night.stop()

    async def story():
        async with watching(HostFeed(LocalHost(night.state), lambda: night.settings)) as person:
            await person.sees(r"NOT RUNNING.*✖ \S+ shop worker_died.*✖   explore +worker_died.*\n    build +model")
            await person.press("enter")
            await person.sees(r"HIGH worker_died in shop.*Goal +Fix the \[b\]basket.*Back")
            await person.press("escape", "s")
            await person.sees("Silence worker_died of explore in team_")
            await person.press("0", "enter")
            await person.sees("Write a time")
            await person.press("backspace", "2", "h", "enter")
            await person.sees(r"\(silenced\) shop worker_died")
            await person.press("a")
            await person.sees("Alerts none, 1 acknowledged")

    asyncio.run(story())
    (silence,) = marks.SILENCES.read(night.state, time.time())
    assert (silence.rule, silence.run, silence.task) == ("worker_died", run.name, "explore")
    assert 7000 < silence.until - time.time() <= 7200
    assert present.host_status(night.state).alerts == []


def test_at_80_by_24_alerts_are_whole_while_there_is_room_and_idle_conversations_are_folded(night):
    alerts = [alert("word " * 30 + f"end{number}", id=f"{number}abcdef", project="shop") for number in range(4)]
    runs = [run_of("shop"), run_of("resting", "idle"), run_of("waiting", "idle")]

    async def story():
        async with watching(StagedFleet(night, [host("web1", runs, alerts)])) as person:
            screen = await person.sees(r"2 idle conversations folded.*shop web1 codex.*Show.*Ack.*Silence.*Quit")
            assert all(f"end{number} {number}abcde" in re.sub(r"\s+", " ", screen) for number in range(4))
            assert "resting" not in screen
            await person.press("u")
            await person.sees("resting web1")

    asyncio.run(story())


def test_500_hosts_are_sorted_filtered_and_scrolled(night):
    hosts = [host(f"h{n:03}", [run_of(f"p{n:03}", cpu_pct=n % 250, rss_bytes=10**7)]) for n in range(500)]
    hosts[400].alerts.append(alert(id="abc123ff", host="h400", root="/r", run="id-p400", task="agent"))
    hosts.append(host("down", online=False))
    feed = StagedFleet(night, hosts)

    async def story():
        async with watching(feed) as person:
            await person.sees(r"501 hosts, 1 offline.*of 501.*COST\n✖ down +offline\n✖ p400 h400 [^\n]*task_failed")
            await person.press("o", "o", "o")
            await person.sees(r"by CPU.*COST\n  p249[^\n]* 249%")
            await person.press("G")
            await person.sees(r"-501 of 501.*down")
            await person.press("slash", *"h400", "enter")
            assert "p249" not in await person.sees(r"/h400.*p400 h400")
            await person.press("j", "enter")
            await person.sees("run this on h400: crewwatch show id-p400")
            await person.press("a")
            await person.sees(r"No \[b\]answer")
            await person.press("escape", "escape")
            await person.sees("of 501")

    asyncio.run(story())
    assert [each.id for each in feed.asked] == ["abc123ff"]


def test_a_page_of_another_host_is_silenced_and_acknowledged_through_the_broker(night, daemons, broker):
    broker.start()
    daemon = daemons(f"{broker.setting}accept_control = true", host="web1").start()
    daemon.lose_a_worker()
    night.configure(broker.setting)

    async def story():
        async with watching(FleetFeed(night.state, night.settings), interval=0.1) as person:
            await person.sees(r"1 host, 0 offline.*shop web1 worker_died")
            await person.press("g", "s")
            await person.sees("on web1 for how")
            await person.press("enter")
            await person.sees(r"\(silenced\) shop web1 worker_died")
            await person.press("a")
            await person.sees("Alerts none, 1 acknowledged")
            broker.stop()
            await person.sees("The fleet cannot be read")

    asyncio.run(story())
    assert daemon.json("alerts") == []


def test_the_selection_stays_on_its_alert_when_a_newer_one_arrives(night):
    first = alert("the first", id="aaaaaa11")
    feed = StagedFleet(night, [host("web1", alerts=[first])])

    async def story():
        async with watching(feed) as person:
            person.pilot.app.take(Picture([host("web1", alerts=[first, alert("the second", id="bbbbbb22")])], []))
            await person.sees("the second.*the first")
            await person.press("a")
            await person.sees("answer")

    asyncio.run(story())
    assert feed.asked == [first]


def test_a_sparkline_is_full_only_for_a_large_amount():
    assert drawing.spark([10e6] * 4, 2e9, 4) == "▁▁▁▁"
    assert drawing.spark([0, 4e9, 8e9], 2e9, 4) == " ▁▅█"
