"""The heartbeat: pings while alerts can get out, and none otherwise."""

import time

import pytest

from tests.support.programs import CREWWATCH, free_port, until
from tests.support.receiver import alert


def test_a_daemon_pings_its_url_and_keeps_it_secret(daemons, receiver):
    daemon = daemons(f"[heartbeat]\nurl = 'http://me:pw@{receiver.address}/hunter2/?up=1'\ninterval = '1s'").start()
    ping = until(lambda: receiver.requests)[0]
    assert (ping.command, ping.path, ping.headers["Authorization"]) == ("GET", "/hunter2/?up=1", "Basic bWU6cHc=")
    receiver.status = 404
    daemon.event(
        "output_down", output="heartbeat", reason=f"the heartbeat service at {receiver.address} answered HTTP 404"
    )
    daemon.lose_a_worker()
    assert daemon.output("heartbeat").waiting == 0
    assert "hunter2" not in str(daemon.lines)


@pytest.mark.parametrize(("dead_urls", "healthy"), [(1, True), (2, False)])
def test_the_pings_stop_once_no_output_can_page(with_outputs, receiver, dead_urls, healthy):
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]

    async def story(outputs):
        await outputs.until(lambda: receiver.requests)
        outputs.announce(alert())
        queues = [queue for name, queue in outputs.queues.items() if name != "heartbeat"]
        await outputs.until(lambda: all(queue.view().error for queue in queues))
        for queue in queues[dead_urls:]:
            queue.report(None)
        assert outputs.delivery.healthy()
        outputs.delivery.tick(time.monotonic() + 61, time.time())
        assert outputs.delivery.healthy() == healthy

    with_outputs(f"[heartbeat]\nurl = 'http://{receiver.address}'\n[alertmanager]\nurls = {urls}", story)


def test_a_subscriber_pings_only_once_it_has_the_broker(daemons, broker, receiver):
    subscriber = daemons(f"{broker.setting}[heartbeat]\nurl = 'http://{receiver.address}'")
    subscriber.argv = [*CREWWATCH, "subscribe", "--json", *subscriber.options]
    subscriber.start(ready=False).event("broker_down")
    assert receiver.requests == []
    broker.start()
    until(lambda: receiver.requests)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [("OK (not found)", "not found"), ("OK (rate limited)\n", "rate limited"), ("OK", None), ('{"ok":true}', None)],
)
def test_a_ping_that_the_service_ignores_is_a_failure(with_outputs, receiver, answer, reason):
    receiver.answer = answer

    async def story(outputs):
        await outputs.until(lambda: outputs.view.error or outputs.queues["heartbeat"].has_worked)
        ignored = f"the heartbeat service at {receiver.address} ignored the ping: {reason}"
        assert outputs.view.error == (ignored if reason else None)

    with_outputs(f"[heartbeat]\nurl = 'http://{receiver.address}'", story)
