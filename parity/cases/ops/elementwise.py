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
    or_backward,
    polygamma,
    positive,
    real,
    special,
    stored,
    tensor,
    unary,
)

WIDE_INTEGERS = ("int32", "int64")
DIVIDED_INFINITY = {"*inf*": "floor(x / y) and Python's x // y differ there"}
TENSOR_POWER = {"kernel": "elementwise_pow", "without": {"in-place": "pow_ takes only a number"}}
above_zero, within_one = unary(mostly(positive)), unary(mostly(between(-1, 1)))


def unless_it_overflows(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """C leaves the overflow of a signed integer undefined."""

    def truth(x: Any, y: Any) -> Any:
        if not isinstance(x, np.ndarray) or x.dtype.kind == "f":
            return function(x, y)
        return np.ma.masked_where(np.abs(function(x.astype(np.float64), y)) > np.iinfo(x.dtype).max, function(x, y))

    return truth


def scale(x: Any, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True) -> Any:
    if x.dtype.kind in "iu":  # a kernel holds both numbers in the tensor's dtype
        scale, bias = int(scale), int(bias)
    if bias_after_scale:
        return x * scale + bias
    return either((x + bias) * scale, x * scale + constant(bias) * scale)  # oneDNN scales the bias beforehand


def logit(x: Any, eps: float | None = None) -> Any:
    x = x if eps is None else np.clip(x, eps, 1 - constant(eps))
    return np.log(stored(x / stored(1 - x)))


def power(x: Any, y: float) -> Any:
    """Kernels turn small powers into products, roots and reciprocals."""
    return x ** float(y) if y in (0, 1, 2, 0.5) else either(x**y, stored(x ** (y - 1)) * x)


def heaviside(x: Any, y: Any) -> Any:
    return np.where(x == 0, y, x > 0)


def nan_to_num(x: Any, nan: float = 0.0, posinf: float = 0.0, neginf: float = 0.0) -> Any:
    return np.where(np.isnan(x), nan, np.where(np.isposinf(x), posinf, np.where(np.isneginf(x), neginf, x)))


def sinc(x: Any) -> Any:
    angle = np.pi * np.where(x == 0, 1, x)
    return np.where(x == 0, 1, np.sin(angle) / angle)


def logaddexp(x: Any, y: Any) -> Any:
    return either(np.logaddexp(x, y), np.log1p(np.exp(-abs(x - y))) + np.maximum(x, y))


def lerp(x: Any, y: Any, weight: Any) -> Any:
    return either(x * (1 - weight) + y * weight, either(x + weight * (y - x), y - (y - x) * (1 - weight)))


def multigammaln(x: Any, p: int) -> Any:
    return sum(special.gammaln(x - j / 2) for j in range(p)) + p * (p - 1) / 4 * float(np.log(np.pi))


def with_attrs(domain: Any = real, **attrs: Any) -> Any:
    return lambda *shape: call(tensor(*shape, domain=domain), **attrs)


def hypot(x: Any, y: Any) -> Any:
    def of_y(x: Any) -> Any:
        return or_backward(lambda y: np.sqrt(x * x + y * y), y, lambda g, length: g * y / length)

    x, y = np.broadcast_arrays(x, y)
    return or_backward(of_y, x, lambda g, length: g * x / length)


def rsqrt(x: Any) -> Any:
    """The power has the short gradient that kernels use, and the quotient the right value at -0 and -inf."""
    quotient = 1 / stored(np.sqrt(x))
    power = or_backward(lambda x: x**-0.5, x, lambda g, y: -0.5 * g * y * y * y)
    return np.where(x > 0, either(power, quotient), quotient)


def pointwise(*args: Any, **kwargs: Any) -> None:
    op(*args, pointwise=True, **kwargs)


pointwise("add", np.add, binary(), dtypes=NUMBERS + COMPLEX, giant=True, ieee=True)
pointwise("subtract", np.subtract, binary(), dtypes=NUMBERS + COMPLEX, ieee=True)
pointwise("multiply", unless_it_overflows(np.multiply), binary(), dtypes=NUMBERS + COMPLEX, ieee=True)
pointwise("divide", np.divide, binary(real, mostly(nonzero)), dtypes=FLOATS + COMPLEX, ieee=True)
pointwise(
    "floor_divide",
    np.floor_divide,
    binary(real, nonzero),
    dtypes=NUMBERS,
    grad=False,
    composite=True,
    without=DIVIDED_INFINITY,
)
pointwise("remainder", np.remainder, binary(real, nonzero), dtypes=NUMBERS)
pointwise("pow", np.power, binary(mostly(positive), real), **TENSOR_POWER)
pointwise(
    "pow",
    unless_it_overflows(np.power),
    binary(between(-5, 5), between(0, 39)),
    dtypes=WIDE_INTEGERS,
    name="pow.integers",
    **TENSOR_POWER,
)
pointwise(
    "pow",
    power,
    with_attrs(mostly(positive), y=1.5),
    attrs={"y": [0, 1, 2, 3, -1, 0.5, -0.5]},
    name="pow.scalar",
    without={"*inf*/y=*0.5*": "pow and sqrt differ at -inf", "zeros/y=-*": "and at -0", "ties/y=-*": "and at -0"},
)
pointwise("pow", power, with_attrs(nonzero, y=3), attrs={"y": [2, 4, -1, -2]}, name="pow.negative")
pointwise("maximum", np.maximum, binary(), dtypes=FLOATS + WIDE_INTEGERS)
pointwise("minimum", np.minimum, binary(), dtypes=FLOATS + WIDE_INTEGERS)
pointwise("fmax", np.fmax, binary(), dtypes=FLOATS + WIDE_INTEGERS)
pointwise("fmin", np.fmin, binary(), dtypes=FLOATS + WIDE_INTEGERS)
pointwise("atan2", np.arctan2, binary(broadcast=False))
pointwise("hypot", hypot, binary(), kernel="sqrt", composite=True)
pointwise("logaddexp", logaddexp, binary(), kernel="log1p", composite=True)
pointwise("copysign", np.copysign, binary(), without={"nan*": "a NaN's sign is not specified"})
pointwise("heaviside", heaviside, binary(), without={"nan*": "Paddle and PyTorch give 0, and NumPy NaN"})
pointwise("gcd", np.gcd, binary(), dtypes=WIDE_INTEGERS, kernel="remainder", modes=["eager"])
pointwise("lcm", np.lcm, binary(between(-99, 99)), dtypes=WIDE_INTEGERS, kernel="remainder", modes=["eager"])
pointwise(
    "ldexp",
    lambda x, y: x * np.exp2(y),
    binary(real, among(range(-4, 5), None)),
    dtypes=["float32", "float64"],
    kernel="elementwise_pow",
)
pointwise(
    "lerp",
    lerp,
    {
        "": lambda *shape: (tensor(*shape), tensor(*shape), tensor(*shape, domain=between(-0.5, 1.5))),
        "number": lambda n=7: (tensor(3, n), tensor(n), 0.25),
    },
    without={"*inf*": "the two usual formulas differ there"},
)
pointwise(
    "add_n",
    sum,
    lambda *shape, _count=3: [tensor(*shape) for _ in range(_count)],
    attrs={"_count": [1, 2, 9]},
    dtypes=FLOATS + WIDE_INTEGERS,
    composite=True,
)
pointwise(
    "scale",
    scale,
    with_attrs(scale=2.5, bias=0.75),
    attrs={"scale": [-0.1, 1.0], "bias": [0.0], "bias_after_scale": [False]},
)
pointwise("scale", scale, with_attrs(scale=3, bias=-1), dtypes=SIGNED, name="scale.integers")
pointwise(
    "increment",
    lambda x, value=1: x + value,
    lambda: tensor(1),
    attrs={"value": [-3]},
    dtypes=FLOATS + WIDE_INTEGERS,
    grad=False,
    mutates=True,
)
pointwise(
    "clip",
    lambda x, min, max: np.clip(x, min, max),
    with_attrs(min=-1, max=2),
    attrs={"min": [None, 2], "max": [None]},
    dtypes=FLOATS + WIDE_INTEGERS,
)
pointwise("nan_to_num", nan_to_num, with_attrs(posinf=8.0, neginf=-8.0), attrs={"nan": [2.5]}, kernel="where")

pointwise("abs", np.abs, dtypes=FLOATS + SIGNED + COMPLEX)
pointwise("neg", np.negative, dtypes=FLOATS + SIGNED, kernel="scale")
pointwise("sign", np.sign, dtypes=FLOATS + SIGNED, without={"nan": "Paddle and PyTorch give 0, and NumPy NaN"})
pointwise("square", lambda x: unless_it_overflows(np.multiply)(x, x), dtypes=FLOATS + WIDE_INTEGERS + COMPLEX)
pointwise("reciprocal", lambda x: 1 / x, unary(mostly(nonzero)))
pointwise("sqrt", np.sqrt, above_zero, ieee=True)
pointwise("rsqrt", rsqrt, above_zero)
pointwise("floor", np.floor, ieee=True)
pointwise("ceil", np.ceil, ieee=True)
pointwise("trunc", np.trunc, ieee=True)
pointwise("round", np.rint, ieee=True)
pointwise("frac", lambda x: x - np.trunc(x), kernel="trunc")
pointwise("deg2rad", lambda x: x * (np.pi / 180), kernel="scale")
pointwise("rad2deg", lambda x: x * (180 / np.pi), kernel="scale")

pointwise("exp", np.exp, dtypes=FLOATS + COMPLEX, giant=True)
pointwise("expm1", np.expm1)
pointwise("log", np.log, above_zero)
pointwise("log2", np.log2, above_zero)
pointwise("log10", np.log10, above_zero)
pointwise("log1p", np.log1p, unary(mostly(between(-1))))
pointwise("logit", logit, unary(between(0, 1)), attrs={"eps": [0.125]})
pointwise("sin", np.sin, dtypes=FLOATS + COMPLEX)
pointwise("cos", np.cos, dtypes=FLOATS + COMPLEX)
pointwise("tan", np.tan)
pointwise("asin", np.arcsin, within_one)
pointwise("acos", np.arccos, within_one)
pointwise("atan", np.arctan)
pointwise("sinh", np.sinh)
pointwise("cosh", np.cosh)
pointwise("tanh", np.tanh)
pointwise("asinh", np.arcsinh)
pointwise("acosh", np.arccosh, unary(mostly(between(1))))
pointwise("atanh", np.arctanh, within_one)
pointwise(
    "stanh",
    lambda x, scale_a=0.67, scale_b=1.7159: scale_b * np.tanh(scale_a * x),
    attrs={"scale_a": [2.0], "scale_b": [-0.5]},
)
pointwise(
    "sinc", sinc, kernel="sin", dtypes=["float32", "float64"], without={"*inf*": "the limit is 0, and the formula NaN"}
)

pointwise("erf", lambda x: special.erf(x))
pointwise("erfinv", lambda x: special.erfinv(x), within_one)
pointwise("lgamma", lambda x: special.gammaln(x), unary(positive))
pointwise("gammaln", lambda x: special.gammaln(x), unary(positive))
pointwise("digamma", lambda x: special.psi(x), unary(positive))
pointwise("polygamma", lambda x, n: stored(polygamma(n, x)), with_attrs(positive, n=1), attrs={"n": [2, 3]})
pointwise("multigammaln", multigammaln, with_attrs(between(1.5), p=3), kernel="lgamma", composite=True)
pointwise("i0", lambda x: special.i0(x), unary(between(-10, 10)))
pointwise("i1", lambda x: special.i1(x), unary(between(-10, 10)))
pointwise("i0e", lambda x: special.i0e(x), unary(nonzero))
pointwise("i1e", lambda x: special.i1e(x))
