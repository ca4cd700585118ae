"""When each user's providers were seen to work."""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple

from msgspec import field

from crewwatch.core.model.facts import RunKey
from crewwatch.core.model.mutable import Mutable
from crewwatch.core.model.run import Run
from crewwatch.core.model.task import Task

_SPACING = 1.0  # seconds between the requests that are kept
_MAX_REQUESTS = 4000  # over an hour's worth, which is longer than a stall takes to page
_MAX_ACCOUNTS = 200
# A failing provider still answers some requests, so those just before a run's own failure show no recovery.
_FLAKY = 30.0
_SENT_AT = attrgetter("sent_at")


class _GoodRequest(NamedTuple):
    sent_at: float
    run: RunKey


class GoodRequests(Mutable):
    """When requests were sent that got a good reply. The reply's own time says less: it may have been on its way."""

    _sent: dict[tuple[str, str], list[_GoodRequest]] = field(default_factory=dict)  # by user and provider, in order

    def note_reply(self, run: Run, task: Task) -> None:
        sent_at = task.replies.asked_at
        for requests in self._lists_of(run, task):
            place = bisect_right(requests, sent_at, key=_SENT_AT)
            if place == 0 or sent_at - requests[place - 1].sent_at >= _SPACING:
                requests.insert(place, _GoodRequest(sent_at, run.key))
                del requests[:-_MAX_REQUESTS]

    def note_failure(self, run: Run, task: Task, at: float) -> None:
        # What was served before a resume belongs to an earlier run of the job, which may have succeeded.
        since = max([at - _FLAKY, *run.lives.resumed_at[-1:]])
        for requests in self._lists_of(run, task):
            recent = bisect_left(requests, since, key=_SENT_AT)
            requests[recent:] = [each for each in requests[recent:] if each.run != run.key or each.sent_at > at]

    def any_between(self, user: str, provider: str, after: float, until: float) -> bool:
        requests = self._sent.get((user, provider), ())
        return bisect_right(requests, after, key=_SENT_AT) < bisect_right(requests, until, key=_SENT_AT)

    def _lists_of(self, run: Run, task: Task) -> list[list[_GoodRequest]]:
        """The agent's name stands for the provider of tasks that have had no reply yet, so it has a list too."""
        if len(self._sent) > _MAX_ACCOUNTS:
            del self._sent[next(iter(self._sent))]
        providers = (run.key.source, task.replies.provider)
        return [self._sent.setdefault((run.user, provider), []) for provider in providers if provider]
