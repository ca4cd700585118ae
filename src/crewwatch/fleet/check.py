"""`doctor`'s check of the broker."""

import asyncio
import secrets
from pathlib import Path

import msgspec

from crewwatch.config import Settings
from crewwatch.core.alerting.messages import Message, Status
from crewwatch.core.errors import UsageError
from crewwatch.delivery.base import OutputError
from crewwatch.fleet.connector import Connector, Login
from crewwatch.fleet.link import LostError, Publication
from crewwatch.fleet.output import MqttOutput, daemon_login
from crewwatch.fleet.topics import alert_topic
from crewwatch.sources.base import Check

_ECHO_WAIT = 3.0


async def broker_check(
    settings: Settings, folder: Path, test: Message | None, *, daemon_may_run: bool, daemon: Status | None
) -> Check:
    """Connect as the daemon of this state folder does, and publish `test` if there is one."""
    if settings.mqtt.url is None:
        if settings.notify.urls:
            return Check("broker", "ok", "none is set; one is needed only for a fleet or a subscriber")
        return Check("broker", "warn", "none is set, so no subscriber hears of alerts", "Set url under [mqtt].")
    base = f"{settings.mqtt.prefix}/{settings.watch.host}"
    login = daemon_login(settings.mqtt, settings.watch.host, str(folder))
    if daemon_may_run:
        # Taking the client id of a running daemon would disconnect it.
        login = _apart_from(login)
    try:
        connector = Connector(settings.mqtt)
        async with connector.connect(login) as link:
            # A clean disconnect discards the will, so the host's status stays as it is.
            await link.leave()
    except (OutputError, UsageError) as error:
        fix = f"Check that it runs, mqtt.url, the login, the TLS files, and that it allows a will on {base}/status."
        return Check("broker", "fail", str(error), fix)
    if test is None:
        check = _as_the_daemon_sees_it(connector, daemon)
    else:
        if login.lasting:
            # The test's subscription must not stay in the daemon's session.
            login = _apart_from(login)
        # With no will, because a broker that hangs up on the test would publish it.
        check = await _send_test(connector, login._replace(will=None), base, test)
    if check.status == "ok" and (shortcomings := link.shortcomings()):
        fix = "Pages still arrive. To lose none, allow retained messages and QoS 1 on the broker."
        return Check("broker", "warn", f"{check.detail}, but {shortcomings}", fix)
    return check


def _apart_from(login: Login) -> Login:
    return login._replace(identifier=f"{login.identifier}-{secrets.token_hex(2)}", lasting=False)


def _as_the_daemon_sees_it(connector: Connector, status: Status | None) -> Check:
    output = status.daemon.outputs.get(MqttOutput.name) if status else None
    if output and output.error:
        detail = f"{connector.broker} accepts the connection, but the running daemon says: {output.error}"
        return Check("broker", "warn", detail, "If you have changed the settings, reload the daemon.")
    return Check("broker", "ok", f"{connector.broker} accepts the connection")


async def _send_test(connector: Connector, login: Login, base: str, test: Message) -> Check:
    broker = connector.broker
    topic = alert_topic(base, test)
    allow_writing = f"Allow writing {base}/# in its ACL."
    try:
        async with connector.connect(login) as link:
            await link.listen(topic)
            refusal = await link.send(Publication(topic, msgspec.json.encode(test)))
            if refusal:
                return Check("broker", "fail", f"{broker} refused the test: {refusal.reason}", allow_writing)
            await asyncio.wait_for(anext(aiter(link.messages)), _ECHO_WAIT)
    except TimeoutError:
        detail = f"{broker} took the test, but did not send it back"
        return Check("broker", "warn", detail, f"Allow reading {base}/# in its ACL.")
    except LostError as error:
        return Check("broker", "fail", f"the test was not accepted: {error}", allow_writing)
    except OutputError as error:
        return Check("broker", "fail", str(error), "Check that it runs.")
    return Check("broker", "ok", f"the test went through {broker} and came back on {topic}")
