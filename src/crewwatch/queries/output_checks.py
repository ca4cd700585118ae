"""Whether alerts can get out."""

import asyncio
import os
import shutil
import subprocess
import time
from pathlib import Path

import structlog
from msgspec.structs import replace

from crewwatch.config import Settings
from crewwatch.core.alerting.messages import Message, notice
from crewwatch.core.errors import UsageError
from crewwatch.daemon import control
from crewwatch.delivery.base import Output, Present
from crewwatch.delivery.configured import relays
from crewwatch.delivery.outbox import OutputQueue
from crewwatch.delivery.outputs import journal
from crewwatch.fleet.check import broker_check
from crewwatch.sources.base import Check

_PATIENCE = 15.0
_ECHO_WAIT = 3.0


async def output_checks(settings: Settings, folder: Path, *, send: bool) -> list[Check]:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    summary = f"This is a test from `crewwatch doctor` on {settings.watch.host}"
    # High, so that it passes every output's minimum severity.
    test = notice("test", "high", settings.watch.host, summary, "Nothing to do: delivery works.", time.time())
    message = test if send else None
    may_run = _daemon_may_run(folder)
    broker = await broker_check(settings, folder, message, daemon_may_run=may_run, daemon=control.ask(folder))
    checks = [_journal(message), broker]
    try:
        outputs = relays(replace(settings, notify=replace(settings.notify, group_wait=0.0)))
    except UsageError as error:
        return [*checks, Check("outputs", "fail", str(error))]
    return checks + await asyncio.gather(*(_relay(output, message) for output in outputs))


def _daemon_may_run(folder: Path) -> bool:
    cannot_tell = os.path.lexists(folder) and not os.access(folder, os.R_OK)
    return cannot_tell or control.is_running(folder)


def _journal(message: Message | None) -> Check:
    if not os.path.exists(journal.SOCKET):
        return Check("journal", "warn", "journald is not running here", "Alerts go to standard output instead.")
    if message is None:
        return Check("journal", "ok", "journald is listening")
    try:
        journal.Journal(timeout=_ECHO_WAIT).send(journal.datagram(journal.alert_fields(message)))
    except OSError as error:
        return Check(
            "journal", "fail", f"the test was not accepted: {error}", "Check `systemctl status systemd-journald`."
        )
    if _is_in_journal(message):
        return Check("journal", "ok", "the test was written and read back")
    return Check("journal", "warn", "the test was written, but cannot be read back", "Join the group systemd-journal.")


def _is_in_journal(message: Message) -> bool:
    if not shutil.which("journalctl"):
        return False
    command = ["journalctl", "--quiet", "--no-pager", f"CREWWATCH_ALERT_ID={message.id}"]
    for _ in range(10):
        if subprocess.run(command, capture_output=True, check=False).stdout:
            return True
        time.sleep(0.1)
    return False


async def _relay(output: Output, message: Message | None) -> Check:
    if message is None:
        return Check(output.name, "ok", "its settings are valid; --send-test tries it")
    queue = OutputQueue(output.name, 1, {}, lambda *_: None)
    queue.output = output
    queue.stage(message)
    queue.release()
    serving = asyncio.create_task(output.serve(queue, Present()))
    deadline = time.monotonic() + _PATIENCE
    while not (queue.has_worked or queue.view().error or serving.done()) and time.monotonic() < deadline:
        await asyncio.wait([serving], timeout=0.05)
    problem = serving.exception() if serving.done() else queue.view().error
    serving.cancel()
    if queue.has_worked and not queue.view().dropped:
        return Check(output.name, "ok", "the test was accepted")
    detail = str(problem or "the test was not accepted")
    if output.name == "hook":
        return Check(output.name, "fail", detail, "Make it exit 0 for the rule `test`, as for any that it ignores.")
    return Check(output.name, "fail", detail, "Check its URL, and that the service is up.")
