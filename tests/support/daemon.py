"""The real daemon, or the real subscriber, as a child process."""

import json
import signal
import subprocess
import threading
from pathlib import Path

from crewwatch.daemon import control
from tests.support.crew import started
from tests.support.programs import CREWWATCH, PATIENCE, crewwatch, until


class Logged:
    """A command that prints a JSON object a line. What it has printed outlasts a restart."""

    def __init__(self, argv):
        self.argv = [str(word) for word in argv]
        self.lines = []
        self.process = None

    def start(self, *, ready=True, wrapper=(), **options):
        readies = len(self.events("ready"))
        self.process = subprocess.Popen([*wrapper, *self.argv], stdout=subprocess.PIPE, **options)
        self._reader = threading.Thread(target=self._read, args=(self.process.stdout,), daemon=True)
        self._reader.start()
        if ready:
            until(lambda: len(self.events("ready")) > readies or self.process.poll() is not None, "ready")
            assert self.process.poll() is None, self.lines
        return self

    def stop(self, number=signal.SIGTERM):
        """Returns its exit status."""
        if self.process is None:
            return None
        self.process.send_signal(number)
        status = self.process.wait(PATIENCE)
        self._reader.join()
        return status

    def events(self, name):
        return [line for line in list(self.lines) if line["event"] == name]

    def event(self, name, **fields):
        """Wait for one."""
        return until(lambda: _having(self.events(name), fields), lambda: f"{name} {fields} in {self.lines}")[0]

    def alerts(self, **fields):
        return _having([line["alert"] for line in self.events("alert")], fields)

    def alert(self, rule, **fields):
        """Wait for one."""
        return until(lambda: self.alerts(rule=rule, **fields), lambda: f"{rule} {fields} in {self.lines}")[0]

    def _read(self, stream):
        with stream:
            # A kill may cut the last line short.
            for line in filter(lambda line: line.endswith(b"\n"), stream):
                self.lines.append(json.loads(line))


class Daemon(Logged):
    def __init__(self, folder, settings="", host="devbox", command=CREWWATCH):
        self.root = folder / "shop/.crew"
        self.state = folder / "state"
        self.host = host
        self.settings_file = folder / "settings.toml"
        self.options = ["--config", self.settings_file, "--state-dir", self.state]
        (self.root / "state/runs").mkdir(parents=True, exist_ok=True)
        self.configure(settings)
        super().__init__([*command, "watch", "--log-format", "json", *self.options])

    def configure(self, settings, *, discover=False):
        """Discovery would adopt the real agents of whoever runs the tests, so with it start behind `own_pids`."""
        watch = f"roots = ['{self.root.parent}']\ndiscover = {str(discover).lower()}\nhost = '{self.host}'"
        # Most staged workers are only a pid in a file, and a note about each would be noise.
        self.settings_file.write_text(f"[watch]\n{watch}\n[rules.sampler_gap]\nenabled = false\n{settings}")

    def command(self, *words, **options):
        return crewwatch(*words, *self.options, **options)

    def json(self, *words, **options):
        return json.loads(self.command(*words, "--json", **options).stdout)

    def status(self):
        return until(lambda: control.ask(self.state), "an answer")

    def task(self, name):
        return next((task for run in self.status().runs for task in run.tasks if task.id == name), None)

    def output(self, name):
        return self.status().daemon.outputs[name]

    def lose_a_worker(self, name="team_after"):
        """Stage a run whose worker is killed, and wait for the alert."""
        started(self.root, name).complete_after_sigkill("build")
        return self.alert("worker_died", run=name)

    def peak_memory(self):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _having(records, fields):
    return [record for record in records if fields.items() <= record.items()]
