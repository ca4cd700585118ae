"""Every reply is counted once, and priced only where a price is known."""

import json
import time

import msgspec
import pytest

from crewwatch.history.reading import from_files
from crewwatch.sources.registry import sources_for
from tests.support.conversations import COST, SAMPLES, ClaudeTalk, CodexTalk, PiTalk, watch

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


def cost_of(night):
    (run,) = read_all(night.folder / "dev")
    return run.usage.cost


def claude_reply(talk, model, **usage):
    usage = {"input_tokens": 100_000, "output_tokens": 0} | usage
    talk.message("assistant", [], {"id": f"msg_{talk.new_call()}", "model": model, "usage": usage})


@pytest.mark.parametrize(
    "bill",
    [
        {"us.anthropic.claude-opus-4-8": (3, 200_000)},
        {"arn:aws:bedrock:eu-west-1:1:application-inference-profile/x": (2.5, 200_000), "haiku": (0.5, 900)},
        {"claude-opus-4-8": (1, 100_000), "opus": (2, 100_000)},
        {"claude-opus-4-8": (1, 100_000), "claude-opus-4-8[1m]": (2, 100_000)},
    ],
)
def test_a_bill_replaces_the_estimate_whatever_it_calls_the_model(night, bill):
    talk = ClaudeTalk(night, started=False).work(0)
    for _ in range(2):
        claude_reply(talk, "claude-opus-4-8")
    models = {name: {"costUSD": cost, "inputTokens": tokens} for name, (cost, tokens) in bill.items()}
    talk.write(type="cost-state", modelUsage=models)
    assert cost_of(night) == pytest.approx(3)


def test_claude_codes_fast_mode_advisor_and_searches_are_priced(night):
    talk = ClaudeTalk(night, started=False).work(0)
    own = {"type": "message", "input_tokens": 100_000}
    advice = {"type": "advisor_message", "model": "claude-opus-5", "input_tokens": 40_000}
    searches = {"web_search_requests": 3}
    claude_reply(talk, "claude-opus-5", speed="fast", iterations=[own, advice], server_tool_use=searches)
    assert cost_of(night) == pytest.approx(1 + 0.2 + 0.03)


def test_codexs_tier_and_searches_are_priced(night):
    talk = CodexTalk(night, started=False).work(0)
    for tier in ("priority", None):
        talk.row("event_msg", type="thread_settings_applied", thread_settings={"service_tier": tier})
        for action in ("search", "open_page"):
            talk.row("response_item", type="web_search_call", action={"type": action})
        talk.row("token_usage_record", response_id=talk.new_call(), model="gpt-5.5", usage={"input_tokens": 100_000})
    assert cost_of(night) == pytest.approx(1.25 + 0.5 + 0.02)


def test_the_counter_for_metrics_follows_bills_and_never_falls(night):
    talk = ClaudeTalk(night, attended=True)
    counted = []
    for cost, replies in ((5, 1), (5 + COST / 4, 2)):
        talk.work(1)
        talk.write(type="cost-state", modelUsage={talk.model: {"costUSD": cost, "inputTokens": replies * 2170}})
        night.wait(5)
        counted.append(night.monitor.engine.host.usage.cost)
    talk.work(1)
    night.wait(5)
    assert counted == pytest.approx([5, 5 + COST])
    assert night.monitor.engine.host.usage.cost == pytest.approx(night.cost_today())
