"""Error and slope of the functions that act element by element."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from parity.judge.arithmetic import working
from parity.judge.tracked.array import (
    RULES,
    Tracked,
    constant,
    derive,
    detached,
    incoming,
    plain,
    rounding,
    rule,
    settle,
    stored,
)


class _Special:
    """`scipy.special`, imported on first use because that takes longer than most checks."""

    def __getattr__(self, name: str) -> Any:
        import scipy.special

        return getattr(scipy.special, name)


special = _Special()
_LN2, _LN10, _ROOT_PI = np.log(2), np.log(10), np.sqrt(np.pi)


def _polygamma(n: int, x: Any) -> Any:
    return (-1) ** (n + 1) * special.gamma(n + 1) * special.zeta(n + 1, x) if not isinstance(x, Tracked) else (
        _function(partial(_polygamma, n), 8, [lambda x, y: _polygamma(n + 1, x)], x)
    )  # fmt: skip


def _over(top: Any, x: Any, at_zero: float) -> Any:
    zero = plain(x) == 0
    return np.where(zero, at_zero, top / np.where(zero, 1, x))


# name: (ULPs, a slope for each operand given the operands and the result). The ULPs are those of the single-precision
# table in CUDA's programming guide; functions that it lacks get those of the nearest formula. Slopes are written as
# gradient kernels compute them, from the saved result where that is usual, because their rounding counts too.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "exp": (2, lambda x, y: y),
    "exp2": (2, lambda x, y: y * _LN2),
    "expm1": (1, lambda x, y: y + 1),
    "log": (1, lambda x, y: 1 / x),
    "log2": (1, lambda x, y: 1 / (x * _LN2)),
    "log10": (2, lambda x, y: 1 / (x * _LN10)),
    "log1p": (1, lambda x, y: 1 / (1 + x)),
    "sqrt": (1, lambda x, y: 0.5 / y),
    "cbrt": (1, lambda x, y: 1 / (3 * y * y)),
    "sin": (2, lambda x, y: np.cos(x)),
    "cos": (2, lambda x, y: -np.sin(x)),
    "tan": (4, lambda x, y: 1 + y * y),
    "arcsin": (2, lambda x, y: 1 / np.sqrt(1 - x * x)),
    "arccos": (2, lambda x, y: -1 / np.sqrt(1 - x * x)),
    "arctan": (2, lambda x, y: 1 / (1 + x * x)),
    "sinh": (3, lambda x, y: np.cosh(x)),
    "cosh": (2, lambda x, y: np.sinh(x)),
    "tanh": (2, lambda x, y: 1 - y * y),
    "arcsinh": (3, lambda x, y: 1 / np.sqrt(x * x + 1)),
    "arccosh": (4, lambda x, y: 1 / np.sqrt(x * x - 1)),
    "arctanh": (3, lambda x, y: 1 / (1 - x * x)),
    "erf": (2, lambda x, y: 2 / _ROOT_PI * np.exp(-x * x)),
    "erfc": (4, lambda x, y: -2 / _ROOT_PI * np.exp(-x * x)),
    "erfinv": (2, lambda x, y: _ROOT_PI / 2 * np.exp(y * y)),
    "expit": (4, lambda x, y: y * (1 - y)),
    "gammaln": (6, lambda x, y: special.psi(x)),
    "psi": (8, lambda x, y: _polygamma(1, x)),
    "i0": (6, lambda x, y: special.i1(x)),
    "i1": (6, lambda x, y: special.i0(x) - _over(y, x, 0.5)),
    "i0e": (6, lambda x, y: special.i1e(x) - np.sign(x) * y),
    "i1e": (6, lambda x, y: special.i0e(x) - np.sign(x) * y - _over(y, x, 0.5)),
    "arctan2": (3, lambda a, b, y: b / (a * a + b * b), lambda a, b, y: -a / (a * a + b * b)),
    "hypot": (3, lambda a, b, y: a / y, lambda a, b, y: b / y),
    "power": (4, lambda a, b, y: np.where(plain(b) == 0, 0, b * a ** (b - 1)), lambda a, b, y: y * np.log(a)),
    "logaddexp": (3, lambda a, b, y: np.exp(a - y), lambda a, b, y: np.exp(b - y)),
}
polygamma = _polygamma


def unbroadcast(gradient: Tracked, shape: tuple[int, ...]) -> Tracked:
    if gradient.shape == shape:
        return gradient
    extra = gradient.ndim - len(shape)
    axes = (*range(extra), *(extra + i for i, size in enumerate(shape) if size == 1))
    return gradient.sum(axes).reshape(shape)


def _result(value: Any, error: Any, operands: list[Tracked], pulls: list[Any], roundings: int) -> Tracked:
    def unknown() -> Any:
        return reduce(np.logical_or, [np.isinf(e) for e in map(incoming, operands) if e is not None], False)

    def link(x: Tracked, pull: Any) -> Any:
        shape = x.shape
        return x, lambda g: unbroadcast(pull(g), shape)

    error = None if error is None else settle(value, error, unknown)
    return derive(value, error, map(link, operands, pulls), roundings)


def _operands(*operands: Any) -> list[Tracked]:
    return [x.copy() if isinstance(x, Tracked) else constant(x) for x in operands]  # the tape outlives `x[i] = ...`


def _carried(x: Tracked, slope: Any = None) -> Any:
    """The part of a result's error that comes from operand `x`."""
    error = incoming(x)
    if error is None:
        return 0.0
    return error if slope is None else error * np.abs(slope)


