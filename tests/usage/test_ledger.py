"""Whatever happens to the files and the daemon, each reply counts once, on its day, wherever it is asked for."""

import json
import os
import random
import shutil
from collections import Counter

import pytest
import zstandard

from crewwatch.core.days import day_of, midnight
from tests.support.conversations import COST, PRICES, TALKS, TOKENS, ClaudeTalk, CodexTalk, PiTalk, watch

REPLY = sum(TOKENS.values())


def rows_of(talk):
    return [json.loads(line) for line in talk.path.read_text().splitlines()]


def rewrite(talk, rows):
    talk.path.parent.mkdir(parents=True, exist_ok=True)
    talk.path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def bill(talk, replies, each=COST):
    talk.write(type="cost-state", modelUsage={"alias": {"costUSD": replies * each, "inputTokens": replies * REPLY}})


def fork_of(night, parent):
    fork = type(parent)(night, started=False)
    if isinstance(parent, PiTalk):
        fork.write(type="session", id=fork.run, cwd=str(fork.folder), parentSession=str(parent.path))
        rewrite(fork, rows_of(fork) + rows_of(parent)[1:])
    else:
        messages = (row for row in rows_of(parent) if "message" in row)
        rewrite(fork, [{"requestSessionId": parent.run} | row | {"sessionId": fork.run} for row in messages])
    return fork


class Happenings:
    """Each bill is for just what its replies were estimated at, so the true cost is known at every moment."""

    def __init__(self, night, usage, seed):
        self.night = night
        self.usage = usage
        self.chance = random.Random(seed)
        self.replies = Counter()  # by day
        self.on_bill = {}  # by conversation whose file is there: the replies that its next bill covers
        self.extras = []  # the files of subagents and of copies

    def pick(self, *kinds):
        talks = [talk for talk in self.on_bill if isinstance(talk, kinds or TALKS)]
        return self.chance.choice(talks) if talks else self.begin(self.chance.choice(kinds or TALKS))

    def spend(self, talk, writer=None):
        for _ in range(self.chance.randint(1, 2)):
            self.night.pass_time(1)
            (writer or talk).work(1)
            self.replies[day_of(self.night.wall)] += 1
            self.on_bill[talk] += 1

    def begin(self, kind=None):
        talk = (kind or self.chance.choice(TALKS))(self.night, started=False)
        self.on_bill[talk] = 0
        self.spend(talk)
        return talk

    def resume(self):
        self.spend(self.pick())

    def leave(self):
        talk = self.pick(ClaudeTalk)
        bill(talk, self.on_bill[talk])

    def delegate(self):
        talk = self.pick(ClaudeTalk)
        helper = talk.delegate(f"a{self.night.second}")
        self.spend(talk, helper)
        self.spend(talk)
        self.extras.append(helper.path)

    def copy(self):
        path = self.pick().path
        self.extras.append(shutil.copy(path, path.with_stem(f"{path.stem}.conflict-{self.night.second}")))

    def fork(self):
        parent = self.pick(ClaudeTalk, PiTalk)
        if isinstance(parent, ClaudeTalk):
            bill(parent, self.on_bill[parent])
        self.night.pass_time(1)
        fork = fork_of(self.night, parent)
        self.on_bill[fork] = self.on_bill[parent]
        self.spend(fork)

    def resume_in_a_new_file(self):
        old = self.pick(ClaudeTalk)
        new = ClaudeTalk(self.night, started=False)
        shutil.copy(old.path, new.path)
        self.on_bill[new] = self.on_bill[old]
        self.spend(new)

    def trim(self):
        talk = self.pick()
        self.let_it_be_seen()
        rows = rows_of(talk)
        rewrite(talk, rows[:1] + rows[self.chance.randrange(1, len(rows)) :])

    def delete(self):
        talk = self.pick()
        self.let_it_be_seen()
        if self.extras and self.chance.random() < 0.5:
            self.extras.pop().unlink(missing_ok=True)
        else:
            talk.path.unlink()
            del self.on_bill[talk]

    def restart(self):
        if self.night.monitor:
            self.night.stop()
        else:
            self.night.wait(1)

    def wait(self):
        self.night.pass_time(self.chance.choice([900, 30_000]))

    def let_it_be_seen(self):
        """Nobody can count what is deleted before anything has read it. The daemon alone is enough."""
        if self.night.monitor:
            self.night.wait(10)
        else:
            self.check()

    def check(self):
        rows = self.usage("--json", "--since", "all").json["rows"]
        found = {row["day"]: (sum(row["tokens"].values()), row["cost"]) for row in rows if any(row["tokens"].values())}
        assert found == {day: (count * REPLY, pytest.approx(count * COST)) for day, count in self.replies.items()}
        if self.night.monitor:
            self.night.wait(1)
            assert self.night.cost_today() == pytest.approx(self.replies[day_of(self.night.wall)] * COST)


@pytest.mark.parametrize("seed", range(6))
def test_copies_forks_resumes_trims_deletions_and_restarts(seed, night, command):
    night.wall = midnight(night.wall, -20) + 3600
    watch(night)
    world = Happenings(night, lambda *words: command("usage", *words), seed)
    names = "begin resume resume leave delegate copy fork resume_in_a_new_file trim delete restart wait"
    for name in world.chance.choices(names.split(), k=25):
        print(name)
        getattr(world, name)()
        night.pass_time(1)
        if night.monitor:
            night.wait(2)
    world.check()


