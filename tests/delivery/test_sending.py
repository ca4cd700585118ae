"""The delivery loop, with an output that refuses what the test tells it to."""

import asyncio

import pytest
from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.messages import resolved
from crewwatch.delivery.sending import BatchOutput, BatchRefusedError
from tests.support.receiver import Outputs, alert


class PickyOutput(BatchOutput):
    name = "picky"
    first_pause = longest_pause = 0.001

    def __init__(self, bad, *, batch_size, has_stand_in=True, unlikely=False):
        self.batch_size = batch_size
        self.bad = bad
        self.taken = []
        self.calls = 0
        self._has_stand_in = has_stand_in
        self._unlikely = unlikely

    async def send(self, batch):
        self.calls += 1
        if self.bad is None or any(message.id in self.bad for message in batch):
            raise BatchRefusedError("no", unlikely=self._unlikely)
        self.taken += [(message.id, message.state) for message in batch]

    def stand_ins(self, refused):
        return [] if self._has_stand_in else None


KINDS = [
    {"batch_size": None},
    {"batch_size": 4},
    {"batch_size": 4, "unlikely": True},
    {"batch_size": 1, "unlikely": True},
    {"batch_size": 1, "has_stand_in": False},
]
STARTS = [alert(id=str(number), kind="condition") for number in range(9)]
MESSAGES = [*STARTS, *(resolved(message, 0) for message in STARTS), replace(STARTS[0], id="last")]


def play(output, story):
    async def main():
        outputs = Outputs(Settings(), [output])
        outputs.announce(*MESSAGES)
        try:
            await story(outputs)
        finally:
            await outputs.delivery.stop(0)

    asyncio.run(main())


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("bad", [{"0"}, {"8"}, {"0", "1", "7"}], ids=lambda bad: "+".join(sorted(bad)))
def test_only_the_bad_alerts_are_set_aside_and_no_end_overtakes_its_start(kind, bad):
    output = PickyOutput(bad, **kind)

    async def story(outputs):
        await outputs.drained()
        assert (outputs.view.dropped, outputs.view.error) == (2 * len(bad), None)

    play(output, story)
    for name in {message.id for message in STARTS} - bad:
        assert [state for taken, state in output.taken if taken == name] == ["firing", "resolved"]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_service_that_refuses_everything_for_a_while_loses_nothing(kind):
    output = PickyOutput(None, **kind)

    async def story(outputs):
        await outputs.until(lambda: output.calls > 30)
        assert outputs.view.error == "no"
        output.bad = set()
        await outputs.drained()

    play(output, story)
    assert sorted(output.taken) == sorted((message.id, message.state) for message in MESSAGES)
