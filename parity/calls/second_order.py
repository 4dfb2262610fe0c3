"""The gradient of a gradient, from finite differences of the definition's own gradient in float64."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from parity.cases.samples import Array, Sample

_STEP = 2.0**-20


def differenced(sample: Sample, evaluate: Callable[[Sample], list[np.ndarray]]) -> list[np.ndarray] | None:
    """The second gradient of each input, and last that of the first output's upstream. None beside a kink.

    Both are slopes along the direction that the gradients are weighted by: of the gradients, since a Hessian is
    symmetric, and of the output. `evaluate` gives the outputs or gradients of a float64 sample.
    """
    assert sample.upstream is not None
    wanting, pool = [array for array in sample.arrays if array.grad], sample.upstream.data[::-1]
    directions = {array: np.resize(pool[i:], array.data.shape).astype(np.float64) for i, array in enumerate(wanting)}

    def results_at(distance: float) -> list[np.ndarray]:
        def move(array: Array) -> Array:
            return replace(array, data=np.asarray(array.data + distance * directions[array])) if array.grad else array

        moved = sample.with_arrays(move, dtype="float64", second_order=False)
        return [*evaluate(moved), evaluate(moved.without_gradient())[0]]

    slopes = []
    for below, here, above in zip(*map(results_at, (-_STEP, 0, _STEP)), strict=True):
        left, right = (here - below) / _STEP, (above - here) / _STEP
        scale = max(np.abs(slope).max(initial=0) for slope in (here, np.minimum(abs(left), abs(right))))
        if not np.all(np.abs(left - right) <= scale / 100):
            return None
        slopes.append(np.asarray((left + right) / 2))
    return slopes
