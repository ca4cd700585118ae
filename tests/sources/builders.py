"""Staged runs. A new source adds its builder to `BUILDERS`, though for a dialect its samples are enough.

A builder is made with a folder, which is then given to the source as a root, and a clock. It has:

    begin()   start a run whose prompt is PROMPT
    work()    one reply and one tool call, with PROMPT wherever the framework would keep such text
    fail()    end the run in a way that raises an alert
    files()   every file that the run's reader needs
    close()   let go of anything that it holds open
"""

from functools import partial

from tests.support.conversations import TALKS
from tests.support.crew import Crew
from tests.support.gemini import GeminiTalk
from tests.support.opencode import OpencodeTalk
from tests.support.rummy import Server

PROMPT = "Rename the zebrafish module"


class PiCrewRun:
    def __init__(self, folder, clock):
        self._run = Crew(folder / ".crew", "team_20260101000000_a", clock)

    def begin(self):
        self._run.set_status("running", goal=PROMPT)
        self._run.start("build")

    def work(self):
        self._run.reply("build", content=[{"type": "text", "text": PROMPT}])
        self._run.call("build", "bash", f"echo {PROMPT} {self._run._numbers['build']}", PROMPT)

    def fail(self):
        self._run.finish("build", "failed", "No luck")
        self._run.set_status("failed")

    def files(self):
        return [path for path in self._run.folder.rglob("*") if path.is_file()]

    def close(self):
        pass


class RummyRun:
    def __init__(self, folder, clock):
        self._server = Server(folder / "rummy.db", clock)

    def begin(self):
        self._run = self._server.run(prompt=PROMPT)

    def work(self):
        self._run.turn(reasoning=PROMPT, path=f"{PROMPT} {self._run.turns}")

    def fail(self):
        self._run.end(500, "No luck")

    def files(self):
        return list(self._server.path.parent.glob("rummy.db*"))

    def close(self):
        self._server.close()


class ConversationRun:
    def __init__(self, kind, folder, clock):
        self._talk = kind(_Stage(folder, clock), started=False)
        self._talk.root = folder

    def begin(self):
        self._talk.prompt()

    def work(self):
        self._talk.call(f"echo {PROMPT} {self._talk.replies}")
        self._talk.result(PROMPT)

    def fail(self):
        self._talk.fail("login")

    def files(self):
        return [self._talk.path]

    def close(self):
        pass


class _Stage:
    """As much of a night as a conversation with no process needs."""

    def __init__(self, folder, clock):
        self.folder = folder
        self._clock = clock

    @property
    def wall(self):
        return self._clock()


BUILDERS = {
    **{kind.source: partial(ConversationRun, kind) for kind in (*TALKS, OpencodeTalk, GeminiTalk)},
    "pi-crew": PiCrewRun,
    "rummy": RummyRun,
}
