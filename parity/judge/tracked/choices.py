"""Functions that decide: comparisons, selections and kinks. Near a tie, an honest kernel may go either way."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from parity.judge.arithmetic import working
from parity.judge.tracked.array import RULES, Tracked, constant, derive, plain, rounding, rule
from parity.judge.tracked.elementwise import broadcasting, carried, computed, operands


def _scaled(g: Tracked, factor: Any, doubt: Any = 0) -> Tracked:
    """`g` times a factor that needs no rounding, give or take `doubt`."""
    absent = factor == 0
    error = None if g.error is None else np.where(absent, 0.0, g.error)
    if np.any(doubt):
        error = np.where(doubt, np.abs(g.value) * doubt + g.bound(), 0.0 if error is None else error)
    return derive(np.where(absent, 0.0, g.value * factor), error, [(g, lambda g: g)])


def share(g: Tracked, chosen: Any, tied: Any) -> Tracked:
    """All of `g` where `chosen`, and anything from none to all of it where `tied`."""
    part = _scaled(g, np.where(tied, 0.5, chosen), 0.5 * tied)
    if np.any(tied):  # a budget takes the last rounding of every error to be the output's own
        part.error = part.error + np.where(tied & np.isfinite(part.value), rounding(part.value, working().step), 0.0)
    return part


def picked(x: Any, indices: np.ndarray, axis: int) -> Any:
    """`np.take_along_axis(x, indices, axis)`, for elements that were picked by their rank.

    Any equal element may take the gradient of a picked one, or give a zero its sign.
    """
    y: Any = np.take_along_axis(x, indices, axis)
    if not isinstance(x, Tracked):
        return y

    def doubt(g: Tracked) -> Tracked:
        lanes = np.moveaxis(x.value, axis, -1)
        order = np.argsort(lanes, -1)
        ascending, groups = np.take_along_axis(lanes, order, -1), np.empty(lanes.shape, int)
        starts = np.cumsum(np.diff(ascending, prepend=np.nan) != 0).reshape(lanes.shape)
        np.put_along_axis(groups, order, starts, -1)
        groups = np.moveaxis(groups, -1, axis)
        stakes = np.bincount(np.take_along_axis(groups, indices, axis).ravel(), np.abs(g.value).ravel(), x.size + 1)
        return Tracked(np.zeros(x.shape), np.where(np.bincount(groups.ravel())[groups] > 1, stakes[groups], 0.0))

    return derive(y.value, y.error, [(y, lambda g: g), (x, doubt)], 1)


@rule("absolute", "fabs")
def _absolute(x: Tracked) -> Tracked:
    if x.value.dtype.kind == "c":
        return np.hypot(x.real, x.imag)
    value, error = x.value, x.bound()
    return derive(np.abs(value), x.error, [(x, lambda g: _scaled(g, np.sign(value), 2 * (np.abs(value) < error)))])


@rule("copysign")
def _copysign(x: Any, sign: Any) -> Tracked:
    x, sign = inputs = operands(x, sign)
    value = np.copysign(x.value, sign.value)
    pulls = [lambda g: _scaled(g, np.sign(value) * np.sign(x.value)), lambda g: _scaled(g, 0)]
    return computed(value, x.error, inputs, pulls, 0)


def _extreme(function: np.ufunc, a: Any, b: Any) -> Tracked:
    a, b = inputs = operands(a, b)
    value = function(a.value, b.value)
    tied = np.abs(a.value - b.value) <= a.bound() + b.bound()
    error = None
    if a.error is not None or b.error is not None:
        error = np.maximum(*(np.where(tied | (value == operand.value), carried(operand), 0.0) for operand in inputs))
    return computed(
        value, error, inputs, [partial(share, chosen=value == operand.value, tied=tied) for operand in inputs], 1
    )


@rule("clip")
def _clip(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _staircase(function: Callable[..., Any], x: Tracked) -> Tracked:
    value, error = function(x.value), None
    if x.error is not None:
        error = np.maximum(*(np.abs(function(x.value + way * x.error) - value) for way in (-1, 1)))
    # Libraries differ on the sign of a zero here.
    return computed(value, error, [x], [lambda g: _scaled(g, 0)], 1)


class Decision(np.ndarray):
    """A comparison's result, which remembers where rounding could have turned it the other way."""

    unsure: Any = False

    def __and__(self, other: Any) -> Any:
        return _decision(np.asarray(self) & np.asarray(other), self.unsure | getattr(other, "unsure", False))

    def __or__(self, other: Any) -> Any:
        return _decision(np.asarray(self) | np.asarray(other), self.unsure | getattr(other, "unsure", False))

    def __invert__(self) -> Any:
        return _decision(~np.asarray(self), self.unsure)


def _decision(outcome: Any, unsure: Any) -> np.ndarray:
    if not np.any(unsure):
        return np.asarray(outcome)
    decision = np.asarray(outcome).view(Decision)
    decision.unsure = unsure
    return decision


def _compare(function: np.ufunc, a: Any, b: Any) -> np.ndarray:
    a, b = constant(a), constant(b)
    if a.error is None and b.error is None:
        return function(a.value, b.value)
    margin = a.bound() + b.bound()
    return _decision(function(a.value, b.value), (np.abs(a.value - b.value) <= margin) & (margin > 0))


@rule("where")
def _where(condition: Any, a: Any, b: Any) -> Tracked:
    unsure, condition = getattr(condition, "unsure", False), np.asarray(plain(condition), bool)
    a, b = inputs = operands(a, b)
    value, error = np.where(condition, a.value, b.value), None
    if a.error is not None or b.error is not None or unsure is not False:
        error = np.where(condition, a.bound(), b.bound())
    if unsure is not False:
        gap = np.where(a.value == b.value, 0.0, np.abs(a.value - b.value))
        error = np.where(unsure, np.where(np.isnan(gap), np.inf, gap) + a.bound() + b.bound(), error)
    pulls = [partial(share, chosen=chosen, tied=unsure) for chosen in (condition, ~condition)]
    return broadcasting(value, error, inputs, pulls, 1)


def _on_values(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(np, name)(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})


_each: Any
for _each in (np.maximum, np.minimum, np.fmax, np.fmin):
    RULES[_each.__name__] = partial(_extreme, _each)
for _each in (np.floor, np.ceil, np.trunc, np.rint, np.sign):
    RULES[_each.__name__] = partial(_staircase, _each)
RULES["round"] = RULES["rint"]
for _each in (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal):
    RULES[_each.__name__] = partial(_compare, _each)
# These give integers or booleans, which have neither error nor gradient.
for _name in """isnan isinf isfinite isposinf isneginf signbit isclose allclose array_equal isin iscomplexobj isreal
    logical_and logical_or logical_xor logical_not all any count_nonzero nonzero flatnonzero argwhere argmax argmin
    argsort searchsorted digitize shape ndim size""".split():  # noqa: SIM905
    RULES[_name] = partial(_on_values, _name)
