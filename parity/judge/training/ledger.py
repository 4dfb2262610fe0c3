"""Comparing tensors with their budgets, and keeping the score of a run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.judge.training.rounding import MARGIN
from parity.result import Mismatch


def distance(shown: Any, truth: Any) -> np.ndarray:
    """Each element's absolute difference. Like infinities and NaNs agree; others, or another size, give infinity."""
    shown, truth = np.asarray(shown, np.float64), np.asarray(truth, np.float64)
    if shown.size != truth.size:
        return np.full(truth.shape, np.inf)
    shown = shown.reshape(truth.shape)
    with np.errstate(invalid="ignore"):
        apart = np.abs(shown - truth)
    if np.isfinite(apart).all():
        return apart
    alike = (shown == truth) | (np.isnan(shown) & np.isnan(truth))
    return np.where(alike, 0.0, np.where(np.isnan(apart), np.inf, apart))


def widened(errors: Mapping[str, Any], budgets: Mapping[str, Any], probes: Iterable[Mapping[str, Any]]) -> dict:
    """Budgets with room for the largest move of the probes.

    A probe can only widen a budget, so they are drawn only while some error exceeds its own: the verdict is the one
    that all of them would give, and an honest step seldom pays for any.
    """
    wide = dict(budgets)
    pending = iter(probes)
    while any(np.any(error > wide[key]) for key, error in errors.items()) and (moved := next(pending, None)):
        for key in wide.keys() & moved.keys():
            wide[key] = np.fmax(wide[key], budgets[key] + MARGIN * moved[key])
    return wide


@dataclass
class Ledger:
    mismatches: list[Mismatch] = field(default_factory=list)
    ratio: float = 0.0
    resolved: dict[str, bool] = field(default_factory=dict)  # whether zeros in its place would ever have failed

    def compare(self, step: int, errors: Mapping[str, Any], budgets: Mapping[str, Any], note: str = "") -> bool:
        """Enter each tensor's worst element. Returns whether all are within budget."""
        before = len(self.mismatches)
        for key, error in errors.items():
            error, budget = (np.ravel(array) for array in np.broadcast_arrays(error, budgets[key]))
            if not error.any():
                continue
            with np.errstate(all="ignore"):
                ratios = np.nan_to_num(error / budget, nan=0.0, posinf=math.inf)
            worst = int(ratios.argmax())
            self.ratio = max(self.ratio, float(ratios[worst]))
            if error[worst] > budget[worst]:
                remark = note if math.isfinite(error[worst]) else "it is not finite, or has another shape"
                self.mismatches.append(Mismatch(key, float(error[worst]), float(budget[worst]), step, note=remark))
        return len(self.mismatches) == before

    def without_repeats(self, errors: Mapping[str, Any]) -> dict[str, Any]:
        """Drops the errors of tensors that were as wrong before, since judging them would run every probe."""
        worst = {
            mismatch.tensor: mismatch.error for mismatch in sorted(self.mismatches, key=lambda mismatch: mismatch.error)
        }
        return {key: error for key, error in errors.items() if key not in worst or np.any(error > worst[key])}

    @property
    def first_and_worst(self) -> list[Mismatch]:
        """For each wrong tensor, the mismatch of its first wrong step and that of its worst."""
        firsts = {mismatch.tensor: mismatch for mismatch in reversed(self.mismatches)}
        worsts = {
            mismatch.tensor: mismatch
            for mismatch in sorted(reversed(self.mismatches), key=lambda mismatch: mismatch.error)
        }
        return [
            mismatch for mismatch in self.mismatches if mismatch in (firsts[mismatch.tensor], worsts[mismatch.tensor])
        ]

    def wrong(self, step: int, key: str, note: str, error: float = math.inf) -> None:
        """Enter a mismatch that has no budget. Only the first one for each key counts."""
        if all(mismatch.tensor != key for mismatch in self.mismatches):
            self.mismatches.append(Mismatch(key, error, step=step, note=note))

    def resolve(self, key: str, would_fail: bool) -> None:
        self.resolved[key] = self.resolved.get(key, False) or would_fail

    @property
    def unresolved(self) -> list[str]:
        return [key for key, resolved in self.resolved.items() if not resolved]
