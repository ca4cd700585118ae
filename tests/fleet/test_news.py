"""What a subscriber makes of the messages that it receives, on a clock of our own."""

import msgspec
import pytest
from msgspec.structs import replace

from crewwatch.config.model import HostOffline
from crewwatch.core.alerting.messages import notice
from crewwatch.core.model.facts import Now
from crewwatch.core.units import iso
from crewwatch.fleet.incoming import BadMessageError, Incoming
from crewwatch.fleet.news import FleetNews
from crewwatch.fleet.subscriber_store import SubscriberStore
from crewwatch.fleet.topics import TopicKind

START = 1.8e9


class Listener:
    def __init__(self):
        self.store = SubscriberStore(None)
        self.news = FleetNews(self.store, START, keepalive=30)
        self.news.connected(first_ever=True)

    def restart(self):
        self.store.commit()
        self.news = FleetNews(self.store, START, keepalive=30)
        self.news.connected(first_ever=False)

    def status(self, t, payload, **details):
        return self.news.receive(Incoming("devbox", TopicKind.STATUS, "", payload, **details), Now(t, START + t))

    def alert(self, kind, message):
        return self.news.receive(Incoming("devbox", kind, message.id, msgspec.json.encode(message)), Now(0, START))

    def offline(self, t):
        return [alert.severity for alert in self.news.newly_offline(Now(t, START + t))]


@pytest.fixture
def listener():
    listener = Listener()
    yield listener
    listener.store.close()


def finding(second=10, **changes):
    return replace(notice("test", "high", "devbox", "It broke", "None.", START + second), **changes)


def test_a_finding_is_announced_once_however_and_whenever_it_comes(listener):
    assert listener.alert(TopicKind.FINDINGS, finding()) == [finding()]
    assert listener.alert(TopicKind.ALERTS, finding()) == []
    listener.restart()
    assert listener.alert(TopicKind.FINDINGS, finding()) == []


def test_the_day_before_the_first_start_is_not_news_unless_the_host_only_now_sends_it(listener):
    assert listener.alert(TopicKind.FINDINGS, finding(-5)) == []
    assert listener.alert(TopicKind.ALERTS, finding(-5)) == [finding(-5)]


def test_a_condition_that_came_and_went_unheard_is_announced_late(listener):
    ended = finding(kind="condition", state="resolved", revision=2)
    assert listener.alert(TopicKind.RESOLVED, ended) == [replace(ended, state="firing", revision=1, late=True), ended]
    assert listener.alert(TopicKind.ACTIVE, finding(kind="condition")) == []
    assert listener.news.firing() == []


def test_a_condition_is_still_firing_after_a_restart_and_is_not_announced_again(listener):
    condition = finding(kind="condition")
    assert listener.alert(TopicKind.ACTIVE, condition) == [condition]
    listener.restart()
    assert listener.alert(TopicKind.ACTIVE, condition) == []
    assert listener.news.firing() == [condition]
    ended = replace(condition, state="resolved", revision=2)
    assert listener.alert(TopicKind.RESOLVED, ended) == [ended]
    assert listener.news.firing() == []


def test_a_host_that_is_back_within_the_hold_raises_nothing(listener):
    for second, payload in ((0, b"online"), (1, b"offline"), (9, b"online"), (30, b"offline")):
        assert listener.offline(second) == []
        assert listener.status(second, payload) == []
    assert [listener.offline(second) for second in (39, 40, 41)] == [[], ["high"], []]


def test_a_host_found_offline_pages_unless_this_is_our_first_connection(listener):
    listener.status(0, b"offline", retained=True)
    assert listener.offline(10) == ["medium"]
    listener.status(11, b"")
    listener.restart()
    listener.status(20, b"offline", retained=True)
    assert listener.offline(30) == ["high"]


def test_a_host_that_the_broker_has_forgotten_pages_once_and_resolves(listener):
    listener.status(0, b"online")
    listener.restart()
    listener.news.expect_hosts(40)
    assert [listener.offline(second) for second in (39, 40)] == [[], ["high"]]
    (page,) = listener.news.firing()
    listener.restart()
    listener.news.expect_hosts(80)
    assert listener.offline(90) == []
    assert [(alert.id, alert.state) for alert in listener.status(100, b"online")] == [(page.id, "resolved")]


def test_an_online_that_outlived_its_host_pages_when_it_is_not_repeated(listener):
    listener.status(0, b"online", retained=True, repeat=60)
    listener.status(60, b"online", repeat=60)
    assert [listener.offline(second) for second in (209, 210)] == [[], ["high"]]
    listener.restart()
    assert listener.status(300, b"online", retained=True, repeat=60) == []
    assert [alert.state for alert in listener.status(310, b"online", repeat=60)] == ["resolved"]


def test_a_host_that_promises_no_repeat_is_not_held_to_one(listener):
    listener.status(0, b"online", retained=True)
    listener.news.expect_hosts(40)
    assert listener.offline(86400) == []


def test_a_retired_host_is_forgotten(listener):
    listener.status(0, b"offline")
    assert listener.offline(10) == ["high"]
    assert [alert.state for alert in listener.status(11, b"")] == ["resolved"]
    listener.restart()
    assert listener.news.hosts() == []


def test_bad_times_and_huge_texts_are_repaired(listener):
    odd = finding(started_at="12/25/2026 05:29", at="soon", summary="x" * 100_000, context={"a": "y" * 100_000})
    (alert,) = listener.alert(TopicKind.ALERTS, odd)
    assert (alert.started_at, alert.at, len(alert.summary), alert.context) == (iso(START), iso(START), 1001, {})


@pytest.mark.parametrize("changes", [{"revision": 2**63}, {"id": ""}, {"severity": "loud"}, {"hint": "x" * 10**6}])
def test_what_cannot_be_repaired_is_refused(listener, changes):
    with pytest.raises(BadMessageError):
        listener.alert(TopicKind.ALERTS, finding(**changes))


def test_a_reminder_passes_once_and_stands_in_for_an_alert_that_was_missed(listener):
    page = notice("test", "high", "devbox", "Trouble", "None.", START + 1)
    heard = [listener.alert(TopicKind.ALERTS, replace(page, reminder=number)) for number in (1, 2, 2, 0, 3)]
    assert [[message.reminder for message in messages] for messages in heard] == [[0], [2], [], [], [3]]


def test_labels_that_would_break_an_output_are_left_out(listener):
    page = notice("test", "high", "devbox", "Trouble", "None.", START + 1)
    (heard,) = listener.alert(TopicKind.ALERTS, replace(page, labels={"team": "shop", "severity": "low", "a\nb": "c"}))
    assert heard.labels == {"team": "shop"}


@pytest.mark.parametrize(("enabled", "expected"), [(True, ["medium"]), (False, [])])
def test_host_offline_can_be_tuned(listener, enabled, expected):
    listener.news = FleetNews(listener.store, START, 30, HostOffline(enabled, "medium", after=300))
    listener.status(0, b"offline")
    assert listener.offline(299) == []
    assert listener.offline(300) == expected
