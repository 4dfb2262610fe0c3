"""A run's loss at some of its steps, and bringing several runs to the same steps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np

from parity.errors import UsageError

_FEWEST_POINTS = 2


@dataclass(frozen=True)
class Curve:
    """Steps count from 0, as in `parity watch`."""

    path: Path
    source: str  # what it was read as, in words
    series: str
    steps: np.ndarray
    values: np.ndarray
    is_averaged: bool = False  # each value sums up the steps since the one before
    resolution: float = 0.0  # the unit of the last digit that was printed
    # Only a watched run tells these.
    command: Sequence[str] = ()
    backend: str = ""
    is_simulated: bool = False
    checksum: int | None = None

    def __str__(self) -> str:
        points = f"{len(self.steps):,} points from step {self.steps[0]} to {self.steps[-1]}"
        return f"{self.path}: {self.series!r} of {self.source}, {points}"


def in_order(points: Iterable[tuple[int, float]]) -> tuple[np.ndarray, np.ndarray]:
    """The steps and their values. A run that has resumed goes back, and replaces what it had logged from there on."""
    kept: list[tuple[int, float]] = []
    for step, value in points:
        while kept and kept[-1][0] >= step:
            kept.pop()
        kept.append((step, value))
    return np.array([step for step, _ in kept], np.int64), np.array([value for _, value in kept], np.float64)


def aligned(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which all can be compared, and a row of values for each. Raises `UsageError` if there are none.

    Logs of single steps are compared at the steps that they share. Any others are averaged over the same intervals.
    """
    first, last = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    sparsest = min((curve.steps[(curve.steps >= first) & (curve.steps <= last)] for curve in curves), key=len)
    shared = reduce(np.intersect1d, (curve.steps for curve in curves))
    has_shared = len(shared) >= max(len(sparsest) / 10, _FEWEST_POINTS)
    if has_shared and not any(curve.is_averaged for curve in curves):
        return shared, np.array([curve.values[np.searchsorted(curve.steps, shared)] for curve in curves])
    ends = shared if has_shared else sparsest
    means = np.array([_means(curve, ends) for curve in curves])
    is_whole = np.all([np.diff(np.searchsorted(curve.steps, ends, "right"), prepend=0) for curve in curves], 0)
    # Runs that begin at different steps have different shares of the first interval.
    is_whole[:1] &= has_shared and all(curve.steps[0] <= 2 * _interval(curve) for curve in curves)
    if is_whole.sum() < _FEWEST_POINTS:
        spans = "; ".join(f"{curve.path} has steps {curve.steps[0]} to {curve.steps[-1]}" for curve in curves)
        raise UsageError(f"the runs have too few steps in common to be compared: {spans}")
    return ends[is_whole], means[:, is_whole]


def _interval(curve: Curve) -> float:
    return float(np.median(np.diff(curve.steps))) if len(curve.steps) > 1 else 0.0


def _means(curve: Curve, ends: np.ndarray) -> np.ndarray:
    intervals = np.searchsorted(ends, curve.steps)
    totals, counts = (np.bincount(intervals, weights, len(ends) + 1)[:-1] for weights in (curve.values, None))
    return totals / np.maximum(counts, 1)
