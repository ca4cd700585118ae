"""The part of a report's data that is about CPU and memory."""

import math

from crewwatch.core.model.facts import Proc
from crewwatch.core.model.task import Task
from crewwatch.history.observers import Resources, Sighting
from crewwatch.sources.digest import Json

_TRAJECTORY_POINTS = 80


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


def resources_of_task(task: Task, resources: Resources) -> Json:
    rss = task.tree.rss_stats
    cpu = task.tree.cpu_stats
    points = resources.series[task.id].points if task.id in resources.series else []
    stride = max(1, math.ceil(len(points) / _TRAJECTORY_POINTS))
    pid = task.worker.pid if task.worker else None
    own = (process.last for process in resources.processes.values() if process.last.task == task.id)
    return {
        "taskId": task.id,
        "pid": pid,
        "samples": rss.count,
        "peakRssBytes": round(rss.peak),
        "peakCpuPct": round(cpu.peak, 1),
        "p95RssBytes": round(rss.p95),
        "p95CpuPct": round(cpu.p95, 1),
        "avgRssBytes": round(rss.mean),
        "avgCpuPct": round(cpu.mean, 1),
        "cpuSeconds": round(task.tree.cpu_seconds, 2),
        "attributed": rss.count > 0,
        "descendantPids": [proc.pid for proc in own if proc.role == "child"],
        "trajectory": [
            {
                "ts": milliseconds(at),
                "pid": pid,
                "rssBytes": size,
                "cpuPct": round(pct, 1),
                "isDescendant": False,
                "firstSample": index == 0,
            }
            for index, (at, size, pct) in enumerate(points[::stride])
        ],
    }


def resources_of_run(resources: Resources, per_task: list[Json]) -> Json | None:
    if not (resources.first and resources.last):
        return None
    processes = resources.processes.values()
    return {
        "sampleCount": resources.count,
        "peakRssBytes": round(max(process.rss.peak for process in processes)),
        "peakCpuPct": round(max(process.cpu.peak for process in processes), 1),
        "rssGrowthBytes": sum(process.last.rss - process.first.rss for process in processes),
        "spanMs": milliseconds(resources.last.at - resources.first.at),
        "byPid": [
            {
                "pid": process.last.pid,
                "label": _label(process.last),
                "name": process.last.name,
                "taskId": process.last.task or None,
                "peakRss": round(process.rss.peak),
                "p95Rss": round(process.rss.p95),
                "avgRss": round(process.rss.mean),
                "peakCpu": round(process.cpu.peak, 1),
                "p95Cpu": round(process.cpu.p95, 1),
                "avgCpu": round(process.cpu.mean, 1),
                "firstRss": process.first.rss,
                "lastRss": process.last.rss,
            }
            for process in processes
        ],
        "perSubagent": per_task,
        "firstSample": _sample(resources.first, is_first=True),
        "lastSample": _sample(resources.last, is_first=False),
    }


def _label(proc: Proc) -> str:
    return "root" if proc.role == "leader" else "child"


def _sample(sighting: Sighting, *, is_first: bool) -> Json:
    proc = sighting.proc
    return {
        "ts": milliseconds(sighting.at),
        "pid": proc.pid,
        "ppid": proc.ppid,
        "label": _label(proc),
        "rssBytes": proc.rss,
        "heapBytes": None,
        "cpuPct": round(sighting.cpu, 1),
        "firstSample": is_first,
    }