def _step(value: Any, roundings: int = 1) -> Any:
    return rounding(np.atleast_1d(value), working().step).reshape(np.shape(value)) * (
        roundings * (3 if np.iscomplexobj(value) else 1)
    )


def _function(function: Any, ulps: float, slopes: Any, *args: Any) -> Tracked:
    """A maths function: good to some ULPs, at an argument that may itself be off by a rounding."""
    formats, operands = working(), _operands(*args)
    values = [x.value for x in operands]
    value = function(*values)
    unit = formats.wide.unit_roundoff
    ulps = max(ulps, formats.declared.ulps * formats.storage.unit_roundoff / unit)
    # Vectorised libraries commonly flush a subnormal result.
    error = _step(value) + 2 * ulps * unit * np.abs(value) + formats.wide.smallest_normal
    for x, slope in zip(operands, slopes, strict=True):
        steepness = np.abs(slope(*values, value))
        error = error + np.nan_to_num(steepness * np.abs(x.value) * unit, posinf=0.0)
        if x.error is not None:
            carried = np.where(x.error == 0, 0.0, _carried(x, steepness))
            error = error + (np.fmin(carried, np.sqrt(x.error)) if function is np.sqrt else carried)

    def pull(slope: Any, g: Tracked) -> Tracked:
        return g * slope(*operands, stored(Tracked(value, error, 2)))

    return _result(value, error, operands, [partial(pull, slope) for slope in slopes], 2)


def _named(name: str, *args: Any) -> Tracked:
    ulps, *slopes = FUNCTIONS[name]
    if name == "power" and type(args[1]) is int and args[1] in (1, 2):
        return args[0] * args[0] if args[1] == 2 else args[0]
    return _function(getattr(np if name != "i0" and hasattr(np, name) else special, name), ulps, slopes, *args)


RULES.update({name: partial(_named, name) for name in FUNCTIONS})
RULES["square"] = lambda x: x * x
RULES["reciprocal"] = lambda x: 1 / x
RULES["positive"] = lambda x: x.copy()


@rule("add")
def _add(a: Any, b: Any) -> Tracked:
    a, b = operands = _operands(a, b)
    value = a.value + b.value
    return _result(value, _step(value) + _carried(a) + _carried(b), operands, [lambda g: g] * 2, 1)


@rule("subtract")
def _subtract(a: Any, b: Any) -> Tracked:
    return _add(a, -constant(b))


@rule("multiply")
def _multiply(a: Any, b: Any) -> Tracked:
    a, b = operands = _operands(a, b)
    value = a.value * b.value
    error = _step(value) + _carried(a, b.value) + _carried(b, a.value)
    if a.error is not None and b.error is not None:
        error = error + a.error * b.error
    return _result(value, error, operands, [lambda g: g * b, lambda g: g * a], 1)


@rule("divide", "true_divide")
def _divide(a: Any, b: Any) -> Tracked:
    a, b = operands = _operands(a, b)
    value = a.value / b.value
    error = _step(value, 2)  # it may be a product with the reciprocal
    if a.error is not None or b.error is not None:
        error = error + (_carried(a) + _carried(b, value)) / np.maximum(np.abs(b.value) - b.bound(), 0)
    return _result(value, error, operands, [lambda g: g / b, lambda g: -g * (a / b) / b], 2)


@rule("remainder")
def _remainder(a: Any, b: Any) -> Tracked:
    """`fmod` is exact, and moving its result to the divisor's side rounds once."""
    a, b = operands = _operands(a, b)
    value, times = np.remainder(a.value, b.value), np.floor(detached(a) / detached(b))
    error = _step(value) + _carried(a) + _carried(b, times.value)
    return _result(value, error, operands, [lambda g: g, lambda g: -g * times], 1)


@rule("negative")
def _negative(x: Tracked) -> Tracked:
    return derive(-x.value, x.error, [(x, _negative)])


