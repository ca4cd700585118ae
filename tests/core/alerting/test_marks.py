"""Acknowledgements and silences, as they are applied to a message that has already been composed."""

import pytest
from msgspec.structs import replace

from crewwatch.core.alerting.marks import Marks, ack_of, silence_from, silence_view
from crewwatch.core.model.facts import Silence
from crewwatch.core.units import iso
from tests.core.alerting.rig import EPOCH
from tests.support.receiver import alert

SCOPE = {"rule": "task_failed", "run": "first", "task": "build", "project": "shop", "host": "devbox"}


def test_a_silence_that_is_sent_to_another_host_arrives_whole():
    silence = Silence("s1", EPOCH, comment="Moving house", **SCOPE)
    assert silence_from(silence_view(silence)) == silence


@pytest.mark.parametrize("field", SCOPE)
def test_a_silence_marks_only_the_messages_that_it_names(field):
    marks = Marks(silences=[Silence("s1", EPOCH + 10, **{field: SCOPE[field]})])
    named = alert(**SCOPE)
    assert marks.mark(named, EPOCH).silenced_by == "s1"
    assert marks.mark(replace(named, **{field: "other"}), EPOCH).silenced_by is None
    assert marks.mark(named, EPOCH + 10).silenced_by is None


@pytest.mark.parametrize(
    ("state", "revision", "acked_at"),
    [("firing", 2, iso(EPOCH)), ("resolved", 3, iso(EPOCH)), ("firing", 3, None), ("resolved", 4, None)],
)
def test_an_acknowledgement_covers_the_resolve_but_not_an_escalation(state, revision, acked_at):
    seen = alert(revision=2)
    marks = Marks(acks=[ack_of(seen, EPOCH)])
    assert marks.mark(replace(seen, state=state, revision=revision), EPOCH + 1).acked_at == acked_at
