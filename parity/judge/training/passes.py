"""The budgets of a forward and backward pass: losses, gradients, buffers and held-out outputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parity.judge.training.ledger import Ledger, distance, widened
from parity.judge.training.rounding import MARGIN, PROBES, ULPS, Rounding, Tolerance, format_of, peak
from parity.protocol.training import ProbeShift, State, kind_of

_SURVEY_EVERY = 10  # steps
_NEGLIGIBLE = 1e-5  # of the largest gradient. A bias before batch norm has no true gradient for a device to get wrong


class Probes:
    """Noisy repetitions of one pass, run when first asked for."""

    def __init__(self, run: Callable[[int], ProbeShift]) -> None:
        self.get = functools.cache(run)

    def moves(self, count: int = PROBES) -> Any:
        return (self.get(number).by for number in range(count))


class Passes:
    """Each tensor has one budget for all its elements, since a sum's error follows its terms and not its value."""

    def __init__(self, ledger: Ledger, tolerance: Tolerance | None) -> None:
        self._ledger, self._tolerance = ledger, tolerance
        self._surveyed: dict[str, tuple[float, float]] = {}  # a probe's move, and the tensor's size at the time
        self._count = itertools.count()

    def judge(
        self,
        step: int,
        shown: Mapping[str, Any],
        truth: Mapping[str, Any],
        probes: Probes,
        rounding: Rounding,
        slack: Mapping[str, Any] | None = None,
        note: str = "",
    ) -> bool:
        """`slack` is how finely the device shows a tensor, where it was inferred."""
        errors = self._ledger.without_repeats({key: distance(value, truth[key]) for key, value in shown.items()})
        sizes = {key: peak(truth[key]) for key in shown}
        if self._tolerance:
            budgets = {key: self._tolerance.budget(truth[key]) + (slack or {}).get(key, 0.0) for key in shown}
            self._resolve(truth, sizes, budgets)
            return self._ledger.compare(step, errors, budgets, note)
        floors = {key: _floor(key, shown[key], sizes[key], rounding) + (slack or {}).get(key, 0.0) for key in shown}
        if next(self._count) % _SURVEY_EVERY == 0 or shown.keys() - self._surveyed.keys():
            first, opposite = probes.moves(2)
            # A tie is crossed by only one of the two, and belongs to this step alone.
            self._surveyed |= {key: (min(first.get(key, 0), opposite.get(key, 0)), sizes[key]) for key in shown}
            # Twice again: all the probes together would go about that much further than one pair.
            likely = {key: 2 * MARGIN * max(first.get(key, 0), opposite.get(key, 0)) for key in shown}
            self._resolve(truth, sizes, {key: floors[key] + likely[key] for key in shown})
        standing = {key: floors[key] + MARGIN * self._surveyed_move(key, sizes[key]) for key in shown}
        exceeding = {key: error for key, error in errors.items() if np.any(error > standing[key])}
        return self._ledger.compare(
            step, errors, standing | widened(exceeding, _restricted(floors, exceeding), probes.moves()), note
        )

    def _surveyed_move(self, key: str, size: float) -> float:
        """The latest survey's move, less if the tensor has shrunk since."""
        moved, then = self._surveyed[key]
        return moved * min(size / then, 1.0) if then and np.isfinite(moved) else 0.0

    def _resolve(self, truth: Mapping[str, Any], sizes: Mapping[str, float], budgets: Mapping[str, Any]) -> None:
        largest = max((size for key, size in sizes.items() if kind_of(key) is State.GRADIENT), default=0.0)
        for key, size in sizes.items():
            if key == "loss" or (kind_of(key) is State.GRADIENT and size > _NEGLIGIBLE * largest):
                self._ledger.resolve(key, bool(np.any(np.abs(truth[key]) > budgets[key])))


def _restricted(values: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: values[key] for key in keys}


def _floor(key: str, shown: Any, size: float, rounding: Rounding) -> float:
    if kind_of(key) is State.BUFFER:
        stored = format_of(shown)
        return ULPS * (stored.unit_roundoff * size + stored.smallest_subnormal) if stored else 0.0
    return ULPS * (
        rounding.unit * size + rounding.any_underflow / (rounding.loss_scale if kind_of(key) is State.GRADIENT else 1)
    )
