"""What must be the same on both sides of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from parity.judge.training.ledger import Ledger, distance

RANDOM_STATE = "random state"


def compare_states(ledger: Ledger, step: int, saved: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
    """A checkpoint rounds nothing, so there is no budget."""
    for key, value in saved.items():
        if key not in loaded:
            ledger.wrong(step, key, "it was lost at the reload")
        elif error := float(distance(loaded[key], value).max(initial=0.0)):
            lost = not np.any(loaded[key]) or np.shape(loaded[key]) != np.shape(value)
            ledger.wrong(step, key, f"it was {'lost' if lost else 'changed'} at the reload", error)


def compare_draws(ledger: Ledger, step: int, uninterrupted: list[Any] | None, resumed: list[Any] | None) -> None:
    for first, second in zip(uninterrupted or (), resumed or (), strict=False):
        if distance(first["value"], second["value"]).any():
            ledger.wrong(step, RANDOM_STATE, f"{first['op']} drew other numbers than in the run that never stopped")
