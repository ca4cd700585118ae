"""Which file events get a pass of their own, and which wait for the next tick."""

from crewwatch.core.model.constants import NEVER
from crewwatch.system.watching import Urgency

# After a file event, further ones gather for this long.
_GATHER = 0.065
# While writes wait for the tick, the events are only checked for urgent ones, this often.
CHECK_EVERY = 1 / 3
# So many passes may come between the ticks after a start, an exit or a pause. That is a second of steady writes.
_PROMPT_PASSES = 15
_PAUSE = 1.0


class Pacing:
    """A pass costs much the same for one line as for fifty, so writes that keep coming are read once a tick."""

    def __init__(self) -> None:
        self._passes_left = 0
        self._event_t = NEVER

    def hurry(self) -> None:
        """A process has begun or ended, so what is written next should be read at once."""
        self._passes_left = _PROMPT_PASSES

    def wants_pass(self, urgency: Urgency, t: float) -> bool:
        """Call it with each batch of events."""
        if urgency is Urgency.NONE:
            return False
        if urgency is Urgency.URGENT or t - self._event_t > _PAUSE:
            self.hurry()
        self._event_t = t
        if not self._passes_left:
            return False
        self._passes_left -= 1
        return True

    @property
    def gather_for(self) -> float:
        """How long to leave the next events unread."""
        return _GATHER if self._passes_left else CHECK_EVERY
