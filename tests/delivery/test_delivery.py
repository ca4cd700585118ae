"""What happens around the outputs: failures, messages set aside, and outputs that come and go."""

import asyncio
import time
from collections import defaultdict

import msgspec
import pytest

from crewwatch.config import Settings
from crewwatch.config.model import Notify, Outputs
from crewwatch.core.alerting.marks import Marks, ack_of
from crewwatch.core.model.facts import Silence
from crewwatch.delivery.base import Output, Present
from crewwatch.delivery.outbox import Outbox
from crewwatch.delivery.runner import Delivery, DeliveryStore
from tests.support.receiver import alert as an_alert


class IdleOutput(Output):
    """Leaves its queue to the test."""

    def __init__(self, name):
        self.name = name
        self.leaves_host = self.needs_recent = self.takes_reminders = name != "log"

    async def serve(self, queue, present):
        await asyncio.Event().wait()


class Host:
    """Keeps what a store would, across restarts of its `Delivery`."""

    def __init__(self):
        self.stored = defaultdict(dict)
        self.saved = ""
        self.recorded = {}
        self.marks = Marks()
        self.settings = Settings()

    def start(self, *names):
        stored = {name: dict(messages) for name, messages in self.stored.items() if messages}
        self.outbox = Outbox(100, stored, self._mirror)
        store = DeliveryStore(self.saved, self._save, self._record)
        self.delivery = Delivery(self.outbox, Present(marks=lambda: self.marks), store)
        self.queues = self.outbox.queues
        self.reload(*names)

    def reload(self, *names):
        self.delivery.apply([IdleOutput(name) for name in names], self.settings)

    def page(self, **fields):
        message = an_alert(**fields)
        self.outbox.stage(message)
        self.outbox.release()
        return message

    def check_after(self, seconds):
        self.delivery.tick(time.monotonic() + seconds, time.time() + seconds)

    def waiting(self, name):
        return [(message.rule, message.state) for message in self.queues[name].waiting.values()]

    def silence_everything(self):
        self.marks = Marks(silences=[Silence("quiet", time.time() + 600, host=self.settings.watch.host)])

    def _save(self, text):
        self.saved = text

    def _record(self, change):
        self.recorded[change.alert.message.id] = change.alert

    def _mirror(self, name, number, message):
        if message:
            self.stored[name][number] = message
        else:
            del self.stored[name][number]


def in_a_loop(story):
    def test():
        asyncio.run(story(Host()))

    return test


@in_a_loop
async def test_a_lasting_failure_is_announced_once_on_the_others_and_resolved(host):
    host.start("log", "mqtt")
    host.queues["mqtt"].report("connection refused")
    host.check_after(30)
    assert host.waiting("log") == []
    host.check_after(61)
    host.check_after(200)
    (alert,) = host.queues["log"].waiting.values()
    assert (alert.severity, alert.kind, alert.context) == ("high", "condition", {"output": "mqtt"})
    assert "connection refused" in alert.summary
    seen_by = host.delivery.present_for
    assert (seen_by("log").firing(), seen_by("mqtt").firing()) == ([alert], [])
    host.queues["mqtt"].report(None)
    host.check_after(201)
    assert host.waiting("log") == [("output_failing", "firing"), ("output_failing", "resolved")]
    assert (host.waiting("mqtt"), host.delivery.firing()) == ([], [])


@in_a_loop
async def test_a_silence_holds_back_a_failure_until_it_ends(host):
    host.start("log", "mqtt")
    host.silence_everything()
    host.queues["mqtt"].report("connection refused")
    host.page()
    host.queues["mqtt"].drop(1, "too large")
    host.check_after(61)
    assert host.waiting("log") == [("task_failed", "firing")]
    assert not host.delivery.healthy()
    host.marks = Marks()
    host.check_after(62)
    assert host.waiting("log")[1:] == [("output_failing", "firing")]


@in_a_loop
async def test_a_restart_neither_repeats_nor_resolves_a_failure(host):
    host.start("log", "mqtt", "alertmanager")
    for name in ("mqtt", "alertmanager"):
        host.queues[name].report("down")
    host.check_after(61)
    host.start("log", "mqtt", "alertmanager")
    host.check_after(0)
    host.queues["mqtt"].report("down")
    host.check_after(61)
    assert len({message.id for message in host.queues["log"].waiting.values()}) == len(host.waiting("log")) == 2
    host.queues["mqtt"].report(None)
    host.reload("log", "mqtt")
    host.check_after(62)
    assert host.waiting("log")[2:] == [("output_failing", "resolved")] * 2


