"""Reports on recordings of the real pi-crew, against its own analyzer and the truth."""

import gzip
import json
import subprocess
import sys
from typing import NamedTuple

import pytest

# The analyzer's names for what crewwatch calls otherwise.
RENAMED = {"workflow": "run_problem", "task": "task_failed", "deliverable_warning": "run_problem"}


class Recording(NamedTuple):
    name: str
    truth: dict
    analyzer: dict
    options: list


@pytest.fixture(scope="module")
def recordings(corpus, tmp_path_factory):
    found = []
    for source in sorted((corpus / "data/recordings").iterdir()):
        home = tmp_path_factory.mktemp(source.name)
        subprocess.run([sys.executable, "-B", corpus / "tools/play.py", source, home, "--final"], check=True)
        (home / "samples").write_bytes(gzip.decompress((source / "resources.jsonl.gz").read_bytes()))
        known = (json.loads((source / name).read_text()) for name in ("truth.json", "analyzer.json"))
        found.append(Recording(source.name, *known, ["--root", home / "project", "--resources", home / "samples"]))
    assert found
    return found


def keys(value, path=""):
    """Every key at any depth, but not those that are data."""
    if isinstance(value, dict) and not path.endswith(("typeCounts", "modelBreakdown")):
        return {found for key, item in value.items() for found in {f"{path}/{key}", *keys(item, f"{path}/{key}")}}
    return {found for item in value for found in keys(item, path)} if isinstance(value, list) else set()


def test_usage_counts_what_was_served(recordings, cli):
    for name, truth, _, options in recordings:
        total = cli("usage", "--json", "--since", "all", *options[:2]).json["total"]
        report = cli("report", "latest", *options, "--json").json
        counted = [total["tokens"][kind] for kind in ("input", "output", "cache_read")]
        served = [sum(each[kind] for each in truth["served"].values()) for kind in ("input", "output", "cacheRead")]
        assert counted == served, name
        assert (total["cost"] or 0) == pytest.approx(report["summary"]["totalCost"] or 0), name


def test_reports_agree_with_the_truth_and_the_analyzer(recordings, cli):
    ours, theirs = set(), set()
    for name, truth, analyzer, options in recordings:
        report = cli("report", "latest", *options, "--json", "--profile", "upstream").json
        ours = ours | keys(report)
        theirs = theirs | keys(analyzer)
        tasks = {task["taskId"]: task for task in report["subagents"]}
        for task, served in truth["served"].items():
            kinds = ("input", "output", "cacheRead")
            assert [tasks[task]["usage"][kind] for kind in kinds] == [served[kind] for kind in kinds], (name, task)

        found = {(item["category"], item["subagent"]) for item in report["anomalies"]}
        for finding in truth["analyzer_findings"]:
            category, task = finding["finding"].split(":")
            if finding["verdict"] in {"true", "false"}:
                present = (RENAMED.get(category, category), task) in found
                assert present == (finding["verdict"] == "true"), (name, finding)

        if not truth["injected"]:
            for key in ("totalTokens", "totalCost", "wallMs"):
                assert report["summary"][key] == pytest.approx(analyzer["summary"][key]), (name, key)
            for expected in analyzer["subagents"]:
                task = tasks[expected["taskId"]]
                assert task["timeline"]["phases"] == expected["timeline"]["phases"], name
                assert (task["tools"], task["spawnCount"]) == (expected["tools"], expected["spawnCount"]), name
    assert theirs - ours == set()
