"""Writing a digest: its index, its errors, and the pages of runs that have them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from crewwatch.core.text import flat
from crewwatch.reports import errors
from crewwatch.reports.safe import OutputFolder, fenced, file_name, inline
from crewwatch.sources.digest import NONE, Digest, Json, RunPages


class WrittenDigest(NamedTuple):
    runs: int
    unreadable: dict[str, str]  # the reason for each
    summary: Json  # of the errors


def write(out: OutputFolder, scope: str, digest: Digest) -> WrittenDigest:
    rows = []
    all_errors: list[Json] = []
    unreadable = []
    for run in digest.runs:
        rows.append(run.row)
        all_errors += run.errors
        if run.unreadable:
            unreadable.append(run.unreadable)
        if run.pages:
            _write_pages(out, [file_name(name) for name in run.folder], run.pages)
    if digest.sorted_by:
        rows.sort(key=lambda row: _name_order(row[digest.sorted_by]))
    out.csv(digest.columns, ([row.get(column) for column in digest.columns] for row in rows), "index.csv")
    return WrittenDigest(len(rows), dict(unreadable), errors.write(out, scope, all_errors))


def _name_order(name: str) -> list[tuple[bool, bool, str]]:
    """Punctuation sorts before digits, and digits before letters. Case is ignored."""
    return [(char.isalpha(), char.isalnum(), char.lower()) for char in name]


def _write_pages(out: OutputFolder, parts: Sequence[str], pages: RunPages) -> None:
    data, reasoning, packets, details = pages
    name = inline(data["task"])
    out.json(data | {"dir": "/".join(parts) or "."}, *parts, "digest.json")
    out.blocks([f"# {name}", *_overview(data, reasoning, details)], *parts, "digest.md")
    blocks = [f"# Reasoning: {name}"]
    for row in data["turnRows"]:
        text = reasoning.get(row["turn"])
        blocks += [f"## Turn {row['turn']}", fenced(text) if text else "(no reasoning_content)"]
    out.blocks(blocks, *parts, "reasoning.md")
    legend = "What the model was sent (system, user) and what came back (assistant, reasoning, model)."
    blocks = [f"# Packets: {name}", legend if packets else "The database holds no packets that can be read."]
    for turn, by_role in packets.items():
        blocks.append(f"## Turn {turn}")
        for role, body in by_role.items():
            blocks += [f"### {role}://{turn}", fenced(body)]
    out.blocks(blocks, *parts, "packets.md")


def _overview(data: Json, reasoning: dict[int, str], details: dict[int, list[Json]]) -> Iterator[str]:
    rows = data["turnRows"]
    tokens = data["tokens"]
    counts = " ".join(f"{kind}={tokens.get(kind, '?')}" for kind in ("prompt", "completion", "cached"))
    reward = {1: "PASS", 0: "FAIL", None: NONE}[data["reward"]]
    cost = f"${data['cost']:.4f}" if data["cost"] or not tokens.get("prompt") else "?"
    wall = "?" if data["wallSeconds"] is None else f"{data['wallSeconds']}s"
    yield f"status={data['status']}  reward={reward}  turns={data['turns']}  cost={cost}  tokens={counts}  wall={wall}"
    if data["markers"]:
        yield f"markers: {', '.join(data['markers'])}"
    if "note" in data:
        yield f"**Note:** {data['note']}"
    updated = next((row for row in reversed(rows) if row["update"]), None)
    acted = next((row for row in reversed(rows) if row["emissions"]), None)
    actions = Counter(emission["action"] for row in rows for emission in row["emissions"])
    last = "none"
    if updated:
        last = (
            f"T{updated['turn']}, status {inline(updated['update']['status'])}: {inline(updated['update']['body'], 60)}"
        )
    yield "## Run shape"
    yield (
        f"- Last update: {last}\n- Last action: {'T' + str(acted['turn']) if acted else 'none'}\n"
        f"- Actions: {actions['set']} set, {actions['get']} get, {actions['search']} search"
    )
    if data["prompt"]:
        yield from ("## Prompt", fenced(flat(data["prompt"], 240)))
    yield "## Waterfall"
    yield fenced(
        "\n".join(line for row in rows for line in _turn(row, reasoning.get(row["turn"]), details[row["turn"]]))
    )
    yield "## Drill-down"
    yield "- digest.json: all of this as data\n- reasoning.md: each turn's reasoning\n- packets.md: each turn's packets"


def _turn(row: Json, reasoning: str | None, details: list[Json]) -> Iterator[str]:
    update = row["update"] or {}
    failed = f" ✗ {update['outcome']}" if update.get("state") == "failed" else ""
    yield f'T{row["turn"]}: {update.get("status") or NONE}  "{flat(update.get("body", "(no update)"), 80)}"{failed}'
    if reasoning:
        yield f"  ↳ reasoning: {flat(reasoning, 140)}"
    for emission, detail in zip(row["emissions"], details, strict=True):
        words = ["←", emission["action"], str(emission["targetPath"] or detail["slug"])]
        if emission["visibility"]:
            words.append(f"visibility={emission['visibility']}")
        words += [f'"{flat(str(detail[key]), 60)}"' for key in ("query", "command") if detail[key]]
        if emission["state"] == "failed":
            words.append("✗")
        if emission["outcome"]:
            words.append(f"[{emission['outcome']}]")
        yield f"  {flat(' '.join(words), 400)}"
    for error in row["errors"]:
        yield f"  ✗ error: {flat(error['body'], 100)}"
