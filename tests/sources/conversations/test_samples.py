"""What real agents wrote, played through everything that reads it. A new dialect needs no other test.

A sample is a home folder below `samples/SOURCE/`, with two files of its own:

    served.json     the tokens that the model served, and those of side calls such as titles
    expected.json   the events of each transcript, each run's status and totals, and the alerts

`CREWWATCH_WRITE_EXPECTED=1 pytest` writes `expected.json` from what is read. Check it before you commit it.
"""

import json
import os
import shutil
import time
from contextlib import closing

import msgspec
import pytest

from crewwatch.core.model.facts import Now
from crewwatch.core.model.views import run_view
from crewwatch.history.reading import fold_all
from crewwatch.sources.conversations import events as e
from crewwatch.sources.registry import sources_for
from tests.support.conversations import SAMPLES

WRITE_EXPECTED = os.environ.get("CREWWATCH_WRITE_EXPECTED")
KINDS = ("input", "output", "cache_read", "cache_write")
ODD_VALUES = [None, True, -1, 1e300, "", "\ud800", [], [[]], [{}], {}, {"type": []}, "9" * 5000]


@pytest.fixture(params=sorted(SAMPLES.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def sample(request):
    return request.param


def source_of(sample, root=None):
    return sources_for([str(root or sample)])[sample.parent.name]


def transcripts_of(source):
    """By run and task: each transcript's records."""
    return {
        f"{listed.name} {task}": [
            record
            for path in source.transcripts(listed.key, task)
            for record in source.dialect.storage(path).records(path)
        ]
        for listed in source.listing()
        for task in sorted(read(source, listed.key)[0].tasks)
    }


def read(source, key, budget=2**24, *, restarts=False):
    """The run, and all that would be stored of it."""
    now = Now(time.time(), time.time())
    pieces = []
    cursor = None
    behind = True
    while behind:
        with closing(source.open(key, cursor)) as reader:
            pieces.append(reader.read(now, budget))
            while reader.behind and not (restarts and pieces[-1]):
                pieces.append(reader.read(now, budget))
            cursor = reader.cursor()
            behind = reader.behind
    return fold_all(key, pieces, now.wall), msgspec.msgpack.encode([pieces, cursor])


def runs_of(sample, **how):
    source = source_of(sample)
    now = Now(time.time(), time.time())
    views = [run_view(read(source, listed.key, **how)[0], now) for listed in source.listing()]
    return {
        view.run: {
            "status": view.status,
            "tokens": msgspec.to_builtins(view.tokens),
            "lower_bounds": view.lower_bounds,
            "tool_calls": sum(task.tool_calls for task in view.tasks),
        }
        for view in views
    }


def in_words(event):
    match event:
        case e.Answer():
            details = [*(call.name for call in event.calls), *["(continued)"] * event.continued]
        case e.Used():
            details = [event.tokens.total, *["(copied)"] * bool(event.copied_from)]
        case e.Result():
            details = ["(failed)"] * event.failed
        case e.Ended():
            details = [event.outcome]
        case _:
            details = []
    return " ".join(map(str, [type(event).__name__, *details]))


def events_of(sample):
    """One line for each record that means something."""
    source = source_of(sample)
    found = {}
    for name, records in transcripts_of(source).items():
        parsed = map(source.dialect.parser().parse, records)
        lines = [", ".join(in_words(it) for it in events or () if not isinstance(it, e.Noted)) for events in parsed]
        found[name] = list(filter(None, lines))
    return found


def test_it_gives_the_expected_events_totals_and_alerts(sample, cli):
    alerts = cli("backtest", "--since", "all", "--root", sample, "--json").json["alerts"]
    found = {
        "runs": runs_of(sample),
        "alerts": [f"{alert['severity']} {alert['rule']}" for alert in alerts],
        "events": events_of(sample),
    }
    if WRITE_EXPECTED:
        (sample / "expected.json").write_text(json.dumps(found, indent=1) + "\n")
    assert found == json.loads((sample / "expected.json").read_text())


def test_it_adds_up_to_what_the_model_served(sample, cli):
    served = json.loads((sample / "served.json").read_text())
    of_runs = {kind: sum(run["tokens"][kind] for run in runs_of(sample).values()) for kind in KINDS}
    assert cli("usage", "--since", "all", "--root", sample, "--json").json["total"]["tokens"] == of_runs
    for kind in KINDS:
        assert 0 <= of_runs[kind] - served["served"][kind] <= served["side"][kind], kind


def test_a_fork_read_by_itself_does_not_count_its_parents_past(sample):
    """The daemon reads a fork without ever opening a parent that ended before watching began."""
    for run, expected in runs_of(sample).items():
        source = source_of(sample)
        (key,) = (listed.key for listed in source.listing() if listed.name == run)
        usage = read(source, key)[0].usage
        assert {kind: getattr(usage, kind) for kind in KINDS} == expected["tokens"]


def test_restarts_in_the_middle_change_no_total(sample):
    def totals(runs):
        return {name: (run["tokens"], run["tool_calls"]) for name, run in runs.items()}

    assert totals(runs_of(sample, budget=1, restarts=True)) == totals(runs_of(sample))


def test_only_its_own_source_reads_it_and_leaves_no_trace(sample, tmp_path):
    home = shutil.copytree(sample, tmp_path / "dev")
    before = {path: path.stat().st_mtime_ns for path in home.rglob("*")}
    for source in sources_for([str(home)]).values():
        listing = list(source.listing())
        assert bool(listing) == (source.name == sample.parent.name)
        for listed in listing:
            assert read(source, listed.key)[0].reading.blind == {}
    assert {path: path.stat().st_mtime_ns for path in home.rglob("*")} == before


def test_show_quotes_the_prompt_and_each_call_once_and_nothing_stored_holds_them(sample, cli):
    source = source_of(sample)
    listed = next(iter(source.listing()))
    _, stored = read(source, listed.key)
    shown = cli("show", listed.name, "--root", sample, "--json").json
    commands = [call["command"] for call in shown["calls"]]
    assert shown["goal"]
    assert 0 < len(commands) <= sum(run["tool_calls"] for run in runs_of(sample).values())
    assert [text for text in (shown["goal"], *commands) if len(text) > 8 and text.encode() in stored] == []


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def test_a_value_of_any_type_in_any_field_raises_no_exception(sample):
    source = source_of(sample)
    parser = source.dialect.parser()
    tried = set()
    for records in transcripts_of(source).values():
        for row in map(json.loads, records):
            for holder, key in list(_places(row)):
                field = (key, tuple(holder) if isinstance(holder, dict) else len(holder))
                before = holder[key]
                for odd in () if field in tried else ODD_VALUES:
                    holder[key] = odd
                    msgspec.json.encode([parser, parser.parse(json.dumps(row).encode())])
                    list(source.dialect.quote(row))
                holder[key] = before
                tried.add(field)
    assert tried
