"""Phone and chat notifications, through the real Apprise."""

import inspect
import signal
import subprocess
import sys

import apprise
import pytest

from crewwatch.delivery.outputs.notify.targets import PRIORITIES, targets
from crewwatch.delivery.outputs.notify.text import compose
from tests.support.crew import started
from tests.support.programs import free_port, until
from tests.support.receiver import alert

QUICK = "[notify]\ngroup_wait = 0\ninterval = 0\nmin_severity = 'low'\n"
DISCORD = f"discord://{'1' * 24}/{'t' * 64}"


@pytest.fixture(autouse=True)
def _no_throttle(monkeypatch):
    monkeypatch.setattr(apprise.URLBase, "throttle", lambda *_, **__: None)


def test_a_burst_is_one_notification_and_the_next_waits_its_turn(daemons, receiver):
    daemon = daemons(f"{receiver.setting}group_wait = '3s'\ninterval = '1h'")
    daemon.start()
    runs = [started(daemon.root, f"team_{number}") for number in range(12)]
    runs[0].api_error("only-medium", 3)
    for run in runs:
        run.complete_after_sigkill("build")
    (sent,) = until(lambda: receiver.accepted)
    assert (sent["title"], sent["type"]) == ("devbox: worker_died in shop and 11 more", "failure")
    first = daemon.alert("worker_died")
    hint = f"→ {first['hint']} See `crewwatch show {first['id'][:6]}`."
    assert sent["message"].replace("\u200b", "").splitlines()[1] == hint
    assert "…and 2 more" in sent["message"]
    daemon.lose_a_worker("team_later")
    until(lambda: sorted(output.waiting for output in daemon.status().daemon.outputs.values()) == [0, 1])
    assert len(receiver.accepted) == 1


@pytest.mark.parametrize("way", ["reload", "restart"])
def test_a_mended_url_gets_what_was_waiting(daemons, receiver, way):
    daemon = daemons(f"[notify]\nurls = ['json://127.0.0.1:{free_port()}']").start()
    daemon.lose_a_worker("team_1")
    daemon.configure(f"{receiver.setting}group_wait = 0")
    if way == "reload":
        daemon.process.send_signal(signal.SIGHUP)
    else:
        daemon.stop(signal.SIGKILL)
        daemon.start()
    assert until(lambda: receiver.accepted)[0]["title"] == "devbox: worker_died in shop"


def test_a_central_subscriber_notifies(daemons, subscribers, broker, receiver):
    subscribers(f"{broker.start().setting}{receiver.setting}group_wait = 0").start()
    daemons(broker.setting).start().lose_a_worker("team_1")
    assert until(lambda: receiver.accepted)[0]["title"] == "devbox: worker_died in shop"


def test_a_missing_extra_is_a_clear_error(daemons, receiver):
    without = "import sys; sys.modules['apprise'] = None; from crewwatch.cli import main; sys.exit(main())"
    argv = daemons(receiver.setting, command=[sys.executable, "-c", without]).argv
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "pip install '.[notify]'" in done.stderr) == (2, True)


@pytest.mark.parametrize("words", ["cannot load *the* module ", "модуль не найден ", "💥 "])
def test_a_long_burst_fits_discord(with_outputs, receiver, monkeypatch, words):
    monkeypatch.setattr("apprise.plugins.discord.NotifyDiscord.notify_url", f"http://{receiver.address}")

    async def story(outputs):
        outputs.announce(*(alert((words * 200)[:380], id=str(number)) for number in range(10)))
        await outputs.drained()

    with_outputs(f"{QUICK}urls = ['{DISCORD}']", story)
    (sent,) = receiver.accepted
    assert len(sent["content"].encode("utf-16-le")) <= 2 * 2000
    assert sent["content"].endswith("more. `crewwatch alerts` lists them.")


@pytest.mark.parametrize(
    ("url", "limit"),
    [
        (f"twilio://AC{'a' * 32}:{'b' * 32}@15551230000/15551230001", 160),
        (f"pover://{'u' * 30}@{'a' * 30}", 1024),
        ("ntfy://127.0.0.1/agents", 4096),
    ],
)
def test_the_worst_alert_leads_a_text_that_fits(url, limit):
    (target,) = targets([url])
    burst = [alert("ошибка " * 50, id=str(number), severity="medium") for number in range(20)]
    notification = compose([*burst, alert("the worst " * 30)], target.fits)
    assert notification.body.startswith("HIGH task_failed: the worst")
    assert (notification.title, len(notification.body) <= limit) == ("devbox: task_failed and 20 more", True)
    assert len(notification.body.encode()) <= 4096


@pytest.mark.parametrize(
    "markup",
    [
        "@channel",
        "@**all**",
        "<!here>",
        "<@123456>",
        "<users/all>",
        "<a href=x>",
        "[log in](x)",
        "https://intranet",
        "www.evil.example",
        "evil.рф",
        "10.1.2.3",
    ],
)
def test_text_from_a_run_is_no_mention_and_no_link(markup):
    body = compose([alert(f"see {markup}", run=markup, hint=markup)], lambda _: True).body
    assert markup not in body
    assert body.replace("\u200b", "").count(markup) == 3


