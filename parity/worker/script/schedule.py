"""Which of a script's steps are watched."""

from __future__ import annotations

from dataclasses import dataclass

FIRST_STEPS = 3
_LONGEST_DOUBLING = 64  # steps


@dataclass(frozen=True)
class Schedule:
    """The user's own window of steps. With none, it is the first steps, and then steps at growing distances."""

    window: range | None

    @property
    def start(self) -> int:
        return self.window.start if self.window else 0

    def has(self, step: int) -> bool:
        if self.window:
            return step in self.window
        watched = FIRST_STEPS - 1
        while watched < step:
            watched = next_after(watched)
        return step < FIRST_STEPS or step == watched


def next_after(count: int) -> int:
    """The distance doubles at first. Later it is a quarter of the count so far, so no long stretch goes unseen."""
    return count + max(min(count, _LONGEST_DOUBLING), count // 4)
