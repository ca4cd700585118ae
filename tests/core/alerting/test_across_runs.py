"""A cause explains another run's trouble only if it can really have caused it."""

import pytest

from crewwatch.core.alerting.policy import Policy
from crewwatch.core.model import facts as f
from crewwatch.core.model.diagnosis import Diagnosis, ErrorKind
from crewwatch.core.model.statuses import Outcome, TurnOutcome
from crewwatch.sources.registry import CATALOG
from tests.core.alerting.rig import EPOCH, Rig

ALIVE = f.Sample(leader_alive=True)
ONE_PAGE = ["high", "medium"]
TWO_PAGES = ["high", "high"]


class Jobs(Rig):
    """Each job has one task, whose worker is known."""

    def __init__(self, source="pi"):
        labels = {"/team": {"team": "payments"}}
        super().__init__(Policy(CATALOG, {"stalled": {"model": "10m", "tool": "10m"}}, labels=labels))
        self.source = source
        self.providers = {}

    def start(self, user="ann", root="/ann/.pi", provider="acme"):
        at = self.now.wall
        key = f.RunKey(self.source, root, f"job{len(self.steps)}")
        began = [f.TaskStatus("main", "running", started_at=at), f.TaskStarted("main", at), f.Spawned("main", at, 9)]
        self.open(key, f.Opened(EPOCH, at, user=user), *began, f.SignOfLife("main", at))
        self.providers[key] = provider
        return key

    def reply(self, key, **fields):
        self.step(key, f.Reply("main", self.now.wall, provider=self.providers[key], **fields))

    def errors(self, key, kind, count, text="No luck"):
        for _ in range(count):
            self.reply(key, outcome=Outcome.ERROR, error=text, diagnosis=Diagnosis(kind))

    def fail(self, key, kind):
        self.errors(key, kind, 1)
        ended = f.TurnEnded("main", self.now.wall, TurnOutcome.FAILED, attended=False, cause=kind)
        self.step(key, ended)
        self.wait(2)

    def succeed(self, key):
        self.reply(key)
        self.step(key, f.TaskStatus("main", "completed", finished_at=self.now.wall))

    def wait(self, seconds):
        self.tick(seconds, ALIVE)

    def grades(self, *rules):
        """The severity that each alert of these rules has reached."""
        return list({message.id: message.severity for message in self.messages() if message.rule in rules}.values())


ENDINGS = ("task_failed", "provider_refused")
SHARED = [ErrorKind.OUTAGE, ErrorKind.RATE_LIMIT, ErrorKind.USAGE_LIMIT, ErrorKind.LOGIN]


@pytest.mark.parametrize("kind", SHARED)
@pytest.mark.parametrize(
    ("second", "grades"),
    [({}, ONE_PAGE), ({"user": "bob"}, TWO_PAGES), ({"provider": "other"}, TWO_PAGES), ({"root": "/team"}, TWO_PAGES)],
)
def test_a_shared_error_is_one_page_for_each_user_team_and_provider(kind, second, grades):
    jobs = Jobs()
    jobs.fail(jobs.start(), kind)
    jobs.fail(jobs.start(**second), kind)
    assert jobs.grades(*ENDINGS) == grades


@pytest.mark.parametrize(("kind", "grades"), [(ErrorKind.OUTAGE, ONE_PAGE), (ErrorKind.LOGIN, TWO_PAGES)])
def test_an_outage_reaches_a_users_other_login_and_a_refusal_does_not(kind, grades):
    jobs = Jobs()
    for root in ("/ann/.pi", "/ann/.pi-work"):
        key = jobs.start(root=root)
        jobs.errors(key, kind, 9)
    assert jobs.grades("api_error_storm") == grades


@pytest.mark.parametrize(
    ("first", "second", "grades"),
    [
        (ErrorKind.OVERLOADED, ErrorKind.NETWORK, ONE_PAGE),
        (ErrorKind.TOO_LONG, ErrorKind.TOO_LONG, TWO_PAGES),
        (ErrorKind.UNKNOWN, ErrorKind.UNKNOWN, TWO_PAGES),
        (ErrorKind.OUTAGE, ErrorKind.UNKNOWN_MODEL, TWO_PAGES),
        (ErrorKind.BAD_REQUEST, ErrorKind.OUTAGE, TWO_PAGES),
        (ErrorKind.USAGE_LIMIT, ErrorKind.LOGIN, TWO_PAGES),
    ],
)
def test_only_one_fault_that_can_be_shared_is_one_page(first, second, grades):
    jobs = Jobs()
    jobs.fail(jobs.start(), first)
    jobs.fail(jobs.start(), second)
    assert jobs.grades(*ENDINGS) == grades


