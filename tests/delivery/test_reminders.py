"""When a page is repeated, on a clock of our own, and which outputs get the repeat."""

import pytest
from msgspec.structs import replace

from crewwatch.core.alerting.marks import Marks, ack_of
from crewwatch.core.model.facts import Silence
from crewwatch.delivery.outbox import OutputQueue
from crewwatch.delivery.reminders import next_round
from tests.support.receiver import alert

START = 1.8e9
PAGE = alert()


def reminded(seconds, pages_at):
    """When each reminder of a 30 s period is sent, and its number."""
    told = {}
    sent = []
    for second in range(seconds):
        told, due = next_round(told, pages_at(second), 30, START + second)
        sent += [(second, message.reminder) for message in due]
        assert all(message.id == PAGE.id for message in due)
    return sent


def test_a_page_is_repeated_until_it_ends():
    assert reminded(200, lambda second: [PAGE] if second < 100 else []) == [(30, 1), (60, 2), (90, 3)]


def test_an_ack_stops_reminders_and_an_escalation_starts_them_again():
    marks = Marks([ack_of(PAGE, START)])

    def pages_at(second):
        page = PAGE if second < 100 else replace(PAGE, revision=2)
        return [page if second < 40 else marks.mark(page, START + second)]

    assert reminded(140, pages_at) == [(30, 1), (130, 1)]


def test_a_silence_holds_reminders_while_it_lasts():
    marks = Marks(silences=[Silence("quiet", START + 100, rule=PAGE.rule)])
    assert reminded(140, lambda second: [marks.mark(PAGE, START + second)]) == [(100, 1), (130, 2)]


def test_a_clock_set_back_does_not_end_reminders():
    told, _ = next_round({}, [PAGE], 30, START + 9999)
    told, _ = next_round(told, [PAGE], 30, START)
    assert len(next_round(told, [PAGE], 30, START + 30)[1]) == 1


@pytest.mark.parametrize(("pages_people", "waiting"), [(True, [1]), (False, [])])
def test_only_an_output_that_pages_takes_reminders_and_they_do_not_pile_up(pages_people, waiting):
    queue = OutputQueue("output", 10, {}, lambda *_: None)
    queue.output.takes_reminders = pages_people
    for number in (1, 2, 3):
        queue.stage(replace(PAGE, reminder=number))
        queue.release()
    assert [message.reminder for message in queue.waiting.values()] == waiting
