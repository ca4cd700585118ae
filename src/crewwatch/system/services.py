"""Asking systemd about its services. Nothing here changes one.

Each question runs a program and blocks, so ask on another thread (`threads.start`). Neither question is open to every
daemon, and an answer is empty where it is not:

| The daemon | The service | `properties` | `journal` |
|---|---|---|---|
| A user's | That user's | Yes | If the journal is kept on disk |
| A user's | The system's | Yes | In the group `adm` or `systemd-journal` |
| The system unit | The system's | Unless its user is dynamic, and the bus is dbus-daemon | Yes |
| The system unit | A user's | No | Yes |
"""

import os
import re
from typing import NamedTuple

import msgspec

_PATIENCE = 3.0
_SERVICE = re.compile(r"[A-Za-z0-9:_.@\\-]{1,247}\.service")
_USER_MANAGER = re.compile(r"user@([0-9]{1,10})\.service")
_FIELDS = ("MESSAGE", "MESSAGE_ID", "JOB_TYPE", "JOB_RESULT", "UNIT_RESULT")


class Service(NamedTuple):
    name: str  # such as nightly.service
    manager_uid: int | None = None  # the user whose own systemd runs it; None for the system's


def service_in(cgroups: str) -> Service | None:
    """The service that a /proc/PID/cgroup file names. A login session or a container is a scope, and no service."""
    groups = {parts[1]: parts[2] for line in cgroups.splitlines() if len(parts := line.split(":", 2)) == 3}
    # With version 1 of cgroups, systemd keeps a hierarchy of its own.
    return _service_at(groups.get("", "")) or _service_at(groups.get("name=systemd", ""))


def _service_at(path: str) -> Service | None:
    # systemd puts an underscore before a name that could be taken for one of the kernel's files.
    units = [name.removeprefix("_") for name in path.split("/") if name and not name.endswith(".slice")]
    manager_uid = None
    if units and (manager := _USER_MANAGER.fullmatch(units[0])):
        manager_uid = int(manager[1])
        del units[0]
    return Service(units[0], manager_uid) if units and _SERVICE.fullmatch(units[0]) else None


def properties(unit: Service | None, *names: str) -> dict[str, str]:
    """What `systemctl show` says of a unit of any type, or with None, of the system.

    The values of a property that is given several times are on lines of their own.
    """
    argv = ["systemctl", "show", f"--property={','.join(names)}"]
    if unit and unit.manager_uid is not None:
        if unit.manager_uid != os.getuid():
            return {}
        argv.append("--user")
    if unit:
        argv += ["--", unit.name]
    found: dict[str, str] = {}
    for line in _lines_of(argv):
        name, _, value = line.partition("=")
        found[name] = f"{found[name]}\n{value}" if name in found else value
    return found


def journal(service: Service, since: float, until: float) -> list[dict[str, str]]:
    """What systemd itself logged about a service, oldest first. The service's own output is left out."""
    if service.manager_uid is None:
        matches = [f"UNIT={service.name}", "_PID=1"]
    else:
        matches = [f"USER_UNIT={service.name}", f"_UID={service.manager_uid}"]
    options = ["--quiet", "--output=json", f"--output-fields={','.join(_FIELDS)}"]
    lines = _lines_of(["journalctl", *options, f"--since=@{since:.3f}", f"--until=@{until:.3f}", *matches])
    entries = [msgspec.json.decode(line) for line in lines]
    return [{name: entry[name] for name in _FIELDS if isinstance(entry.get(name), str)} for entry in entries]


def _lines_of(argv: list[str]) -> list[str]:
    # Every command that lists runs imports this module, and few ask systemd.
    import subprocess

    # With our NOTIFY_SOCKET, systemd's programs would report their own exit as this daemon's.
    variables = {
        "PATH": os.environ.get("PATH", os.defpath),
        "TZ": "UTC",
        "XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}"),
    }
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, env=variables, timeout=_PATIENCE, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.decode(errors="replace") for line in done.stdout.splitlines()]
