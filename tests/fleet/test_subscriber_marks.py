"""What a subscriber holds back for a silence, and what it lets out afterwards."""

import contextlib
import time

import msgspec
import pytest
from msgspec.structs import replace

from crewwatch.core.alerting.marks import silence_view
from crewwatch.core.alerting.messages import resolved
from crewwatch.core.model.facts import Silence
from crewwatch.delivery.base import Present
from crewwatch.delivery.outbox import Outbox
from crewwatch.delivery.runner import Delivery, DeliveryStore
from crewwatch.fleet.incoming import Incoming
from crewwatch.fleet.mirror import RetainedHost
from crewwatch.fleet.news import outage
from crewwatch.fleet.subscriber_marks import SubscriberMarks
from crewwatch.fleet.subscriber_store import SubscriberStore
from crewwatch.fleet.topics import TopicKind
from crewwatch.queries import respond
from crewwatch.store import schema
from tests.support.receiver import alert


@pytest.fixture
def now():
    return time.time()


@pytest.fixture
def store():
    with contextlib.closing(SubscriberStore(None)) as store:
        yield store


@pytest.fixture
def marks(store, tmp_path):
    """Each call is a restart."""
    return lambda: SubscriberMarks(store, tmp_path, tmp_path / "own")


@pytest.fixture
def deliver(store, marks):
    """Each call restarts the subscriber's delivery, gives it the messages, and returns all that it announces."""

    def announce(messages, wall, firing=()):
        known = marks()
        outbox = Outbox(100, {}, lambda *_: None)
        outbox.use(["log"])
        saved = DeliveryStore(store.meta("delivery") or "", lambda text: store.set_meta("delivery", text))
        delivery = Delivery(outbox, Present(lambda: list(firing), marks=known.current), saved, known.silence_for)
        delivery.announce(messages, wall)
        delivery.tick(0, wall)
        return list(outbox.queues["log"].waiting.values())

    return announce


def offline(host):
    return outage("host_offline", "high", host, "It is offline", "Look.", time.time())


def published(host, silence):
    return Incoming(host, TopicKind.SILENCES, silence.id, msgspec.json.encode(silence_view(silence)))


def test_a_reboot_that_outlasts_its_silence_pages_then(marks, deliver, now):
    gone = offline("web1")
    marks().hear_silence(published("web1", Silence("quiet", now + 600, rule="host_offline")), now)
    assert deliver([gone], now) == []
    assert deliver([], now + 599, [gone]) == []
    assert deliver([], now + 601, [gone]) == [gone]
    assert deliver([], now + 602, [gone]) == []
    assert len(deliver([resolved(gone, now + 700)], now + 700)) == 1


def test_nobody_hears_the_end_of_what_they_never_heard_begin(deliver, now, tmp_path):
    told, held = offline("web1"), offline("web2")
    assert deliver([told], now) == [told]
    respond.set_silence(tmp_path, Silence("quiet", now + 600))
    assert deliver([held], now) == []
    assert [each.host for each in deliver([resolved(told, now), resolved(held, now)], now)] == ["web1"]


def test_a_host_can_silence_only_itself(marks, deliver, now):
    marks().hear_silence(published("web1", Silence("quiet", now + 600, host="web2")), now)
    assert [each.host for each in deliver([offline("web1"), offline("web2")], now)] == ["web2"]


def test_a_daemons_silence_does_not_quieten_the_fleet_through_a_shared_folder(deliver, now, tmp_path):
    (tmp_path / schema.FILE).touch()
    respond.set_silence(tmp_path, Silence("quiet", now + 600))
    respond.set_silence(tmp_path, Silence("named", now + 600, host="web2"))
    assert [each.host for each in deliver([alert(host="web1"), alert(host="web2")], now)] == ["web1"]


def test_a_silence_that_a_host_no_longer_publishes_is_forgotten_only_if_it_is_online(marks, now):
    quiet = Silence("quiet", now + 600)
    for host in ("online", "offline", "unknown", "unchanged"):
        marks().hear_silence(published(host, quiet), now)
    unchanged = RetainedHost(online=True, silences={"quiet": silence_view(quiet)})
    hosts = {"online": RetainedHost(online=True), "offline": RetainedHost(online=False), "unchanged": unchanged}
    marks().forget_removed(hosts, now)
    assert [silence.host for silence in marks().current().silences] == ["offline", "unknown", "unchanged"]


def test_a_hosts_ack_outlasts_a_restart(marks, now):
    page = alert()
    marks().hear_ack(replace(page, acked_at=page.at), now)
    assert marks().current().mark(page, now).acked_at


def test_a_condition_that_an_earlier_release_held_back_is_announced_when_its_silence_ends(store, deliver, now):
    gone = offline("web1")
    store.set_meta("marks", msgspec.json.encode({"acks": {}, "silences": {}, "held": {f"web1 {gone.id}": False}}))
    store.set_meta("delivery", '{"outputs": ["log"], "failing": {}, "told": {}}')
    assert deliver([], now, [gone]) == [gone]
    assert deliver([], now, [gone]) == []
