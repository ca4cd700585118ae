"""What happens around the outputs: failures, messages set aside, and outputs that come and go."""

import asyncio
import time

import pytest

from crewwatch.config import Settings
from crewwatch.core.alerting.marks import Marks
from crewwatch.core.alerting.messages import notice
from crewwatch.core.model.facts import Silence
from crewwatch.delivery.configured import Output
from crewwatch.delivery.outbox import Queue
from crewwatch.delivery.runner import Delivery, Memory


class IdleSink:
    """Leaves its queue to the test."""

    min_severity = "low"

    def __init__(self, name):
        self.name = name

    async def serve(self, feed, live):
        self.live = live
        await asyncio.Event().wait()


class Host:
    """Keeps what a store would, across restarts of its `Delivery`."""

    def __init__(self):
        self.stored = {}
        self.memory = ""

    def start(self, *names):
        queues = {name: self._queue(name) for name, messages in self.stored.items() if messages}
        self.delivery = Delivery(self, self._queue, queues, Memory(self.memory, self._save))
        self.queues = queues
        self.reload(*names)

    def reload(self, *names):
        self.sinks = {name: IdleSink(name) for name in names}
        self.delivery.apply([Output(sink, None) for sink in self.sinks.values()], Settings())

    def page(self):
        message = notice("task_failed", "high", "devbox", "build failed", "Look.", time.time())
        for queue in self.queues.values():
            queue.stage(message)
            queue.release()
        return message

    def check_after(self, seconds):
        self.delivery.check_health(time.monotonic() + seconds, time.time())

    def waiting(self, name):
        return [(message.rule, message.state) for message in self.queues[name].waiting.values()]

    def firing(self):
        return []

    def _save(self, text):
        self.memory = text

    def _queue(self, name):
        return Queue(name, 100, dict(self.stored.setdefault(name, {})), self._mirror)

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
    await asyncio.sleep(0)
    assert (host.sinks["log"].live.firing(), host.sinks["mqtt"].live.firing()) == ([alert], [])
    host.queues["mqtt"].report(None)
    host.check_after(201)
    assert host.waiting("log") == [("output_failing", "firing"), ("output_failing", "resolved")]
    assert (host.waiting("mqtt"), host.delivery.firing()) == ([], [])


@in_a_loop
async def test_a_silence_holds_back_a_failure_until_it_ends(host):
    host.start("log", "mqtt")
    host.delivery.apply(
        [Output(host.sinks["log"], None), Output(host.sinks["mqtt"], None, leaves_host=True)], Settings()
    )
    host.delivery.marks = lambda: Marks(silences=[Silence("quiet", time.time() + 600, host=Settings().watch.host)])
    host.queues["mqtt"].report("connection refused")
    host.page()
    host.queues["mqtt"].drop(1, "too large")
    host.check_after(61)
    assert host.waiting("log") == [("task_failed", "firing")]
    assert not host.delivery.healthy()
    host.delivery.marks = Marks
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
