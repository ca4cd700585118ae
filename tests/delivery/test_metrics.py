"""`/metrics`, checked by the real promtool."""

import asyncio
import errno
import json
import socket
import subprocess
from collections import Counter

import uvloop

from crewwatch.core.alerting.messages import DaemonView, Status
from crewwatch.core.model.usage import Usage
from crewwatch.delivery.outputs import metrics_server
from crewwatch.delivery.outputs.metrics import Figures
from crewwatch.delivery.outputs.metrics_server import MetricsServer
from crewwatch.system import clients
from tests.support.crew import started
from tests.support.programs import PATIENCE, free_port, listening, program, until
from tests.support.receiver import fetch


def test_metrics(daemons, python):
    daemon = daemons(f"[metrics]\nlisten = '127.0.0.1:{(port := free_port())}'\n[labels]\nteam = 'a \"b\"'").start()
    run = started(daemon.root)
    task = "build"
    run.start(task, python("input()").pid)
    run.start('odd "name"\\', runtime="live-session")
    run.work(task)
    run.write("events.jsonl", b"{\n")
    run.api_error(task, 3)
    until(lambda: "crewwatch_task_memory_bytes{" in fetch(port, "/metrics") and daemon.alerts())
    text = fetch(port, "/metrics")
    assert {
        'crewwatch_tokens_total{kind="input"} 1000.0',
        "crewwatch_cost_dollars_total 0.005",
        'crewwatch_usage_tokens_total{kind="input",model="acme-large",project="shop",source="pi-crew"} 1000.0',
        'crewwatch_usage_cost_dollars_total{model="acme-large",project="shop",source="pi-crew"} 0.005',
        'crewwatch_alerts_total{rule="api_error_storm",severity="medium"} 1.0',
        'crewwatch_alerts_firing{agent_job="shop",project="shop",rule="api_error_storm",severity="medium",'
        'team="a \\"b\\""} 1.0',
        'crewwatch_outbox_depth{output="log"} 0.0',
        "crewwatch_skipped_lines_total 1.0",
    } <= set(text.splitlines())
    run.finish(task)
    until(lambda: 'task="build"' not in fetch(port, "/metrics"))
    assert (
        "cannot listen"
        in daemons(f"[metrics]\nlisten = '127.0.0.1:{port}'", "second").command("watch", expect=2).stderr
    )
    subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)


def test_increase_sees_the_first_alert_of_a_rule_and_findings_are_exported(daemons, tmp_path):
    daemon = daemons(f"[metrics]\nlisten = '127.0.0.1:{(port := free_port())}'").start()
    series = 'crewwatch_alerts_total{rule="worker_died",severity="high"}'
    active = 'crewwatch_findings_active{agent_job="shop",project="shop",rule="worker_died",severity="high"}'

    def value(name):
        """`_` is promtool's word for a missing sample."""
        return dict(line.rpartition(" ")[::2] for line in fetch(port, "/metrics").splitlines()).get(name, "_")

    before = value(series)
    daemon.lose_a_worker()
    after = value(series)
    expected = [{"labels": '{rule="worker_died",severity="high"}', "value": 1}]
    case = {
        "interval": "1m",
        "input_series": [{"series": series, "values": f"{before} {after} {after}"}],
        "promql_expr_test": [{"expr": f"increase({series}[5m]) > bool 0", "eval_time": "2m", "exp_samples": expected}],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"tests": [case]}))
    subprocess.run([program("promtool"), "test", "rules", tmp_path / "case.yml"], check=True)
    assert value(active) == "1.0"
    daemon.stop()
    daemon.start()
    assert (value(series), value(active)) == ("0.0", "1.0")


def figures():
    return Figures(Status(daemon=DaemonView(running=True, age_s=0), alerts=[], runs=[]), Usage(), {}, Counter(), [], [])


def test_an_address_that_is_not_up_yet_is_waited_for(monkeypatch):
    listen = socket.create_server
    port = free_port()

    def not_up_yet(*_, **__):
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    async def story():
        monkeypatch.setattr(metrics_server, "_RETRY", 0.01)
        monkeypatch.setattr(socket, "create_server", not_up_yet)
        server = MetricsServer(("127.0.0.1", port), figures)
        await asyncio.sleep(0.05)
        monkeypatch.setattr(socket, "create_server", listen)
        await asyncio.to_thread(until, lambda: listening(port))
        assert "crewwatch_runs 0.0" in await asyncio.to_thread(fetch, port, "/metrics")
        server.close()

    uvloop.run(story())


def test_idle_clients_are_bounded_and_lock_no_scraper_out(monkeypatch):
    port = free_port()

    async def story():
        monkeypatch.setattr(clients, "DEADLINE", 600)
        server = MetricsServer(("127.0.0.1", port), figures)
        idle = [await asyncio.open_connection("127.0.0.1", port) for _ in range(clients.MAX_CLIENTS + 10)]
        assert "crewwatch_runs 0.0" in await asyncio.to_thread(fetch, port, "/metrics")
        async with asyncio.timeout(PATIENCE):
            assert [await reader.read() for reader, _ in idle[:11]] == [b""] * 11
            assert not idle[-1][0].at_eof()
            monkeypatch.setattr(clients, "DEADLINE", 0.1)
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"GET /metrics HTT")
            assert await reader.read() == b""
        server.close()

    uvloop.run(story())
