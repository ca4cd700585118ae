"""What a path means to pi-crew: a crew root, a project or a run."""

import os
import re

from crewwatch.core.model.facts import RunKey
from crewwatch.system import fs

NAME = "pi-crew"
MANIFEST = "manifest.json"
SAMPLES_FILE = "resources.jsonl"
# The id of a run or a task.
ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
_RUN_FOLDER = re.compile(rf"(?P<root>/.*)/state/runs/(?P<run>{ID.pattern})/?", re.DOTALL)


def crew_roots(path: str) -> list[str]:
    """The crew roots that a path may mean: itself, or those of a project."""
    if path.endswith(("/.crew", "/.pi/teams")):
        return [path]
    return [path, f"{path}/.crew", f"{path}/.pi/teams"]


def project_roots(folder: str) -> list[str]:
    """The crew roots that exist in a project's folder."""
    return [fs.realpath(root) for root in crew_roots(folder) if fs.isdir(f"{root}/state/runs")]


def project_folder(root: str) -> str:
    """Empty for a user's own root, which holds the runs of many projects."""
    if "/.pi/agent/extensions/" in root:
        return ""
    return root.removesuffix("/.crew").removesuffix("/.pi/teams")


def run_folder(key: RunKey) -> str:
    return f"{key.root}/state/runs/{key.run}"


def key_of(folder: object) -> RunKey | None:
    """The run that a state folder's path names."""
    match = _RUN_FOLDER.fullmatch(folder) if isinstance(folder, str) and "\0" not in folder else None
    return RunKey(NAME, fs.realpath(match["root"]), match["run"]) if match else None


def run_at(path: str) -> RunKey | None:
    """The run that a path names: its folder, a file in it, or its artifacts."""
    real = fs.realpath(path)
    if not fs.exists(real):
        return None
    folder = real if fs.isdir(real) else os.path.dirname(real)
    parent, name = os.path.split(folder)
    if parent.endswith("/artifacts"):
        return key_of(f"{os.path.dirname(parent)}/state/runs/{name}")
    return key_of(folder)
