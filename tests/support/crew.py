"""pi-crew's usual moves, beyond those that the demo needs."""

import os

from crewwatch.demo.stage import StagedRun

RATE_LIMIT = '429 {"type":"error","error":{"type":"rate_limit_error","message":"usage limit exceeded"}}'


class Crew(StagedRun):
    def replace(self, name, document):
        super().replace(name, document)
        os.utime(self.folder / name, (self.clock(), self.clock()))

    def markers(self, task, parent, **more):
        names = {"KIND": "subagent", "STATE_ROOT": self.folder, "TASK_ID": task, "PARENT_PID": parent}
        return {f"PI_CREW_{name}": str(value) for name, value in (names | {"DEPTH": 1, "MAX_DEPTH": 2} | more).items()}

    def work(self, task, calls=1):
        for _ in range(calls):
            self.call(task, "read", f"part-{self._numbers[task]}.py", "def total(): ...")

    def api_error(self, task, times=1, error=RATE_LIMIT):
        for _ in range(times):
            self.reply(task, tokens=0, content=[], stopReason="error", errorMessage=error)

    def fail(self, task, error="Child Pi exited with 1"):
        self.start(task)
        self.finish(task, "failed", error)

    def complete_after_sigkill(self, task, pid=4_000_000):
        """The shortest way to a high alert that waits for nothing."""
        self.set_task(task, status="completed", startedAt=self.now(), finishedAt=self.now())
        self.reply(task)
        self.exit(task, pid, None, "SIGKILL")

    def resume(self, *tasks):
        self.event("run.resume_requested")
        for task in tasks:
            self.set_task(task, status="queued", startedAt=None, finishedAt=None, error=None)
        self.set_status("running", summary=None)

    def compact(self, keep):
        """Replace the event log by its last lines."""
        path = self.folder / "events.jsonl"
        draft = self.folder / "events.tmp"
        draft.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[-keep:]))
        draft.replace(path)

    def write(self, name, data, mode="ab"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(self.folder / name, mode) as file:
            file.write(data)

    def transcript(self, name):
        path = self.root / "artifacts" / self.name / "transcripts" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def started(root, name="team_20260101000000_a", leader=None):
    """A running run on the real clock, led by this process."""
    run = Crew(root, name)
    run.set_status("running")
    run.beat(leader or os.getpid())
    return run
