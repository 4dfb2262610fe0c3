"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parity.cases.declare import COMPLEX, FLOATS, between, call, detached, op, or_backward, plain, scan, tensor, unary

ALONG = {"axis": [0, 1, -1, [0, 2]], "keepdim": [True]}
ALONG_ONE = {"axis": [0, 1, -1]}
QUADRATIC = dict.fromkeys(["grad/large:?", "grad/large:all*"], "Paddle 3.3 takes time that grows as its size squared")
HALVED = {"huge": "halving before or after the sum decides what overflows"}
WITH_INTEGERS = (*FLOATS, "int32", "int64")


def reduced(function: Callable[..., Any]) -> Callable[..., Any]:
    """A NumPy reduction, with Paddle's names for its arguments."""

    def truth(x: Any, axis: Any = None, keepdim: bool = False, **more: Any) -> Any:
        return function(x, axis=tuple(axis) if isinstance(axis, list) else axis, keepdims=keepdim, **more)

    return truth


def same_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy widens the integers that it accumulates."""

    def truth(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(x, *args, **kwargs)
        return result.astype(x.dtype) if isinstance(x, np.ndarray) else result

    return truth


def logsumexp(x: Any, axis: Any, keepdims: bool) -> Any:
    top = np.max(x, axis, keepdims=True)
    top = detached(np.where(np.isfinite(top), top, 0))
    y = or_backward(lambda x: np.log(np.exp(x - top).sum(axis, keepdims=True)) + top, x, lambda g, y: g * np.exp(x - y))
    return y if keepdims else np.squeeze(y, axis)


def prod(x: Any, axis: Any, keepdims: bool) -> Any:
    y = or_backward(lambda x: np.prod(x, axis, keepdims=True), x, lambda g, y: g * y / x)
    return y if keepdims else np.squeeze(y, axis)


def cumprod(x: Any, dim: int) -> Any:
    return or_backward(
        lambda x: np.cumprod(x, dim), x, lambda g, y: np.flip(np.cumsum(np.flip(g * y, dim), dim), dim) / x
    )


def nanmean(x: Any, **along: Any) -> Any:
    return nansum(x, **along) / np.sum(np.where(np.isnan(x), 0, np.ones_like(x)), **along)


def logcumsumexp(x: Any, axis: int) -> Any:
    def in_logarithms(g: Any, y: Any) -> Any:
        """Kernels scan the upstream gradient backwards in the same way."""
        return np.exp(x + np.flip(scan(np.logaddexp, np.flip(np.log(abs(g)) - y, axis), axis), axis))

    return or_backward(lambda x: scan(np.logaddexp, x, axis) + 0, x, in_logarithms)


def nansum(x: Any, **along: Any) -> Any:
    return np.sum(np.where(np.isnan(x), 0, x), **along)


def variance(x: Any, unbiased: bool = True, **along: Any) -> Any:
    return np.var(x, ddof=int(unbiased), **along)


def flat_or_along(function: Callable[[Any, int], Any]) -> Callable[..., Any]:
    return lambda x, axis=None: function(x.ravel(), 0) if axis is None else function(x, axis)


def running(extreme: np.ufunc) -> Callable[..., Any]:
    """Each prefix's extreme, and the last place where it stands."""

    def truth(x: Any, axis: int) -> Any:
        values = plain(x)
        best = extreme.accumulate(values, axis)
        places = np.indices(x.shape)[axis]
        positions = np.maximum.accumulate(np.where((values == best) | np.isnan(values), places, 0), axis)
        return np.take_along_axis(x, positions, axis), positions

    return flat_or_along(truth)


def trapezoids(y: Any, x: Any = None, dx: float = 1.0, axis: int = -1) -> Any:
    """Twice the areas, along the last axis: halving may come last, and their sum overflow before it."""
    y = np.moveaxis(y, axis, -1)
    widths = dx if x is None else difference(np.moveaxis(x, axis, -1))
    return (y[..., 1:] + y[..., :-1]) * widths


def difference(x: Any, n: int = 1, axis: int = -1) -> Any:
    x = np.moveaxis(x, axis, -1)
    for _ in range(n):
        x = x[..., 1:] - x[..., :-1]
    return np.moveaxis(x, -1, axis)