@pytest.mark.parametrize("order", ["together", "parent first, then gone", "fork first"])
def test_a_fork_pays_only_what_its_bill_adds_to_its_parents(order, night, usage, tmp_path):
    parent = ClaudeTalk(night, started=False).work(2)
    bill(parent, 2, each=1)
    night.pass_time(5)
    fork = fork_of(night, parent).work(1)
    bill(fork, 3, each=1)
    if order != "together":
        hidden = fork if order.startswith("parent") else parent
        hidden.path.rename(tmp_path / "away")
        usage()
        parent.path.unlink(missing_ok=True)
        (tmp_path / "away").rename(hidden.path)
    rows = usage("--json", "--by", "run").json["rows"]
    assert [(row["run"], row["cost"], row["cost_basis"]) for row in rows] == [
        (parent.run, 2, "reported"),
        (fork.run, 1, "reported"),
    ]


def test_a_bill_also_covers_replies_whose_file_is_gone(night, usage):
    talk = ClaudeTalk(night, started=False).work(1)
    helper = talk.delegate("a1").work(3)
    usage()
    helper.path.unlink()
    bill(talk, 4, each=1)
    total = usage("--json").json["total"]
    assert (total["cost"], total["cost_basis"]) == (4, "reported")


def test_a_gateway_that_uses_the_same_ids_again_loses_no_reply(night, usage):
    for _ in range(2):
        night.pass_time(1)
        ClaudeTalk(night, started=False).message("assistant", [], {"id": "1", "usage": {"input_tokens": 5}})
    assert usage("--json").json["total"]["tokens"]["input"] == 10


@pytest.mark.parametrize(
    ("ending", "replies", "is_marked"),
    [
        (lambda last: last.rstrip(), 2, False),
        (lambda last: last[:-30], 1, True),
        (lambda last: last[:-30] + "\n\n", 1, True),
        (lambda last: last.replace('"assistant"', '"model-reply"'), 1, True),
        (lambda last: last + '{"type": "news"}\n', 2, False),
        (lambda last: last + '{"type": "news"}\n' * 30, 2, True),
    ],
    ids=["no newline", "being written", "cut", "a new kind with tokens", "a new kind", "a new format"],
)
def test_what_cannot_be_read_marks_the_total(ending, replies, is_marked, night, usage):
    talk = ClaudeTalk(night, started=False).work(1)
    start = talk.path.read_text()
    talk.message("assistant", [], {"id": "last", "model": talk.model, "usage": {"input_tokens": REPLY}})
    whole = talk.path.read_text()
    talk.path.write_text(start + ending(whole.removeprefix(start)))
    total = usage("--json").json["total"]
    assert (sum(total["tokens"].values()), total["incomplete"]) == (replies * REPLY, is_marked)
    talk.path.write_text(whole)
    assert usage("--json").json["total"]["incomplete"] is False


def compress(path):
    packed = path.with_name(f"{path.name}.zst")
    packed.write_bytes(zstandard.compress(path.read_bytes()))
    path.unlink()
    return packed


def test_a_transcript_that_codex_compresses_counts_once_and_does_not_wake_the_daemon(night, command):
    talks = [CodexTalk(night, started=False).work(2) for _ in range(2)]
    talks[0].fail("login")
    compress(talks[0].path)
    night.pass_time(60)
    watch(night)
    assert command("usage", "--json").json["total"]["tokens"]["output"] == 4 * TOKENS["output"]
    os.utime(compress(talks[1].path), (night.wall + 1, night.wall + 1))
    night.wait(10)
    assert (night.monitor.run_views(), night.told()) == ([], [])
    total = command("usage", "--json").json["total"]
    assert (total["tokens"]["output"], total["runs"], total["failures"]) == (4 * TOKENS["output"], 2, 1)
    assert [alert["run"] for alert in command("backtest", "--json").json["alerts"]] == [talks[0].run]


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: b"junk" + data], ids=["cut", "junk"])
def test_a_compressed_transcript_that_is_damaged_marks_the_total(damage, night, usage):
    CodexTalk(night, started=False).work(1)
    packed = compress(CodexTalk(night, started=False).work(2).path)
    packed.write_bytes(damage(packed.read_bytes()))
    result = usage("--json")
    assert result.json["total"]["incomplete"]
    assert "cannot be unpacked" in result.err


def test_two_projects_that_give_pi_the_same_id_have_a_run_each(night, command):
    class InProject(PiTalk):
        @property
        def path(self):
            return self.root / f"sessions/--{self.folder.name}--/2026-01-01T00-00-00-000Z_{self.run}.jsonl"

    watch(night)
    shop, blog = InProject(night, run="nightly"), InProject(night, run="nightly", started=False)
    blog.folder = night.folder / "blog"
    shop.work(1)
    blog.work(2)
    night.wait(3)
    shop.kill()
    night.wait(3)
    assert "`pi --session nightly`" in night.first("worker_died").message.hint
    rows = command("usage", "--json", "--by", "project").json["rows"]
    assert [(row["project"], row["runs"], row["tokens"]["input"]) for row in rows] == [
        ("blog", 1, 200),
        ("shop", 1, 100),
    ]


def test_backtest_judges_budgets_by_the_figures_of_usage(night, command):
    night.wall = midnight(night.wall, -3) + 3600
    night.configure(f"{PRICES}[rules.budget]\ndaily = {4.9 * COST}", [night.folder / "dev"])
    talk = ClaudeTalk(night, attended=True, started=False)
    for replies, pause in ((4, 3600), (1, 3600), (1, 86400), (3, 86400), (5, 0)):
        talk.work(replies)
        night.pass_time(pause)
    shutil.copy(talk.path, talk.path.with_stem("backup"))
    alerts = [alert for alert in command("backtest", "--json").json["alerts"] if alert["rule"] == "budget"]
    assert [(alert["severity"], round(alert["value"] / COST)) for alert in alerts] == [
        ("medium", 4),
        ("high", 5),
        ("high", 5),
    ]
