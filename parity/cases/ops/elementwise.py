"""Arithmetic and maths functions, element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parity.cases.declare import (
    COMPLEX,
    FLOATS,
    NUMBERS,
    SIGNED,
    among,
    between,
    binary,
    call,
    constant,
    either,
    mostly,
    nonzero,
    op,
    plain,
    positive,
    real,
    special,
    tensor,
    unary,
)
from parity.judge.tracked.elementwise import polygamma

WIDE_INTEGERS = ("int32", "int64")
above_zero, within_one = unary(mostly(positive)), unary(mostly(between(-1, 1)))


def whole(x: Any) -> bool:
    return np.asarray(plain(x)).dtype.kind in "biu"


def unless_it_overflows(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """C leaves the overflow of a signed integer undefined."""

    def truth(x: Any, y: Any) -> Any:
        if not whole(x):
            return function(x, y)
        return np.ma.masked_where(np.abs(function(x.astype(np.float64), y)) > np.iinfo(x.dtype).max, function(x, y))

    return truth


def floor_divide(x: Any, y: Any) -> Any:
    return x // y if whole(x) else np.floor(x / y)


def scale(x: Any, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True) -> Any:
    return x * scale + bias if bias_after_scale else (x + bias) * scale


def logit(x: Any, eps: float | None = None) -> Any:
    x = x if eps is None else np.clip(x, eps, 1 - constant(eps))
    return np.log(x / (1 - x))


def heaviside(x: Any, y: Any) -> Any:
    return np.where(np.isnan(x), x, np.where(x == 0, y, (x > 0).astype(plain(x).dtype)))


def nan_to_num(x: Any, nan: float = 0.0, posinf: float = 0.0, neginf: float = 0.0) -> Any:
    return np.where(np.isnan(x), nan, np.where(np.isposinf(x), posinf, np.where(np.isneginf(x), neginf, x)))


def sinc(x: Any) -> Any:
    angle = np.pi * np.where(x == 0, 1, x)
    return np.where(x == 0, 1, np.sin(angle) / angle)


op("add", np.add, binary(), dtypes=NUMBERS + COMPLEX, giant=True)
op("subtract", np.subtract, binary(), dtypes=NUMBERS + COMPLEX)
op("multiply", unless_it_overflows(np.multiply), binary(), dtypes=NUMBERS + COMPLEX)
op("divide", np.divide, binary(real, mostly(nonzero)), dtypes=FLOATS + COMPLEX)
op("floor_divide", floor_divide, binary(real, nonzero), dtypes=NUMBERS, grad=False)
op("remainder", np.remainder, binary(real, nonzero), dtypes=NUMBERS)
op("pow", np.power, binary(mostly(positive), real), kernel="elementwise_pow")
op(
    "pow",
    unless_it_overflows(np.power),
    binary(between(-5, 5), between(0, 39)),
    dtypes=WIDE_INTEGERS,
    kernel="elementwise_pow",
    name="pow.integers",
)
op(
    "pow",
    lambda x, y: x**y,
    lambda *shape: call(tensor(*shape, domain=mostly(positive)), y=1.5),
    attrs={"y": [0, 1, 2, 3, -1, 0.5, -0.5]},
    name="pow.scalar",
)
op(
    "pow",
    lambda x, y: x**y,
    lambda *shape: call(tensor(*shape, domain=nonzero), y=3),
    attrs={"y": [2, 4, -1, -2]},
    name="pow.negative",
)
op("maximum", np.maximum, binary(), dtypes=FLOATS + WIDE_INTEGERS)
op("minimum", np.minimum, binary(), dtypes=FLOATS + WIDE_INTEGERS)
op("fmax", np.fmax, binary(), dtypes=FLOATS + WIDE_INTEGERS)
op("fmin", np.fmin, binary(), dtypes=FLOATS + WIDE_INTEGERS)
op("atan2", np.arctan2, binary(broadcast=False))
op("hypot", lambda x, y: either(np.hypot(x, y), np.sqrt(x * x + y * y)), binary(), kernel="sqrt", composite=True)
op(
    "logaddexp",
    lambda x, y: either(np.logaddexp(x, y), np.log1p(np.exp(-abs(x - y))) + np.maximum(x, y)),
    binary(),
    kernel="log1p",
    composite=True,
)
op("copysign", np.copysign, binary(), without={"nan*": "a NaN's sign is not specified"})
op("heaviside", heaviside, binary())
op("gcd", np.gcd, binary(), dtypes=WIDE_INTEGERS, kernel="remainder", modes=["eager"])
op("lcm", np.lcm, binary(between(-99, 99)), dtypes=WIDE_INTEGERS, kernel="remainder", modes=["eager"])
op(
    "ldexp",
    lambda x, y: x * np.exp2(constant(y)),
    lambda *shape: (tensor(*shape), tensor(*shape, domain=among(range(-4, 5), None), grad=False)),
    dtypes=["float32", "float64"],
    kernel="elementwise_pow",
)
op(
    "lerp",
    lambda x, y, weight: either(x + weight * (y - x), y - (y - x) * (1 - weight)),
    {
        "": lambda *shape: (tensor(*shape), tensor(*shape), tensor(*shape, domain=between(-0.5, 1.5))),
        "number": lambda n=7: (tensor(3, n), tensor(n), 0.25),
    },
    without={"*inf*": "the two usual formulas differ there"},
)
op(
    "add_n",
    lambda inputs: (
        np.sum(np.stack(inputs), 0).astype(plain(inputs[0]).dtype) if whole(inputs[0]) else np.sum(np.stack(inputs), 0)
    ),
    lambda *shape, _count=3: [tensor(*shape) for _ in range(_count)],
    attrs={"_count": [1, 2, 9]},
    dtypes=FLOATS + WIDE_INTEGERS,
    composite=True,
)
op(
    "scale",
    scale,
    lambda *shape: call(tensor(*shape), scale=2.5, bias=0.75),
    attrs={"scale": [-0.1, 1.0], "bias": [0.0], "bias_after_scale": [False]},
)
op("scale", scale, lambda *shape: call(tensor(*shape), scale=3, bias=-1), dtypes=SIGNED, name="scale.integers")
op(
    "increment",
    lambda x, value=1.0: x + (int(value) if whole(x) else value),
    lambda: tensor(1),
    attrs={"value": [-3.0]},
    dtypes=FLOATS + WIDE_INTEGERS,
    grad=False,
    mutates=True,
)
op(
    "clip",
    lambda x, min=None, max=None: np.clip(x, min, max),
    lambda *shape: call(tensor(*shape), min=-1, max=2),
    attrs={"min": [None, 2], "max": [None]},
    dtypes=FLOATS + WIDE_INTEGERS,
)
op(
    "nan_to_num",
    nan_to_num,
    lambda *shape: call(tensor(*shape), posinf=8.0, neginf=-8.0),
    attrs={"nan": [2.5]},
    kernel="where",
)

op("abs", np.abs, dtypes=FLOATS + SIGNED + COMPLEX)
op("neg", np.negative, dtypes=FLOATS + SIGNED, kernel="scale")
op("sign", np.sign, dtypes=FLOATS + SIGNED, without={"nan": "Paddle and PyTorch give 0, and NumPy NaN"})
op("square", lambda x: unless_it_overflows(np.multiply)(x, x), dtypes=FLOATS + WIDE_INTEGERS + COMPLEX)
op("reciprocal", lambda x: 1 / x, unary(mostly(nonzero)))
op("sqrt", np.sqrt, above_zero)
op("rsqrt", lambda x: 1 / np.sqrt(x), above_zero)
op("floor", np.floor)
op("ceil", np.ceil)
op("trunc", np.trunc)
op("round", np.rint)
op("frac", lambda x: x - np.trunc(x), kernel="trunc")
op("deg2rad", lambda x: x * (np.pi / 180), kernel="scale")
op("rad2deg", lambda x: x * (180 / np.pi), kernel="scale")

op("exp", np.exp, dtypes=FLOATS + COMPLEX, giant=True)
op("expm1", np.expm1)
op("log", np.log, above_zero)
op("log2", np.log2, above_zero)
op("log10", np.log10, above_zero)
op("log1p", np.log1p, unary(mostly(between(-1))))
op("logit", logit, unary(between(0, 1)), attrs={"eps": [0.125]})
op("sin", np.sin, dtypes=FLOATS + COMPLEX)
op("cos", np.cos, dtypes=FLOATS + COMPLEX)
op("tan", np.tan)
op("asin", np.arcsin, within_one)
op("acos", np.arccos, within_one)
op("atan", np.arctan)
op("sinh", np.sinh)
op("cosh", np.cosh)
op("tanh", np.tanh)
op("asinh", np.arcsinh)
op("acosh", np.arccosh, unary(mostly(between(1))))
op("atanh", np.arctanh, within_one)
op(
    "stanh",
    lambda x, scale_a=0.67, scale_b=1.7159: scale_b * np.tanh(scale_a * x),
    attrs={"scale_a": [2.0], "scale_b": [-0.5]},
)
op("sinc", sinc, kernel="sin", composite=True, without={"*inf*": "the limit is 0, and the formula NaN"})

op("erf", lambda x: special.erf(x))
op("erfinv", lambda x: special.erfinv(x), within_one)
op("lgamma", lambda x: special.gammaln(x), unary(positive))
op("gammaln", lambda x: special.gammaln(x), unary(positive))
op("digamma", lambda x: special.psi(x), unary(positive))
op(
    "polygamma",
    lambda x, n: polygamma(n, x),
    lambda *shape: call(tensor(*shape, domain=positive), n=1),
    attrs={"n": [2, 3]},
)
op(
    "multigammaln",
    lambda x, p: sum(special.gammaln(x - j / 2) for j in range(p)) + p * (p - 1) / 4 * float(np.log(np.pi)),
    lambda *shape: call(tensor(*shape, domain=between(1.5)), p=3),
    kernel="lgamma",
    composite=True,
)
op("i0", lambda x: special.i0(x), without={"*inf*": "SciPy has no value there"})
op("i1", lambda x: special.i1(x), without={"*inf*": "SciPy has no value there"})
op("i0e", lambda x: special.i0e(x))
op("i1e", lambda x: special.i1e(x))
