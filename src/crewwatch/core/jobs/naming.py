"""Which job a headless run belongs to."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec import Struct

from crewwatch.core.model.facts import NO_DUTIES, Duties, JobKey, Place, Schedule
from crewwatch.core.text import encodable, label

# These services start unrelated work, and some hand it their own environment. `systemd-run` names each run anew.
_NOT_ONE_JOB = re.compile(
    r"(ana|f|d)?crond?|cronie|atd|sshd?|dropbear|tailscaled|user|(\w+-)?getty|autovt|tmux|screen|code-server"
    r"|docker|containerd|podman|k3s(-agent)?|kubelet|supervisord?|pm2-.*|nomad|slurmd|rc-local|cloud-final"
    r"|actions\.runner\..*|(gitlab|github|gitea|forgejo|act|drone|circleci)[-_]runner.*|jenkins.*|vsts\.agent\..*"
    r"|(buildkite|woodpecker|teamcity|hosted-compute)-agent"
    r"|app-.*|dbus.*|gnome-terminal-server|run-[a-z][0-9a-f]+(-i\d+)?"
)


class DeclaredJob(Struct, frozen=True):
    """One `[jobs.NAME]`. A run belongs to it if it matches every selector that is set."""

    name: str
    folder: str = ""
    unit: str = ""
    source: str = ""
    schedule: Schedule | None = None
    grace: float | None = None
    duties: Duties = NO_DUTIES

    def selects(self, place: Place) -> bool:
        if self.source not in {"", place.source}:
            return False
        if self.unit and not fnmatchcase(place.unit, self.unit) and place.unit != self.unit:
            return False
        return not self.folder or is_within(self.folder, place)

    @property
    def precision(self) -> tuple[bool, int, bool]:
        """Of the jobs that select a run, the most precise one gets it."""
        return bool(self.unit), len(self.folder), bool(self.source)


def job_at(place: Place, project: str | None, declared: Iterable[DeclaredJob]) -> JobKey:
    """The job that is declared for a headless run; else that of its service; else of its user, agent and project."""
    selecting = [job for job in declared if job.selects(place)]
    if selecting:
        return JobKey(max(selecting, key=lambda job: job.precision).name, is_declared=True)
    if place.is_own_unit and _is_one_job(place.unit):
        return JobKey(label(place.unit.removesuffix(".service")), place.user, unit=place.unit)
    folder = place.repository or place.folder or place.root
    return JobKey(project or place.source, place.user, place.source, encodable(folder))


def _is_one_job(unit: str) -> bool:
    return not _NOT_ONE_JOB.fullmatch(unit.removesuffix(".service").partition("@")[0])


def is_within(pattern: str, place: Place) -> bool:
    return holds(pattern, place.root) or holds(pattern, place.folder) or holds(pattern, place.repository)


def holds(pattern: str, path: str) -> bool:
    """A folder's name may contain `[` or `*`, so the pattern is also tried as plain text."""
    return bool(path) and (fnmatchcase(f"{path}/", f"{pattern}/*") or f"{path}/".startswith(f"{pattern}/"))
