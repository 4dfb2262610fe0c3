"""The budgets of an optimizer's update, and the rule of the loss scaler."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from parity.judge.training.rounding import ULPS, Rounding, format_of, magnitude, peak


def budget(before: Any, shown: Any, truth: np.ndarray, rounding: Rounding, parameters: int) -> np.ndarray:
    """A few roundings of each element, and a few more of the tensor's largest change.

    Clipping and LAMB scale that change by a norm, whose error grows as the root of the number of parameters.
    """
    stored = format_of(shown)
    if stored is None:
        return np.zeros(truth.shape)
    before = np.asarray(before, np.float64).reshape(truth.shape)
    unit = max(stored.unit_roundoff, rounding.wide)
    of_element = (2 * unit + ULPS * rounding.wide) * np.maximum(magnitude(before), magnitude(truth))
    of_change = (ULPS * unit + (ULPS**2 + math.sqrt(parameters)) * rounding.wide) * peak(truth - before)
    return of_element + (of_change + rounding.underflow_of(stored))


def resolution(before: Any, after: Any, rounding: Rounding) -> np.ndarray:
    """How much of a stored tensor's change may be rounding."""
    stored = format_of(after)
    assert stored is not None
    size = np.maximum(magnitude(before).reshape(np.shape(after)), magnitude(after))
    return (2 * stored.unit_roundoff + ULPS * rounding.wide) * size + stored.smallest_subnormal


def scaler_after(before: Mapping[str, Any], overflowed: bool, settings: Mapping[str, Any]) -> dict[str, float]:
    """The state of a loss scaler after one step."""
    scale, good, bad = (float(np.sum(before.get(f"scaler/{key}", 0))) for key in ("scale", "good_steps", "bad_steps"))
    if settings["use_dynamic_loss_scaling"]:
        good, bad = (0, bad + 1) if overflowed else (good + 1, 0)
        if bad == settings["decr_every_n_nan_or_inf"]:
            scale, bad = scale * settings["decr_ratio"], 0
        if good == settings["incr_every_n_steps"]:
            scale, good = scale * settings["incr_ratio"], 0
    return {"scaler/scale": scale, "scaler/good_steps": good, "scaler/bad_steps": bad}
