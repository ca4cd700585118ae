"""Which results are worth the work of finding their noise, and whose word on failure counts."""

from crewwatch.core import patterns
from crewwatch.sources.io.digests import ResultDigests


def results(*texts, command=b"ps", failed=False):
    digests = ResultDigests()
    for text in texts:
        digests.called("a", 1, command)
        yield digests.returned("a", text, failed=failed)


def test_a_call_that_is_made_once_and_succeeds_meets_no_pattern(monkeypatch):
    monkeypatch.setattr(patterns, "_compiled", None)
    assert len(list(results(b"pid 4100"))) == 1


def test_equal_results_are_the_same_at_once_and_drifting_ones_from_the_second():
    assert len(set(results(b"pid 4100", b"pid 4100", b"pid 4107"))) == 1
    _, second, third, other = results(b"pid 4100", b"pid 4107", b"pid 4114", b"gone")
    assert second == third != other
    assert len(set(results(b"no port 81", b"no port 82", failed=True))) == 1


def test_the_agents_flag_outranks_the_words_unless_a_pipe_hides_the_exit_code():
    def is_failure(**call):
        return next(results(b"1 failed", **call)).failed

    assert not is_failure(command=b"cat notes")
    assert is_failure(command=b"pytest 2>&1 | tail")
    assert is_failure(command=b"pytest", failed=None)
