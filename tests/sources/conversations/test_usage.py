"""Every reply is counted once, and priced only where a price is known."""

import json
import time

import msgspec
import pytest

from crewwatch.history.reading import from_files
from crewwatch.sources.registry import sources_for
from tests.support.conversations import COST, SAMPLES, ClaudeTalk, PiTalk, watch

KINDS = ("input", "output", "cache_read", "cache_write")


def read_all(*roots):
    """Each conversation under the roots, read with no daemon and no process."""
    return [
        from_files(source, listed.key, time.time()).run
        for source in sources_for([str(root) for root in roots]).values()
        for listed in source.listing()
    ]


def tokens_of(runs):
    return {kind: sum(getattr(run.usage, kind) for run in runs) for kind in KINDS}


def assert_counted_as_served(sample, runs):
    served = json.loads((sample / "served.json").read_text())
    counted = tokens_of(runs)
    for kind in KINDS:
        assert 0 <= counted[kind] - served["served"][kind] <= served["side"][kind], (sample, kind)


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_what_a_real_agent_wrote_adds_up_to_what_it_was_served(sample):
    runs = read_all(sample)
    assert {run.key.source for run in runs} == {sample.parent.name}
    assert_counted_as_served(sample, runs)


def test_claude_codes_own_cost_is_used_and_a_fork_does_not_inherit_it():
    runs = read_all(SAMPLES / "claude-code/forked")
    assert sorted(run.usage.cost for run in runs) == pytest.approx([0.0117848 - 0.007584, 0.007584])
    assert {(run.usage.basis, run.status) for run in runs} == {("reported", "completed")}


@pytest.mark.parametrize("agent", ["claude-code", "pi"])
def test_a_fork_whose_parent_is_gone_counts_the_replies_that_it_copied(agent):
    sample = SAMPLES / agent / "forked"
    fork = max(sample.rglob("*.jsonl"), key=lambda path: path.stat().st_size)
    assert_counted_as_served(sample, read_all(fork))


def test_a_reply_whose_output_count_grows_is_counted_at_its_highest_across_a_restart(night):
    job = ClaudeTalk(night).work(0)
    for output in (1, 5, 90):
        job.message("assistant", [], {"id": "msg_1", "usage": {"input_tokens": 10, "output_tokens": output}})
        night.wait(5)
        night.stop()
    night.wait(2)
    assert (night.view(job).tokens.input, night.view(job).tokens.output) == (10, 90)


def test_the_agents_bill_replaces_the_estimate(night):
    talk = ClaudeTalk(night, attended=True).work()
    night.wait(5)
    assert (night.view(talk).cost, night.view(talk).cost_basis) == (pytest.approx(2 * COST), "estimated")
    talk.write(type="cost-state", modelUsage={talk.model: {"costUSD": 40, "inputTokens": 4340}})
    night.wait(5)
    assert (night.view(talk).cost, night.view(talk).cost_basis) == (40, "reported")
    assert night.cost_today() == pytest.approx(40)
    assert night.told() == []


def test_a_bill_is_shared_among_subagents_by_their_tokens(night):
    job = ClaudeTalk(night).work(1)
    job.delegate("helper").work(3)
    night.wait(6)
    job.write(type="cost-state", modelUsage={job.model: {"costUSD": 8, "inputTokens": 10_000}})
    night.wait(5)
    assert [(task.cost, task.cost_basis) for task in night.view(job).tasks] == [(2, "reported"), (6, "reported")]


def test_a_model_with_no_price_costs_an_unknown_amount_and_the_token_limit_guards_it(night):
    watch(night, "[rules.spend]\ntokens = 5000")
    job = PiTalk(night)
    job.model = ""
    job.work(3)
    night.wait(5)
    view = night.view(job)
    assert (view.cost, view.cost_basis, msgspec.to_builtins(view.tokens)) == (None, "unknown", job.tokens)
    assert night.told() == [("medium", "spend", None)]


def test_every_recorded_drill_adds_up_to_what_was_served(corpus):
    # These leave no row for some replies, or no transcript at all.
    unrecorded = {"claude-code/empty-answer", "claude-code/unrecorded", "codex/unrecorded"}
    samples = [path.parent for path in (corpus / "data/agents").glob("*/*/served.json")]
    assert len(samples) > 80
    for sample in samples:
        if f"{sample.parent.name}/{sample.name}" not in unrecorded:
            folders = [path.parent for name in ("projects", "sessions") for path in sample.rglob(name)]
            assert_counted_as_served(sample, read_all(*folders))


def test_real_transcripts_of_many_versions_add_up_exactly(corpus, transcripts):
    expected = json.loads((corpus / "data/transcripts/expected.json").read_text())
    runs = read_all(transcripts)
    for source, agent in {"claude-code": "claude", "codex": "codex", "pi": "pi"}.items():
        assert tokens_of([run for run in runs if run.key.source == source]) == expected["totals"][agent]
    assert [run.reading.blind for run in runs if run.reading.blind] == []
