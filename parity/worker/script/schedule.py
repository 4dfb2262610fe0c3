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
        """The distance doubles at first. Later it is a quarter of the run so far, so no long stretch goes unseen."""
        if self.window:
            return step in self.window
        watched = FIRST_STEPS - 1
        while watched < step:
            watched += max(min(watched, _LONGEST_DOUBLING), watched // 4)
        return step < FIRST_STEPS or step == watched