near_one = unary(between(-1.5, 1.5))
curves = {
    "": lambda a=3, b=4, c=6: tensor(a + 1, b, c + 1),
    "spaced": lambda a=3, b=6: (tensor(a, b + 1), tensor(a, b + 1)),
}

op("sum", reduced(np.sum), attrs=ALONG, dtypes=(*WITH_INTEGERS, "bool", *COMPLEX), giant=True)
op("mean", reduced(np.mean), attrs=ALONG, giant=True)
op("prod", same_dtype(reduced(prod)), near_one, attrs=ALONG, dtypes=WITH_INTEGERS, ranks=(0, 3), composite=True)
op("max", reduced(np.max), attrs=ALONG, not_on_cpu=QUADRATIC, dtypes=WITH_INTEGERS, giant=True)
op("min", reduced(np.min), attrs=ALONG, not_on_cpu=QUADRATIC, dtypes=WITH_INTEGERS)
op("amax", reduced(np.max), attrs=ALONG, not_on_cpu=QUADRATIC, dtypes=WITH_INTEGERS)
op("amin", reduced(np.min), attrs=ALONG, not_on_cpu=QUADRATIC, dtypes=WITH_INTEGERS)
op("all", reduced(np.all), attrs=ALONG, dtypes=["bool"])
op("any", reduced(np.any), attrs=ALONG, dtypes=["bool"])
op("count_nonzero", reduced(np.count_nonzero), attrs=ALONG, dtypes=WITH_INTEGERS, grad=False, kernel="sum")
op("logsumexp", reduced(logsumexp), attrs=ALONG, ranks=(0, 4), composite=True)
# A CUDA build has kernels for `nansum`, `var` and `std`. Other builds compose them.
op("nansum", reduced(nansum), attrs=ALONG, kernel=["nansum", "sum"])
op(
    "nanmean",
    reduced(nanmean),
    attrs=ALONG,
    kernel=["sum", "nansum"],
    composite=True,
)
op("var", reduced(variance), attrs={**ALONG, "unbiased": [False]}, ranks=(1, 5), kernel=["var", "sum"], composite=True)
op(
    "std",
    reduced(lambda x, **along: np.sqrt(variance(x, **along))),
    attrs={**ALONG, "unbiased": [False]},
    ranks=(1, 5),
    kernel=["std", "sqrt"],
    composite=True,
)
op(
    "trace",
    same_dtype(np.trace),
    attrs=[{"offset": 1}, {"offset": -2}, {"axis1": 2, "axis2": 1}],
    ranks=(2, 4),
    dtypes=WITH_INTEGERS,
)
op("cumsum", np.cumsum, attrs=ALONG_ONE, dtypes=(*FLOATS, "int64"))
op(
    "cumprod",
    same_dtype(cumprod),
    lambda *shape: call(near_one(*shape), dim=-1),
    attrs={"dim": [0, 1]},
    ranks=(1, 5),
    dtypes=WITH_INTEGERS,
    largest=1025,
)
op("logcumsumexp", flat_or_along(logcumsumexp), attrs=ALONG_ONE, largest=1025)
op("cummax", running(np.maximum), attrs=ALONG_ONE, dtypes=WITH_INTEGERS)
op("cummin", running(np.minimum), attrs=ALONG_ONE, dtypes=WITH_INTEGERS)
op(
    "diff",
    difference,
    lambda a=2, b=3, c=5: tensor(a + 2, b + 2, c + 2),
    attrs={"n": [2], "axis": [0, 1]},
    dtypes=WITH_INTEGERS,
    kernel="subtract",
    composite=True,
)
op(
    "trapezoid",
    lambda *args, **kwargs: trapezoids(*args, **kwargs).sum(-1) / 2,
    curves,
    attrs={"axis": [0]},
    kernel="sum",
    composite=True,
    without=HALVED,
)
op(
    "cumulative_trapezoid",
    lambda y, x=None, axis=-1: np.moveaxis(np.cumsum(trapezoids(y, x, axis=axis), -1) / 2, -1, axis),
    curves,
    attrs={"axis": [0]},
    kernel="cumsum",
    composite=True,
    without=HALVED,
)
