"""What the broker has refused lately, and when to offer it again.

A broker refuses a message by answering with a reason, or by hanging up. A hang-up may mean that the topic is denied,
that the message is too large, or that the network failed. They are told apart like this:

- The first hang-up proves nothing, so the message is sent again at once.
- After the second, its group pauses for messages of that size and over. Smaller ones and other groups go on.
- If the group takes a smaller message, and the broker still keeps hanging up on this one, then it is too large.

A group is a set of topics that an ACL is likely to treat alike.
"""

from dataclasses import dataclass, field

_FIRST_PAUSE = 2.0
_PAUSE_AFTER_DENIAL = 5.0
_HANG_UPS_THAT_PROVE = 3


@dataclass(slots=True)
class _Suspect:
    """A message that the broker has hung up on."""

    size: int
    hang_ups: int = 0
    # Counted from the time that its group took a smaller message.
    hang_ups_since_smaller: int | None = None


@dataclass(slots=True)
class _TopicGroup:
    problem: str | None = None
    paused_until: float = 0.0
    paused_from_size: int = 0
    suspects: dict[object, _Suspect] = field(default_factory=dict)


class Refusals:
    """A message is named by its group and a `key` within it. Times are monotonic."""

    def __init__(self, longest_pause: float) -> None:
        self._longest_pause = longest_pause
        self._groups: dict[str, _TopicGroup] = {}

    def problem(self) -> str | None:
        return next((group.problem for group in self._groups.values() if group.problem), None)

    def retry_t(self, name: str) -> float | None:
        """When a refused group's pause ends. None if the broker is not refusing it."""
        group = self._groups.get(name)
        return group.paused_until if group and group.problem else None

    def is_paused(self, name: str, size: int, t: float) -> bool:
        group = self._groups.get(name)
        return group is not None and t < group.paused_until and size >= group.paused_from_size

    def is_too_large(self, name: str, key: object) -> bool:
        group = self._groups.get(name)
        if group is None or key not in group.suspects:
            return False
        return (group.suspects[key].hang_ups_since_smaller or 0) >= _HANG_UPS_THAT_PROVE

    def accepted(self, name: str, key: object, size: int) -> None:
        if name not in self._groups:
            return
        for suspect in self._groups[name].suspects.values():
            if size < suspect.size and suspect.hang_ups_since_smaller is None:
                suspect.hang_ups_since_smaller = 0
        self.forget(name, key)

    def denied(self, name: str, problem: str, t: float) -> None:
        """The broker gave a reason, which holds for a message of any size."""
        self._groups[name] = _TopicGroup(problem, paused_until=t + _PAUSE_AFTER_DENIAL)

    def hung_up(self, name: str, key: object, size: int, problem: str, t: float) -> None:
        group = self._groups.setdefault(name, _TopicGroup())
        suspect = group.suspects.setdefault(key, _Suspect(size))
        suspect.hang_ups += 1
        if suspect.hang_ups_since_smaller is not None:
            suspect.hang_ups_since_smaller += 1
        if suspect.hang_ups > 1:
            pause = _FIRST_PAUSE * 2 ** min(suspect.hang_ups - 2, 10)
            group.problem = problem
            group.paused_until = t + min(pause, self._longest_pause)
            group.paused_from_size = size

    def forget(self, name: str, key: object) -> None:
        """The message is no longer waiting."""
        if name in self._groups:
            self._groups[name].suspects.pop(key, None)
            if not self._groups[name].suspects:
                del self._groups[name]

    def keep_only(self, waiting: set[tuple[str, object]]) -> None:
        """Forget whatever is not among these groups and keys, such as a run that has ended."""
        names = {name for name, _ in waiting}
        for name, group in list(self._groups.items()):
            if name not in names:
                del self._groups[name]
                continue
            for key in list(group.suspects):
                if (name, key) not in waiting:
                    self.forget(name, key)

    def clear(self) -> None:
        self._groups.clear()
