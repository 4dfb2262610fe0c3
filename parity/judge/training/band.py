"""Free-running: a device's whole loss curve stays in the band that noisy reference runs span."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from parity.judge.training.ledger import distance, widened
from parity.judge.training.rounding import MARGIN, ULPS, Rounding, magnitude

_FIRST_RUNS, _RUNS = 2, 16
_PARTING = 2.0  # curves part at an uneven pace, so a run's distance counts this many times
_LOOK_AHEAD = 5  # steps; two honest runs that part ways need not do so at the same one


def half_width(
    shown: np.ndarray, truth: np.ndarray, run: Callable[[int], np.ndarray], rounding: Rounding
) -> np.ndarray:
    """The band's reach on each side of `truth`. `run(n)` is the loss curve of the nth noisy run."""

    def spread(number: int) -> np.ndarray:
        # Runs that have parted meet again only by chance, so the band never narrows.
        apart = np.maximum.accumulate(distance(run(number), truth))
        return _PARTING * apart[np.minimum(np.arange(apart.size) + _LOOK_AHEAD, apart.size - 1)]

    floor = ULPS * (rounding.unit * magnitude(truth) + rounding.underflow)
    first = np.max([spread(number) for number in range(_FIRST_RUNS)], axis=0)
    later = ({"loss": spread(number)} for number in range(_FIRST_RUNS, _RUNS))
    runs = itertools.chain([{"loss": first}], later)
    wide = widened({"loss": distance(shown, truth)}, {"loss": floor}, runs)["loss"]
    return np.fmax(wide, floor + MARGIN * first)
