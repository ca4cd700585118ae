"""pi-crew's entry in the registry. Its heavier modules are imported when they are needed."""

from crewwatch.sources.base import (
    Digested,
    DigestRequest,
    EvidenceRequest,
    Excerpts,
    Framework,
    Memory,
    Source,
    Watcher,
)
from crewwatch.sources.pi_crew import paths, rules


def _source(memory: Memory, watcher: Watcher) -> Source:
    from crewwatch.sources.pi_crew.source import PiCrew

    return PiCrew(memory, watcher)


def _evidence(request: EvidenceRequest) -> Excerpts:
    from crewwatch.sources.pi_crew.evidence import read_evidence

    return read_evidence(request)


def _digest(request: DigestRequest) -> Digested | None:
    from crewwatch.sources.task_digest import write_digest

    return write_digest(request, status_file="manifest.json")


FRAMEWORK = Framework(
    name=paths.NAME,
    source=_source,
    judging=rules.JUDGING,
    places="a pi-crew project or its .crew folder",
    digest=_digest,
    reads_in_order=False,
    evidence=_evidence,
    run_at=paths.run_at,
    roots_in=paths.crew_roots,
    project_roots=paths.project_roots,
    samples_file=paths.SAMPLES_FILE,
    upstream_limits=rules.UPSTREAM,
    upstream_names={
        "workflow.phase_guard_blocked": "phase_guard_blocked",
        "run.deliverable_warning": "deliverable_warning",
    },
    process_names=("pi",),
    permission_note="A chmod does not last, because pi-crew replaces its files.",
)
