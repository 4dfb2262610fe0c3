"""Functions whose steps are not spelled out, such as factorizations: their error is normwise, and measured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from parity.judge.arithmetic import working
from parity.judge.tracked.array import Tracked, constant, derive

PROBES = 3  # perturbed evaluations that estimate the conditioning
ROUNDINGS = 8  # the backward error of a stable algorithm, in roundings for each √n
UNKNOWN_ROUNDINGS = 32  # of a typical element, for an op whose steps are not known
_NUDGE = 1e-7  # large enough to stand clear of float64's own noise


def _largest(values: Any) -> float:
    sizes = np.abs(values)
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def _backward_error(shape: tuple[int, ...]) -> float:
    coarsest = working().operand or working().wide  # solvers are made of matrix products
    return ROUNDINGS * np.sqrt(max(shape[-2:], default=1)) * coarsest.unit_roundoff


def normwise(x: Any) -> Any:
    """`x` with the error of a backward-stable algorithm: some roundings of its largest element, on every element."""
    if not isinstance(x, Tracked):
        return x
    error = x.bound() + _backward_error(x.shape) * _largest(x.value)
    return derive(x.value, np.where(np.isfinite(x.value), error, 0.0), [(x, lambda g: g)], 2)


def of_unknown_steps(truth: np.ndarray, moves: Any, is_gradient: bool) -> Tracked:
    """A float64 result of an op with no definition. `moves` is its change for a relative change of the inputs."""
    formats, size = working(), np.nan_to_num(np.abs(truth), posinf=0.0)
    scale = size + np.sqrt(np.mean(size**2)) + np.nan_to_num(moves, posinf=0.0)
    # A gradient may start from the rounded output, and any step may be a product.
    unit = UNKNOWN_ROUNDINGS * formats.wide.unit_roundoff
    unit += 4 * formats.storage.unit_roundoff if is_gradient else 2 * formats.step.unit_roundoff
    unit += 4 * formats.operand.unit_roundoff if formats.operand else 0
    return Tracked(truth, unit * scale + formats.wide.smallest_normal, 2)


def opaque(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)` for plain NumPy or SciPy code that is smooth, and gives a float array or a tuple of them.

    The error is how far the result moves when the inputs move by a stable algorithm's backward error. The gradient
    comes from finite differences, at four evaluations for each input element, so keep the inputs small.
    """
    if not any(isinstance(array, Tracked) for array in arrays):
        return function(*arrays)
    sources = [constant(array).copy() for array in arrays]
    values = [source.value for source in sources]
    result = function(*values)
    several = isinstance(result, tuple | list)

    def evaluate(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(output) for output in (function(*inputs) if several else [function(*inputs)])]

    outputs = [np.asarray(output) for output in (result if several else [result])]
    relative = max(
        _backward_error(source.shape) + _largest(source.bound()) / (_largest(source.value) or 1) for source in sources
    )
    random, moves = np.random.default_rng(0), np.zeros(len(outputs))
    for _ in range(PROBES):
        nudged = evaluate([value + _NUDGE * _largest(value) * random.choice([-1, 1], value.shape) for value in values])
        moves = np.maximum(moves, [_largest(new - old) / _NUDGE for new, old in zip(nudged, outputs, strict=True)])

    @cache
    def jacobians(source: int) -> list[tuple[np.ndarray, np.ndarray]]:
        def function(x: np.ndarray) -> list[np.ndarray]:
            return evaluate([*values[:source], x, *values[source + 1 :]])

        return _jacobians(function, values[source], outputs, moves)

    def pull(source: int, part: int, g: Tracked) -> Tracked:
        slopes, doubt = jacobians(source)[part]
        weights, size = g.value.ravel(), _largest(outputs[part])
        # The gradient's own conditioning is taken to be that of the result, from whose stored value it may start.
        unit = relative + working().storage.unit_roundoff
        error = _largest(np.abs(slopes) @ np.abs(weights)) * unit * (1 + (moves[part] / size if size else 0))
        error = error + doubt @ np.abs(weights) + np.abs(slopes) @ np.ravel(g.bound() + np.zeros(g.shape))
        return Tracked((slopes @ weights).reshape(values[source].shape), error.reshape(values[source].shape), 2)

    tracked = [
        derive(
            output,
            np.where(np.isfinite(output), relative * (moves[part] + _largest(output)), 0.0),
            [(source, partial(pull, i, part)) for i, source in enumerate(sources)],
            2,
        )
        for part, output in enumerate(outputs)
    ]
    return tuple(tracked) if several else tracked[0]


def _jacobians(
    function: Any, x: np.ndarray, outputs: list[np.ndarray], moves: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each output: central differences, one row for each element of `x`, and how far off they may be.

    Each evaluation has its own rounding error, which the function's conditioning, `moves`, magnifies.
    """
    step = 2.0**-17 * (_largest(x) or 1)
    slopes = [np.zeros((2, x.size, output.size)) for output in outputs]
    for i in range(x.size):
        for scale in (1, 2):
            nudge = np.zeros(x.shape)
            nudge.flat[i] = scale * step
            for slope, above, below in zip(slopes, function(x + nudge), function(x - nudge), strict=True):
                slope[scale - 1, i] = np.ravel(above - below) / (2 * scale * step)
    noise = [(2.0**-48 * _largest(y) + 2.0**-51 * moved) / step for y, moved in zip(outputs, moves, strict=True)]
    return [(fine, np.abs(fine - coarse) + floor) for (fine, coarse), floor in zip(slopes, noise, strict=True)]
