"""`crewwatch doctor`."""

import argparse
import asyncio
from typing import Literal

from crewwatch import config
from crewwatch.cli.common import add_json, add_mqtt, add_roots, print_json, settings_of, state_of, system_daemon_of
from crewwatch.core.errors import UsageError
from crewwatch.core.text import flat
from crewwatch.core.units import plural
from crewwatch.queries.doctor import host_checks, metrics_checks, root_checks, store_checks
from crewwatch.queries.host import HostRecords
from crewwatch.queries.output_checks import output_checks
from crewwatch.queries.paging_checks import paging_checks
from crewwatch.sources.base import Check
from crewwatch.system import folders

_WORDS: dict[Literal["ok", "warn", "fail"], str] = {"ok": "ok  ", "warn": "WARN", "fail": "FAIL"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_roots(parser)
    add_mqtt(parser)
    parser.add_argument("--send-test", action="store_true", help="send a test alert through every output")
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    try:
        settings = settings_of(args)
    except UsageError as error:
        _show([Check("settings", "fail", str(error))], args.json)
        raise
    folder = state_of(args)
    system_daemon = None if folder == folders.SYSTEM_STATE else system_daemon_of(args)
    checks = [
        Check("settings", "ok", str(config.config_path(args.config) or "no file, so the defaults apply")),
        *(Check("settings", "warn", warning) for warning in settings.warnings()),
        *([_system_check(system_daemon)] if system_daemon else store_checks(folder)),
        *root_checks(settings, folder),
        *host_checks(),
        *metrics_checks(settings, folder),
        *asyncio.run(output_checks(settings, folder, send=args.send_test)),
    ]
    if not system_daemon:
        checks += paging_checks(settings, folder)
    _show(checks, args.json)
    return 1 if any(check.status == "fail" for check in checks) else 0


def _system_check(daemon: HostRecords) -> Check:
    fix = "Its settings decide who is paged. `sudo crewwatch doctor` checks those."
    try:
        runs = daemon.status().runs
    except UsageError as error:
        return Check("daemon", "fail", str(error), fix)
    return Check("daemon", "ok", f"the system's daemon is running, and shows you {plural(len(runs), 'live run')}", fix)


def _show(checks: list[Check], as_json: bool) -> None:
    if as_json:
        print_json([check._asdict() for check in checks])
        return
    for check in checks:
        print(_WORDS[check.status], flat(f"{check.name}: {check.detail}", 1000))
        if check.fix:
            print("     →", flat(check.fix, 1000))