def _signed(g: Tracked, sign: Any, unsure: Any = False) -> Tracked:
    """`g` times a factor of size one or less, which needs no rounding; where `unsure`, the factor may be any such."""
    error = None if g.error is None else np.where(sign == 0, 0.0, g.error)
    if np.any(unsure):
        error = np.where(unsure, (np.abs(g.value) + g.bound()) * (1 + np.abs(sign)), 0.0 if error is None else error)
    return Tracked(np.where(sign == 0, 0.0, g.value * sign), error, g.depth)


@rule("absolute", "fabs")
def _absolute(x: Tracked) -> Tracked:
    if x.value.dtype.kind == "c":
        return np.hypot(x.real, x.imag)
    value, error = x.value, x.bound()
    return derive(np.abs(value), x.error, [(x, lambda g: _signed(g, np.sign(value), np.abs(value) < error))])


@rule("copysign")
def _copysign(x: Any, sign: Any) -> Tracked:
    x, sign = operands = _operands(x, sign)
    value = np.copysign(x.value, sign.value)
    pulls = [lambda g: _signed(g, np.sign(value) * np.sign(x.value)), lambda g: _signed(g, 0)]
    return _result(value, x.error, operands, pulls, 0)


def _extreme(function: np.ufunc, a: Any, b: Any) -> Tracked:
    """At a tie, any share of the gradient is right for either operand."""
    a, b = operands = _operands(a, b)
    value = function(a.value, b.value)
    tied = np.abs(a.value - b.value) <= a.bound() + b.bound()
    error = None
    if a.error is not None or b.error is not None:
        error = np.maximum(*(np.where(tied | (value == x.value), _carried(x), 0.0) for x in operands))
    pulls = [partial(share, chosen=value == x.value, tied=tied) for x in operands]
    return _result(value, error, operands, pulls, 1)


def share(g: Tracked, chosen: Any, tied: Any) -> Tracked:
    """All of `g` where `chosen`, and anything from none to all of it where `tied`."""
    result = _signed(g, np.where(tied, 0.5, chosen))
    if np.any(tied):
        result.error = result.bound() + np.where(tied, np.abs(result.value), 0.0)
    return result


RULES.update({each.__name__: partial(_extreme, each) for each in (np.maximum, np.minimum, np.fmax, np.fmin)})


@rule("clip")
def _clip(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _staircase(function: Callable[..., Any], x: Tracked) -> Tracked:
    value, error = function(x.value), None
    if x.error is not None:
        error = np.maximum(*(np.abs(function(x.value + way * x.error) - value) for way in (-1, 1)))
    return _result(value, error, [x], [lambda g: _signed(g, 0)], 0)


RULES.update({each.__name__: partial(_staircase, each) for each in (np.floor, np.ceil, np.trunc, np.rint, np.sign)})
RULES["round"] = RULES["rint"]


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


for _each in (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal):
    RULES[_each.__name__] = partial(_compare, _each)


@rule("where")
def _where(condition: Any, a: Any, b: Any) -> Tracked:
    unsure, condition = getattr(condition, "unsure", False), np.asarray(plain(condition), bool)
    a, b = operands = _operands(a, b)
    value, error = np.where(condition, a.value, b.value), None
    if a.error is not None or b.error is not None or unsure is not False:
        error = np.where(condition, a.bound(), b.bound())
    if unsure is not False:
        error = np.where(unsure, np.abs(a.value - b.value) + a.bound() + b.bound(), error)
    pulls = [partial(share, chosen=chosen, tied=unsure) for chosen in (condition, ~condition)]
    return derive(
        value, error, [(x, partial(_pulled, pull, x.shape)) for x, pull in zip(operands, pulls, strict=True)], 1
    )


def _pulled(pull: Any, shape: tuple[int, ...], g: Tracked) -> Tracked:
    return unbroadcast(pull(g), shape)


def _part(function: Callable[..., Any], x: Tracked) -> Tracked:
    return derive(function(x.value), x.error, [(x, function)])


RULES.update({"real": partial(_part, np.real), "imag": partial(_part, np.imag)})
RULES.update(dict.fromkeys(("conjugate", "conj"), partial(_part, np.conjugate)))


def _on_values(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(np, name)(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})


# These give integers or booleans, which have neither error nor gradient.
for _name in """isnan isinf isfinite isposinf isneginf signbit isclose allclose array_equal isin iscomplexobj isreal
    logical_and logical_or logical_xor logical_not all any count_nonzero nonzero flatnonzero argwhere argmax argmin
    argsort searchsorted digitize shape ndim size""".split():  # noqa: SIM905
    RULES[_name] = partial(_on_values, _name)
