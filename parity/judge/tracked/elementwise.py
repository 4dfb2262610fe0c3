"""Error and slope of arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from parity.judge.arithmetic import working
from parity.judge.tracked.array import (
    RULES,
    Pull,
    Tracked,
    constant,
    derive,
    detached,
    incoming,
    rounding,
    rule,
    settle,
    stored,
    unaveraged,
)

_MOST_FACTORS = 5  # a longer product is a loop, whose order the definition states


def unbroadcast(gradient: Tracked, shape: tuple[int, ...]) -> Tracked:
    if gradient.shape == shape:
        return gradient
    extra = gradient.ndim - len(shape)
    axes = (*range(extra), *(extra + i for i, size in enumerate(shape) if size == 1))
    return gradient.sum(axes).reshape(shape)


def operands(*given: Any) -> list[Tracked]:
    """As they are now: the tape outlives a later `x[i] = ...`."""
    return [operand.copy() if isinstance(operand, Tracked) else constant(operand) for operand in given]


def broadcasting(value: Any, error: Any, inputs: list[Tracked], pulls: Sequence[Pull], roundings: int) -> Tracked:
    """The result of an operation that broadcasts its inputs."""

    def link(x: Tracked, pull: Pull) -> tuple[Tracked, Pull]:
        shape = x.shape
        return x, lambda g: unbroadcast(pull(g), shape)

    return derive(value, error, map(link, inputs, pulls), roundings)


def computed(value: Any, error: Any, inputs: list[Tracked], pulls: Sequence[Pull], roundings: int) -> Tracked:
    """The same, where non-finite numbers may have got into the error."""

    def unknown() -> Any:
        return reduce(np.logical_or, [np.isinf(e) for e in map(incoming, inputs) if e is not None], False)

    return broadcasting(value, None if error is None else settle(value, error, unknown), inputs, pulls, roundings)


def carried(x: Tracked, slope: Any = None) -> Any:
    """The part of a result's error that comes from operand `x`."""
    error = incoming(x)
    if error is None:
        return 0.0
    return error if slope is None else error * np.abs(slope)


def step(value: Any) -> Any:
    """The error of one operation's own rounding. A complex one is several real ones."""
    error = rounding(value, working().step)
    return 3 * error if value.dtype.kind == "c" else error


def _saved(x: Tracked) -> Tracked:
    """An intermediate result as a gradient kernel has it: read from memory, or computed again in the tensors' dtype."""
    return stored(x) if x.node or x.ndim else x  # a constant has its rounding already


@rule("add")
def _add(a: Any, b: Any) -> Tracked:
    a, b = inputs = operands(a, b)
    value = a.value + b.value
    return computed(value, step(value) + carried(a) + carried(b), inputs, [lambda g: g] * 2, 1)


@rule("multiply")
def _multiply(a: Any, b: Any) -> Tracked:
    a, b = inputs = operands(a, b)
    value = a.value * b.value
    error = step(value) + carried(a, b.value) + carried(b, a.value)
    if a.error is not None and b.error is not None:
        error += a.error * b.error
    product = computed(value, error, inputs, [lambda g: g * _saved(b), lambda g: g * _saved(a)], 1)
    factors = (*(a.factors or [a.value]), *(b.factors or [b.value]))
    if len(factors) > 2:
        product.error = product.error + _of_another_order(factors)
    product.factors = factors if len(factors) < _MOST_FACTORS else ()
    return product


def _of_another_order(factors: Sequence[np.ndarray]) -> Any:
    """The error of multiplying the large factors first, which may overflow, or the small ones, which may underflow."""
    format = working().step
    sizes = [np.abs(factor) for factor in factors]
    large = reduce(np.multiply, (np.maximum(size, 1) for size in sizes))
    small = reduce(np.multiply, (np.minimum(size, 1) for size in sizes))
    overflows, underflows = (large > format.max) & (large < np.inf), (small < format.smallest_normal) & (large < np.inf)
    return np.where(overflows, np.inf, np.where(underflows, np.minimum(small, working().underflow(format)) * large, 0))


@rule("divide", "true_divide")
def _divide(a: Any, b: Any) -> Tracked:
    """It may be a product with the rounded reciprocal."""
    a, b = inputs = operands(a, b)
    value = a.value / b.value
    error = 2 * step(value)
    if working().averaged:  # one divisor may serve many elements
        error += np.abs(value) * working().step.unit_roundoff * unaveraged(np.abs(b.value)) * _inexact_reciprocal(b)
    if a.error is not None or b.error is not None:
        least = np.abs(b.value) - b.bound()
        may_be_zero = (least <= 0) & (b.value != 0)
        error += np.where(may_be_zero, np.inf, (carried(a) + carried(b, value)) / np.maximum(least, 0))
    return computed(value, error, inputs, [lambda g: g / _saved(b), lambda g: -g * (a / b) / _saved(b)], 2)


def _inexact_reciprocal(x: Tracked) -> Any:
    return x.error is not None or np.frexp(np.abs(x.value))[0] != 0.5


@rule("remainder")
def _remainder(a: Any, b: Any) -> Tracked:
    """`fmod` is exact, and moving its result to the divisor's side rounds once."""
    a, b = inputs = operands(a, b)
    value, times = np.remainder(a.value, b.value), detached(a) // detached(b)
    error = step(value) + carried(a) + carried(b, times.value)
    return computed(value, error, inputs, [lambda g: g, lambda g: -g * stored(times)], 1)


def _linear(function: Callable[..., Any], x: Tracked) -> Tracked:
    return derive(function(x.value), x.error, [(x, function)])


RULES["negative"] = partial(_linear, np.negative)
RULES["real"] = partial(_linear, np.real)
RULES["imag"] = partial(_linear, np.imag)
RULES["conjugate"] = RULES["conj"] = partial(_linear, np.conjugate)
RULES["positive"] = Tracked.copy
RULES["subtract"] = lambda a, b: _add(a, -constant(b))
RULES["square"] = lambda x: x * x
RULES["reciprocal"] = lambda x: 1 / x
RULES["floor_divide"] = lambda a, b: np.floor(a / b)