@in_a_loop
async def test_a_message_set_aside_is_counted_and_reported_without_an_echo(host):
    host.start("log", "mqtt")
    page = host.page()
    host.queues["mqtt"].drop(1, "it is too large")
    report = host.queues["log"].waiting[2]
    assert (report.rule, report.context) == ("message_set_aside", {"output": "mqtt", "related": page.id})
    assert "it is too large" in report.summary
    host.queues["log"].drop(2, "this too")
    assert (host.waiting("mqtt"), host.stored["mqtt"], host.queues["mqtt"].view().dropped) == ([], {}, 1)


@pytest.mark.parametrize("first", ["start", "reload"])
@pytest.mark.parametrize("second", ["start", "reload"])
def test_the_backlog_of_a_removed_url_goes_only_to_a_new_one(first, second):
    async def story(host):
        host.start("notify-dead", "notify-phone")
        host.page()
        host.queues["notify-phone"].sent(1)
        getattr(host, first)("notify-phone")
        assert host.waiting("notify-phone") == []
        getattr(host, second)("notify-phone", "notify-new", "alertmanager")
        assert [name for name in host.queues if host.waiting(name)] == ["notify-new"]
        assert host.stored["notify-dead"] == {}

    asyncio.run(story(Host()))


@in_a_loop
async def test_a_failure_that_ends_under_a_silence_is_stored_and_never_announced(host):
    host.start("log", "mqtt")
    host.silence_everything()
    host.queues["mqtt"].report("down")
    host.check_after(61)
    (stored,) = host.recorded.values()
    assert (stored.firing, stored.told, stored.muted_by, host.delivery.firing()) == (True, None, "silence:quiet", [])
    host.start("log", "mqtt")
    host.queues["mqtt"].report(None)
    host.check_after(62)
    (stored,) = host.recorded.values()
    assert (stored.firing, stored.told, host.waiting("log")) == (False, None, [])


@in_a_loop
async def test_a_failure_is_reminded_of_on_the_others_until_it_is_acknowledged(host):
    host.settings = Settings(notify=Notify(repeat=30.0))
    host.start("mqtt", "notify-phone")
    host.queues["mqtt"].report("down")
    host.check_after(61)
    host.queues["notify-phone"].sent(1)
    host.check_after(92)
    (reminder,) = host.queues["notify-phone"].waiting.values()
    assert (reminder.rule, reminder.reminder, host.waiting("mqtt")) == ("output_failing", 1, [])
    host.marks = Marks([ack_of(reminder, time.time())])
    host.check_after(200)
    assert host.waiting("notify-phone") == []


@in_a_loop
async def test_a_new_output_is_not_shown_the_findings_from_before_it(host):
    host.start("alertmanager")
    host.page(id="before")
    host.reload("alertmanager", "mqtt")
    host.page(id="after")
    host.start("alertmanager", "mqtt")
    shown = [[message.id for message in host.delivery.present_for(name).recent()] for name in host.queues]
    assert shown == [["before", "after"], ["after"]]


@in_a_loop
async def test_what_the_last_release_stored_is_kept(host):
    host.settings = Settings(outputs=Outputs(excerpts=True))
    page, other = an_alert(id="1"), an_alert(id="2")
    failure = an_alert(id="3", rule="output_failing", kind="condition", context={"output": "mqtt"})
    host.stored |= {
        "mqtt": {7: page},
        "reminders": {2: page},
        "recent:mqtt": {1: page, 2: other},
        "recent:reminders": {1: page},
    }
    host.saved = msgspec.json.encode({"outputs": ["mqtt", "reminders"], "failing": {"mqtt": failure}, "told": {}})
    for _ in range(2):
        host.start("mqtt")
        assert host.queues["mqtt"].waiting == {7: page}
        assert host.delivery.present_for("mqtt").recent() == [page, other]
        assert {name for name, messages in host.stored.items() if messages} == {"mqtt", "recent"}
        assert host.delivery.firing() == [host.recorded["3"].message] == [failure]


@in_a_loop
async def test_a_full_queue_drops_the_oldest_of_the_least_severe(host):
    host.start("log")
    for number, severity in enumerate(["high", "low", "medium", "low", *["medium"] * 99]):
        host.page(id=str(number), severity=severity)
    kept = [message.id for message in host.queues["log"].waiting.values()]
    assert (kept, host.queues["log"].view().dropped) == (["0", *map(str, range(4, 103))], 3)
