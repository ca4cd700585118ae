"""`crewwatch usage` beside ccusage, on real transcripts, and how quickly commands answer a second time."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
from typing import NamedTuple

from benchmarks.measure import show
from tests.support.programs import CREWWATCH

_PEER = "ccusage@20.0.24"
_ROUNDS = 7
_ROUNDS_ON_MUCH = 3
_DATA = ("transcripts", "unattended")
_COPIES = 10
# A copy needs ids of its own, or it would rightly be counted once. These are the places where a digit is put:
# at the end of a UUID, and in the id of a reply, a request, a subagent's file or a row of pi's.
_IN_AN_ID = re.compile(rb'(-[0-9a-f]{4}-[0-9a-f]{11})[0-9a-f]|("(?:msg|req|resp)_|agent-|"type":"message","id":")')


class _Use(NamedTuple):
    cpu: float
    wall: float
    memory: float


def beside_ccusage(folder, options):
    archives = {name: options.corpus / f"data/{name}/home.tar.xz" for name in _DATA} if options.corpus else {}
    if not archives or not all(path.exists() for path in archives.values()) or not shutil.which("npm"):
        print("  skipped: it needs npm, and --corpus with data/transcripts and data/unattended")
        return
    subprocess.run(["npm", "install", "--silent", "--prefix", folder / "peer", _PEER], check=True)
    for name in _DATA:
        with tarfile.open(archives[name]) as packed:
            packed.extractall(folder / name, filter="data")
        ours, peer = _compare(folder, name, _ROUNDS, keep_state=False)
        show("ratio of CPU", ours.cpu / peer.cpu, most=1)
        show("ratio of time", ours.wall / peer.wall, most=1)
        show("ratio of memory", ours.memory / peer.memory)
    _again(folder, "transcripts")

    _multiply(folder / "transcripts", folder / "tenfold")
    ours, peer = _compare(folder, "tenfold", _ROUNDS_ON_MUCH, keep_state=True)
    show("ratio of CPU", ours.cpu / peer.cpu)
    show("ratio of time", ours.wall / peer.wall)


def _environment(home):
    """Programs see only the transcripts, and never the home of whoever runs this."""
    return {"PATH": os.environ["PATH"], "HOME": str(home), "CREWWATCH_WATCH_DISCOVER": "false"}


def _compare(folder, name, count, *, keep_state):
    home = folder / name
    state = folder / f"{name}-state"
    ours = [*CREWWATCH, "usage", "--since", "all", "--root", home, "--state-dir", state]
    peer = [folder / "peer/node_modules/.bin/ccusage", "daily", "--offline"]
    env = _environment(home)
    counted = sum(_json([*ours, "--json"], env)["total"]["tokens"].values())
    show(f"{name}: tokens, crewwatch", counted)
    show(f"{name}: tokens, ccusage", _json([*peer, "--json"], env)["totals"]["totalTokens"])
    rounds = []
    for _ in range(count):
        if not keep_state:
            shutil.rmtree(state)
        rounds.append((_meter(ours, env, folder), _meter(peer, env, folder)))
    medians = [_Use(*map(statistics.median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)]
    for who, use in zip(("crewwatch again" if keep_state else "crewwatch", "ccusage"), medians, strict=True):
        show(f"{name}: {who}, CPU", use.cpu, "s")
        show(f"{name}: {who}, time", use.wall, "s")
        show(f"{name}: {who}, memory", use.memory, "MB")
    return medians


def _again(folder, name):
    """The usage store is up to date, so this is mostly start-up."""
    state = ["--state-dir", folder / f"{name}-state"]
    history = ["--since", "all", "--root", folder / name, *state]
    commands = {
        "Python, importing msgspec": [sys.executable, "-c", "import msgspec"],
        "status": [*CREWWATCH, "status", *state],
        "jobs, a second time": [*CREWWATCH, "jobs", *history],
        "usage, a second time": [*CREWWATCH, "usage", *history],
    }
    env = _environment(folder / name)
    rounds = [[_meter(argv, env, folder).wall for argv in commands.values()] for _ in range(2 * _ROUNDS + 1)]
    for what, times in zip(commands, zip(*rounds, strict=True), strict=True):
        show(what, statistics.median(times), "s", None if what.startswith("Python") else 0.2)


def _json(argv, env):
    return json.loads(subprocess.run(argv, env=env, capture_output=True, check=True).stdout)


def _meter(argv, env, folder):
    """GNU time starts the program, since a child of this process would inherit our peak memory."""
    figures = folder / "figures"
    subprocess.run(["time", "-o", figures, "-f", "%U %S %e %M", *argv], env=env, stdout=subprocess.DEVNULL, check=True)
    user, system, wall, kibibytes = map(float, figures.read_text().split())
    return _Use(user + system, wall, kibibytes * 1024 / 1e6)


def _multiply(home, target):
    for path in (path for path in home.rglob("*") if path.is_file()):
        name, content = _pieces(bytes(path.relative_to(home))), _pieces(path.read_bytes())
        for number in range(_COPIES):
            digit = b"%d" % number
            copy = target / os.fsdecode(digit.join(name))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(digit.join(content))


def _pieces(text):
    return _IN_AN_ID.sub(rb"\1\2\0", text).split(b"\0")
