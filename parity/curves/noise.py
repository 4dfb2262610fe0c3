"""The band in which honest runs lie, and where a run leaves it.

Rounding makes two honest runs part more and more, in bursts. So the band at a step is a multiple of the widest that the
references are apart around it, and well after it. It is drawn twice: for single points, and for means of many, in which
scatter cancels and a drift stays.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

LEAST = 0.001  # of the loss; references that happen to agree more closely than this do not bound a third run
_FOR_MEANS, _FOR_POINTS = 2.5, 6.0  # times the references' widest gap
_OCTAVES = (-1, 2)  # of steps, before and after; another honest run may have its first burst four times as early
_WINDOWS = 10  # a mean covers this share of the points
_UNPARTED = LEAST / 20
_LARGEST_BURST = 100  # times the band
_ONE_SIDED = 0.8  # of the points, from where it leaves


class Departure(StrEnum):
    DRIFT = "a steady drift"
    SCATTER = "scatter"
    NOT_FINITE = "a loss that is not finite"


@dataclass(frozen=True)
class Band:
    run: np.ndarray
    centre: np.ndarray
    reach: np.ndarray  # to either side

    @property
    def shares(self) -> np.ndarray:
        """How far out the run is at each point. 1 is the band's edge."""
        return np.abs(self.run - self.centre) / np.maximum(self.reach, np.finfo(float).tiny)

    @property
    def first_outside(self) -> int | None:
        return int(outside[0]) if (outside := np.flatnonzero(self.shares > 1)).size else None


@dataclass(frozen=True)
class Comparison:
    points: Band
    means: Band  # each of the `window` points up to it
    window: int
    agreement: float  # the widest gap between the references' means, as a share of the loss

    @property
    def departure(self) -> tuple[int, Departure] | None:
        """The first point that is outside, and how."""
        firsts = [first for band in (self.points, self.means) if (first := band.first_outside) is not None]
        if not firsts:
            return None
        gaps = (self.points.run - self.points.centre)[min(firsts) :]
        is_one_sided = abs(gaps.sum()) >= _ONE_SIDED * np.abs(gaps).sum()
        stays_out = np.mean(self.means.shares[min(firsts) :] > 1) > 2 / _WINDOWS
        return min(firsts), Departure.DRIFT if is_one_sided and stays_out else Departure.SCATTER

    @property
    def may_be_a_burst(self) -> bool:
        """References that have never parted do not show how far honest runs scatter once they have."""
        is_scatter = self.departure is not None and self.departure[1] is Departure.SCATTER
        return is_scatter and self.agreement < _UNPARTED and float(self.means.shares.max()) < _LARGEST_BURST


def compare(run: np.ndarray, references: np.ndarray, resolution: float, rtol: float | None) -> Comparison:
    """All values are finite. `rtol` is a share of the loss that is allowed whatever the references show."""
    window = max(len(run) // _WINDOWS, 1)
    means = np.array([_moving_mean(values, window) for values in references])
    size = np.maximum(_moving_mean(np.abs(references).mean(0), window), np.finfo(float).tiny)

    def band(own: np.ndarray, others: np.ndarray, times: float) -> Band:
        centre = others.mean(0)
        widest = _widest_nearby(np.ptp(others, axis=0) / size, window)
        least = rtol * np.abs(centre) if rtol is not None else LEAST * times / _FOR_MEANS * size
        return Band(own, centre, np.maximum(times * widest * size, least) + resolution)

    agreement = float(np.max(np.ptp(means, axis=0) / size))
    return Comparison(
        band(run, references, _FOR_POINTS), band(_moving_mean(run, window), means, _FOR_MEANS), window, agreement
    )


def _widest_nearby(gaps: np.ndarray, window: int) -> np.ndarray:
    """An early spike in one reference must not widen the band for good."""
    octaves = np.log2(np.arange(len(gaps)) / window + 1).astype(int)
    nearby = [gaps[(octaves >= own + _OCTAVES[0]) & (octaves <= own + _OCTAVES[1])] for own in range(octaves[-1] + 1)]
    return np.array([own.max(initial=0) for own in nearby])[octaves]


def _moving_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Each point has the mean of the window that ends there. The first window stands for all of its points."""
    totals = np.cumsum(np.r_[0, values])
    means = (totals[window:] - totals[:-window]) / window
    return np.r_[np.full(window - 1, means[0]), means]
