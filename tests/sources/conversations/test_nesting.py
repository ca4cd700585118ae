"""Agents that start agents, each with a conversation of its own."""

import pytest

from tests.support.conversations import ClaudeTalk, CodexTalk, watch


def start_below(night, parent, kind=ClaudeTalk):
    """Through a shell, as a hook or a command does."""
    shell = night.proc.spawn("sh", parent.process, {"HOME": parent.home}, rss=1e6)
    child = kind(night)
    child.process.ppid = shell.pid
    night.proc.advance(0)
    return child


def storms(night):
    return [(message.severity, message.run) for _, message in night.of("spawn_storm")]


@pytest.mark.parametrize(("depth", "is_storm"), [(5, False), (6, True), (9, True)])
def test_a_chain_of_agents_is_one_page_that_names_the_first(night, depth, is_storm):
    watch(night)
    first = last = ClaudeTalk(night).work()
    for level in range(1, depth):
        night.wait(2)
        last = start_below(night, last, CodexTalk if level % 2 else ClaudeTalk).work()
    night.wait(6)
    assert storms(night) == ([("high", first.run)] if is_storm else [])


def test_a_chain_is_one_page_when_the_innermost_agent_writes_first(night):
    watch(night)
    chain = [CodexTalk(night)]
    for _ in range(5):
        night.wait(1)
        chain.append(start_below(night, chain[-1], CodexTalk))
    for agent in reversed(chain):
        agent.work()
        night.wait(2)
    night.wait(6)
    assert [severity for severity, _ in storms(night)] == ["high"]