@pytest.mark.parametrize("kind", SHARED)
@pytest.mark.parametrize(("healthy", "grades"), [({}, TWO_PAGES), ({"user": "bob"}, ONE_PAGE)])
def test_a_good_reply_to_the_same_user_ends_a_causes_reach(kind, healthy, grades):
    jobs = Jobs()
    jobs.fail(jobs.start(), kind)
    jobs.succeed(jobs.start(**healthy))
    jobs.fail(jobs.start(), kind)
    assert jobs.grades(*ENDINGS) == grades


@pytest.mark.parametrize(("second", "grades"), [("Gremlin 52 in the relay", ONE_PAGE), ("Out of cheese", TWO_PAGES)])
def test_storms_of_an_unknown_error_are_one_page_only_if_the_error_is_the_same(second, grades):
    jobs = Jobs()
    for text in ("Gremlin 17 in the relay", second):
        jobs.errors(jobs.start(), ErrorKind.UNKNOWN, 9, text)
    assert jobs.grades("api_error_storm") == grades


def test_a_reply_that_was_already_on_its_way_does_not_show_that_a_limit_has_reset():
    jobs = Jobs()
    first, second = jobs.start(), jobs.start()
    jobs.wait(5)
    jobs.fail(first, ErrorKind.USAGE_LIMIT)
    jobs.wait(20)
    jobs.reply(second)
    jobs.fail(second, ErrorKind.USAGE_LIMIT)
    assert jobs.grades(*ENDINGS) == ONE_PAGE


@pytest.mark.parametrize(("worked_for", "grades"), [(5, ONE_PAGE), (120, TWO_PAGES)])
def test_a_runs_own_good_replies_show_a_recovery_unless_it_fails_right_after_them(worked_for, grades):
    jobs = Jobs()
    jobs.fail(jobs.start(), ErrorKind.OVERLOADED)
    second = jobs.start()
    jobs.reply(second)
    jobs.wait(worked_for)
    jobs.fail(second, ErrorKind.OVERLOADED)
    assert jobs.grades(*ENDINGS) == grades


def test_good_replies_after_an_outage_has_hit_do_not_page_for_its_other_runs():
    jobs = Jobs()
    for _ in range(2):
        jobs.errors(jobs.start(), ErrorKind.OVERLOADED, 9)
        jobs.wait(10)
    jobs.succeed(jobs.start())
    jobs.wait(10)
    assert jobs.grades("api_error_storm") == ONE_PAGE


@pytest.mark.parametrize("source", ["pi", "pi-crew"])
@pytest.mark.parametrize(
    ("apart", "healthy_between", "grades"), [(100, False, ONE_PAGE), (100, True, TWO_PAGES), (86400, False, TWO_PAGES)]
)
def test_a_hung_job_explains_only_silences_that_began_with_its_own(source, apart, healthy_between, grades):
    jobs = Jobs(source)
    jobs.start()
    jobs.wait(apart / 2)
    if healthy_between:
        jobs.succeed(jobs.start())
    jobs.wait(apart / 2)
    jobs.start()
    jobs.wait(1200)
    assert jobs.grades("stalled") == grades


def test_commands_that_hang_in_two_runs_are_two_pages():
    jobs = Jobs()
    for _ in range(2):
        jobs.step(jobs.start(), f.ToolStarted("main", jobs.now.wall, "bash", 1))
    jobs.wait(1200)
    assert jobs.grades("stalled") == TWO_PAGES


@pytest.mark.parametrize(("began", "grades"), [(-300, ["high"]), (60, []), (3600, ["high"])])
def test_a_disk_that_stays_low_mutes_only_the_stalls_that_began_as_it_filled(began, grades):
    jobs = Jobs()
    if began < 0:
        jobs.start()
        jobs.wait(-began)
    jobs.step(None, f.HostSample(disks=(f.Pool("/", 150_000_000, 10**11, ("/ann/.pi",)),)))
    if began > 0:
        jobs.wait(began)
        jobs.start()
    jobs.wait(1200)
    assert (jobs.grades("disk_exhaustion"), jobs.grades("stalled")) == (["high"], grades)


@pytest.mark.parametrize(
    ("short", "signal", "grade"),
    [("host", "SIGKILL", "medium"), ("host", "SIGSEGV", "high"), ("cgroup", "SIGKILL", "high")],
)
def test_a_shortage_of_memory_explains_only_kills_that_it_can_cause(short, signal, grade):
    jobs = Jobs()
    key = jobs.start()
    for free in range(30, 15, -1):
        falling, steady = f.Pool("Short", free * 10**7, 10**10), f.Pool("Roomy", 10**10, 10**10)
        jobs.step(None, f.HostSample((falling, steady) if short == "host" else (steady, falling)))
        jobs.wait(2)
    jobs.step(key, f.TurnEnded("main", jobs.now.wall, TurnOutcome.DIED, attended=False, pid=9, signal=signal))
    assert (jobs.grades("memory_exhaustion"), jobs.grades("worker_died")) == (["high"], [grade])
