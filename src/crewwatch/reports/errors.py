"""Errors grouped by signature across runs, for every source."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from crewwatch.core.patterns import signature
from crewwatch.core.units import plural
from crewwatch.reports.safe import OutputFolder, fenced, inline, table
from crewwatch.sources.digest import NONE, Json


class _Signature(NamedTuple):
    outcome: str
    source_pattern: str
    text: str


def _who(error: Json) -> str:
    return "/".join(filter(None, (error["run"]["task"], error["run"]["alias"])))


def summarise(errors: list[Json]) -> Json:
    """The most common first. Errors that differ only in numbers or ids are one group, shown by its first."""
    groups: dict[_Signature, list[Json]] = {}
    for error in errors:
        outcome, pattern, body = error["bodySig"].split(" :: ", 2)
        groups.setdefault(_Signature(outcome, pattern, signature(body)), []).append(error)
    commonest_first = sorted(groups, key=lambda key: -len(groups[key]))
    soft = sum(error["soft"] for error in errors)
    return {
        "total": len(errors),
        "strikes": len(errors) - soft,
        "soft": soft,
        "byOutcome": dict(Counter(error["outcome"] or NONE for error in errors).most_common()),
        "byTask": dict(Counter(error["run"]["task"] for error in errors).most_common()),
        "topSignatures": [_group(key, groups[key]) for key in commonest_first],
    }


def _group(key: _Signature, errors: list[Json]) -> Json:
    first = errors[0]
    return {
        "sig": first["bodySig"],
        "count": len(errors),
        "outcome": first["outcome"],
        "sourcePathPattern": None if key.source_pattern == NONE else key.source_pattern,
        "turns": sorted({error["turn"] for error in errors} - {None}),
        "tasks": sorted({error["run"]["task"] for error in errors}),
        "exemplar": first,
    }


def write(out: OutputFolder, scope: str, errors: list[Json]) -> Json:
    """errors.json and errors.md. Returns the summary."""
    summary = summarise(errors)
    out.json({"scope": scope, "summary": summary, "errors": errors}, "errors.json")
    out.blocks([f"# Errors: {inline(scope)}", *_page(summary, errors)], "errors.md")
    return summary


def _ranges(numbers: list[int]) -> str:
    """Sorted numbers as, for example, `1-3, 7`."""
    stretches: list[list[int]] = []
    for number in numbers:
        if stretches and stretches[-1][-1] == number - 1:
            stretches[-1].append(number)
        else:
            stretches.append([number])
    return ", ".join(f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in stretches)


def _page(summary: Json, errors: list[Json]) -> Iterator[str]:
    if not errors:
        yield "No errors recorded."
        return
    yield f"{plural(summary['total'], 'error')}: {summary['strikes']} hard, {summary['soft']} soft."
    yield "## Top signatures"
    for group in summary["topSignatures"]:
        example = group["exemplar"]
        yield f"### {plural(group['count'], 'time')}: {inline(example['body'] or group['outcome'] or NONE, 80)}"
        facts = {
            "Outcome": group["outcome"],
            "Source": group["sourcePathPattern"],
            "Turns": _ranges(group["turns"]),
            "Tasks": ", ".join(group["tasks"]),
            "Example": _who(example),
        }
        yield "\n".join(f"- {name}: {inline(value)}" for name, value in facts.items() if value)
        yield fenced(example["body"])
        if (source := example["sourceAction"]) and source["body"] != example["body"]:
            yield from ("Its source:", fenced(source["body"]))
    yield from ("## Counts by outcome", table(["Outcome", "Count"], summary["byOutcome"].items()))
    yield from ("## Counts by task", table(["Task", "Count"], summary["byTask"].items()))
    yield "## Chronological"
    for who, own in groupby(errors, _who):
        yield f"### {inline(who)}"
        rows = [
            [
                NONE if e["turn"] is None else e["turn"],
                e["outcome"] or NONE,
                "soft" if e["soft"] else "strike",
                e["sourcePath"] or NONE,
                e["body"],
            ]
            for e in own
        ]
        yield table(["Turn", "Outcome", "Kind", "Source", "Error"], rows)
