"""Every query of the shipped dashboard and rules gets data from a real Prometheus that scrapes a real daemon."""

import json
import re
import subprocess
from urllib.parse import urlencode

from tests.support.crew import started
from tests.support.programs import REPOSITORY, free_port, listening, program, stop, until
from tests.support.receiver import fetch

RULES = REPOSITORY / "monitoring/prometheus-rules.yml"
DASHBOARD = json.loads((REPOSITORY / "monitoring/grafana-dashboard.json").read_text())
# What Grafana would put in.
VARIABLES = {"$instance": ".*", "$__rate_interval": "1m", "$__range": "1h"}


def queries():
    panels = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    for name, value in VARIABLES.items():
        panels = [query.replace(name, value) for query in panels]
    hosts = re.findall(r"label_values\((\w+), instance\)", json.dumps(DASHBOARD["templating"]))
    return {*panels, *hosts, *re.findall(r"(?m)^ +expr: (.*)$", RULES.read_text())}


def test_every_query_returns_data(daemons, python, tmp_path):
    port, web, nobody = free_port(), free_port(), free_port()
    daemon = daemons(f"[metrics]\nlisten = '127.0.0.1:{port}'\n[mqtt]\nurl = 'mqtt://127.0.0.1:{nobody}'").start()
    job = {"job_name": "crewwatch", "static_configs": [{"targets": [f"127.0.0.1:{port}", f"127.0.0.1:{nobody}"]}]}
    settings = {"global": {"scrape_interval": "500ms"}, "rule_files": [str(RULES)], "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    options = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    command = [program("prometheus"), *options, f"--web.listen-address=127.0.0.1:{web}"]
    prometheus = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        run = started(daemon.root)
        run.start("build", python("input()").pid)
        run.work("build")
        run.api_error("build", 8)
        daemon.lose_a_worker()
        good = started(daemon.root, "team_good")
        good.start("build")
        good.work("build")
        good.finish("build")
        good.set_status("completed")
        until(lambda: listening(web))
        waiting = queries()
        assert len(waiting) > 15

        def has_data(query):
            try:
                return json.loads(fetch(web, f"/api/v1/query?{urlencode({'query': query})}"))["data"]["result"]
            except OSError:  # it answers 503 until it is ready
                return False

        def all_have_data():
            waiting.difference_update([query for query in waiting if has_data(query)])
            return not waiting

        until(all_have_data, lambda: waiting)
        (group,) = json.loads(fetch(web, "/api/v1/rules"))["data"]["groups"]
        assert len(group["rules"]) == 5
    finally:
        stop(prometheus)