def test_ordinary_text_is_left_alone():
    summary = "cannot read package.json: 1.5 GB < 2 GB (exit 1). Try again"
    assert summary in compose([alert(summary)], lambda _: True).body


@pytest.mark.parametrize(
    ("url", "priorities"),
    [
        ("ntfy://{}/agents", ["high", None, "low", "low"]),
        ("ntfy://{}/agents?priority=max", ["max"] * 4),
        ("gotify://{}/token", [8, 5, 3, 3]),
    ],
)
def test_severity_sets_the_priority_unless_the_url_does(with_outputs, receiver, url, priorities):
    async def story(outputs):
        for message in (alert(), alert(severity="medium"), alert(severity="low"), alert(state="resolved")):
            outputs.announce(message)
            await outputs.drained()

    with_outputs(f"{QUICK}urls = ['{url.format(receiver.address)}']", story)
    sent = zip(receiver.accepted, receiver.requests, strict=True)
    assert [body.get("priority", request.headers["X-Priority"]) for body, request in sent] == priorities


def test_every_priority_is_one_that_apprise_knows():
    services = {service.__name__: service for service in apprise.plugins.N_MGR.plugins()}
    for name, priorities in PRIORITIES.items():
        assert set(priorities) <= set(services[name].template_args["priority"]["values"]), name
        assert "self.priority" in inspect.getsource(services[name])


def test_only_the_target_that_failed_is_tried_again(with_outputs, receiver):
    async def story(outputs):
        receiver.judge = lambda body: 403 if body["topic"] == "gone" else 200
        outputs.announce(alert())
        phone, gone = outputs.queues.values()
        await outputs.until(lambda: phone.view().sent and gone.view().error)
        assert gone.view().error == "target 2 of URL number 1 (ntfy://…) answered HTTP 403"
        receiver.judge = lambda _: 200
        await outputs.drained()

    with_outputs(f"{QUICK}urls = ['ntfy://{receiver.address}/phone/gone']", story)
    assert [body["topic"] for body in receiver.accepted] == ["phone", "gone"]


@pytest.mark.parametrize(
    ("both", "alone"),
    [
        ("ntfy://127.0.0.1/gone/phone", "ntfy://127.0.0.1/phone"),
        ("mmost://127.0.0.1/token?to=gone,phone&image=no", "mmost://127.0.0.1/token?to=phone&image=no"),
        ("tgram://123456789:abcdefg_hijklmnop/111/222", "tgram://123456789:abcdefg_hijklmnop/222"),
        (
            "mailto://127.0.0.1?from=me@x.example&to=a@x.example,b@x.example",
            "mailto://127.0.0.1?from=me@x.example&to=a@x.example",
        ),
        ("slack://T1/B2/C3/#gone/#phone", "slack://T1/B2/C3/#phone"),
    ],
)
def test_a_target_keeps_its_queue_when_another_leaves_the_url(both, alone):
    names = [target.name for target in targets([both])]
    assert len(names) == 2
    assert targets([alone])[0].name in names


def test_a_text_that_is_always_refused_blocks_nothing_and_still_pages(with_outputs, receiver):
    async def story(outputs):
        receiver.judge = lambda body: 400 if "poison" in body["message"] else 200
        outputs.announce(*(alert(word, id=str(n)) for n, word in enumerate(("first", "poison", "third", "fourth"))))
        await outputs.drained()
        assert (outputs.view.sent, outputs.view.dropped, outputs.view.error) == (3, 1, None)

    with_outputs(f"{QUICK}urls = ['json://{receiver.address}']", story)
    text = "".join(body["message"] for body in receiver.accepted)
    assert [text.count(word) for word in ("first", "third", "fourth", "details left out")] == [1, 1, 1, 1]


def test_a_service_that_refuses_everything_loses_nothing(with_outputs, receiver):
    async def story(outputs):
        receiver.status = 400
        outputs.announce(alert("first", id="1"), alert("second", id="2"))
        await outputs.until(lambda: outputs.view.error)
        receiver.status = 200
        await outputs.drained()
        assert (outputs.view.sent, outputs.view.dropped) == (2, 0)

    with_outputs(f"{QUICK}urls = ['json://{receiver.address}']", story)
    assert [body["title"] for body in receiver.accepted] == ["devbox: task_failed and 1 more"]


def test_an_answer_that_never_ends_meets_the_deadline(with_outputs, receiver, monkeypatch):
    monkeypatch.setattr("crewwatch.delivery.outputs.notify.output._DEADLINE", 0.2)

    async def story(outputs):
        receiver.open.clear()
        outputs.announce(alert())
        assert "did not answer within 0.2 s" in await outputs.until(lambda: outputs.view.error)
        assert outputs.view.waiting == 1

    with_outputs(f"{QUICK}urls = ['json://{receiver.address}']", story)
