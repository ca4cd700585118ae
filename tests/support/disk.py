"""The store's disk on a test's clock."""

import threading
from contextlib import contextmanager

from crewwatch.store.checkpoint import Checkpointer


class Disk(Checkpointer):
    """Real checkpoints that take no injected time. Left to race the clock, a 50 ms sync would last a minute."""

    def __init__(self, folder):
        super().__init__(folder)
        self._answers = threading.Event()
        self._answers.set()

    @contextmanager
    def stuck(self):
        """A checkpoint that starts meanwhile hangs."""
        self.done()
        self._answers.clear()
        try:
            yield
        finally:
            self._answers.set()

    def done(self, patience=0.0):
        return super().done(None if self._answers.is_set() else patience)

    def _checkpoint(self):
        self._answers.wait()
        super()._checkpoint()
