"""Whether a person would hear of trouble."""

import os
import pwd
import time
from collections.abc import Iterator
from pathlib import Path

from crewwatch.config import Settings
from crewwatch.config.loader import user_config
from crewwatch.core.model.facts import Silence
from crewwatch.core.units import duration
from crewwatch.queries import jobs
from crewwatch.sources.base import Check
from crewwatch.store.marks import readable_marks
from crewwatch.system.users import user_name
from crewwatch.usage.ledger import Ledger

LINGERING = Path("/var/lib/systemd/linger")
SYSTEM_UNIT = Path("/etc/systemd/system/crewwatch.service")
_DYNAMIC_USERS = range(61184, 65520)
_THIS_HOST = frozenset({"localhost", "127.0.0.1", "::1"})
_JOBS_LOOK_BACK = 35 * 86400.0


def paging_checks(settings: Settings, folder: Path) -> Iterator[Check]:
    yield _pages(settings)
    yield from _silences(folder)
    yield _host_death(settings)
    yield from _lingering()
    yield from _system_user()
    yield from _declared_jobs(settings, folder)


def _pages(settings: Settings) -> Check:
    outputs = {
        "[notify]": settings.notify.urls,
        "Alertmanager": settings.alertmanager.url or settings.alertmanager.urls,
        "the hook": settings.hook.command,
        "the broker, where a subscriber must pass them on": settings.mqtt.url,
    }
    if names := [name for name, is_set in outputs.items() if is_set]:
        return Check("pages", "ok", f"they go to {' and '.join(names)}")
    fix = "Set urls under [notify], reload the daemon, and run `crewwatch doctor --send-test`."
    return Check("pages", "warn", "no output can reach a person, so alerts are only logged", fix)


def _silences(folder: Path) -> Iterator[Check]:
    wall = time.time()
    for silence in readable_marks(folder, wall).in_force(wall):
        if silence == Silence(silence.id, silence.until, comment=silence.comment):
            detail = f"every alert is silenced for {duration(round(silence.until - wall))}"
            yield Check("pages", "warn", detail, f"crewwatch silence --remove {silence.id}")


def _host_death(settings: Settings) -> Check:
    broker = settings.mqtt.url
    if settings.heartbeat.url:
        return Check("host", "ok", "if it dies, the heartbeat stops")
    if broker and broker.host not in {*_THIS_HOST, os.uname().nodename}:
        return Check("host", "ok", "if it dies, a subscriber on another machine can report that")
    why = ", since the broker would die with it" if broker else ""
    fix = "Set url under [heartbeat], or use a broker and a subscriber on another machine."
    return Check("host", "warn", f"nothing would report this host's own death{why}", fix)


def _lingering() -> Iterator[Check]:
    if not os.path.exists(user_config().parents[1] / "systemd/user/crewwatch.service"):
        return
    user = user_name(os.getuid())
    if os.path.exists(LINGERING / user):
        yield Check("lingering", "ok", "the daemon starts at boot, and goes on after you log out")
    else:
        detail = "it is off, so the daemon stops when you log out"
        yield Check("lingering", "warn", detail, f"sudo loginctl enable-linger {user}")


def _system_user() -> Iterator[Check]:
    if not os.path.exists(SYSTEM_UNIT):
        return
    try:
        is_real = pwd.getpwnam("crewwatch").pw_uid not in _DYNAMIC_USERS
    except KeyError:
        is_real = False
    if not is_real:
        detail = "there is no user crewwatch, so the daemon cannot ask systemd about timers and services"
        yield Check("system unit", "warn", detail, "Run `sudo crewwatch install --system`, and restart the daemon.")


def _declared_jobs(settings: Settings, folder: Path) -> Iterator[Check]:
    if not settings.jobs:
        return
    ledger = Ledger(settings=settings, state=folder, only_given=False, progress=iter, warn=lambda _: None)
    found, _ = jobs.on_host(ledger, _JOBS_LOOK_BACK)
    last_runs = {job.job: job.last_run_at for job in found if job.declared}
    for job in settings.jobs:
        if last_run_at := last_runs.get(job.name):
            yield Check("job", "ok", f"{job.name} last ran at {last_run_at}")
        else:
            detail = f"{job.name} matches no run of the last {duration(_JOBS_LOOK_BACK)}"
            fix = f"Unless it is new, compare [jobs.{job.name}] with `crewwatch jobs --since all`."
            yield Check("job", "warn", detail, fix)
