"""A cache of runs' manifests, so that a manifest is parsed only when it has changed."""

from collections import Counter, OrderedDict
from typing import NamedTuple

from crewwatch.sources.io.files import Stamp, read_whole, stamp_of
from crewwatch.sources.pi_crew.documents import MAX_DOCUMENT, Manifest, parse_manifest
from crewwatch.system import fs

STAT_TTL = 0.25
_MAX_ENTRIES = 256


def text_stamp(stamp: tuple[object, ...] | None) -> str:
    return ":".join(map(str, stamp or ()))


class Cached(NamedTuple):
    manifest: Manifest
    stamp: Stamp
    checked_t: float

    @property
    def written_at(self) -> float:
        return self.stamp.written_at


class ManifestCache:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._manifests: OrderedDict[str, Cached] = OrderedDict()

    def manifest(self, run_folder: str, t: float, *, force: bool = False, known: Cached | None = None) -> Cached:
        """The file is looked at no more than once in `STAT_TTL` seconds, unless forced. Raises OSError.

        `known` is the caller's last answer, which serves when more runs are open than the cache holds.
        """
        cached = self._manifests.get(run_folder) or known
        if cached and not force and t - cached.checked_t < STAT_TTL:
            return cached
        self._manifests.pop(run_folder, None)
        stamp = self.stamp(run_folder)
        if cached and cached.stamp == stamp:
            manifest = cached.manifest
        else:
            self.counts["parses"] += 1
            manifest = parse_manifest(read_whole(f"{run_folder}/manifest.json", MAX_DOCUMENT))
        cached = Cached(manifest, stamp, t)
        self._manifests[run_folder] = cached
        if len(self._manifests) > _MAX_ENTRIES:
            self._manifests.popitem(last=False)
        return cached

    def stamp(self, run_folder: str) -> Stamp:
        self.counts["stats"] += 1
        return stamp_of(fs.lstat(f"{run_folder}/manifest.json"))
