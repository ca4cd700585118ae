"""Long passes do not starve the outputs, and an output that is down does not hold up the passes."""

import asyncio

from crewwatch.core.alerting.messages import notice
from crewwatch.daemon.service import let_outputs_catch_up
from crewwatch.delivery.outbox import OutputQueue


def test_outputs_get_time_for_as_long_as_messages_leave():
    message = notice("test", "high", "devbox", "A test", "Nothing to do.", 0.0)
    working, down = (
        OutputQueue(name, 100, dict.fromkeys(range(50), message), lambda *_: None) for name in ("up", "down")
    )

    async def send():
        for number in list(working.waiting):
            working.sent(number)
            await asyncio.sleep(0)

    async def waiting_after_a_pass():
        sending = asyncio.create_task(send())
        await asyncio.wait_for(let_outputs_catch_up([working, down], 3600), 60)
        sending.cancel()
        return len(working.waiting), len(down.waiting)

    assert asyncio.run(waiting_after_a_pass()) == (0, 50)
