"""Kernels that no API of today launches in eager mode.

A model that was saved in the legacy IR reaches the `_raw` ones, with arguments of their own. A graph has the copy.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, call, nonzero, op, plain, positive, real, tensor
from parity.cases.ops.random import blank, uniform
from parity.cases.ops.reductions import WITH_INTEGERS
from parity.vocabulary import RAW

WORKER = "parity.worker.ops.legacy"
EAGER: dict[str, Any] = {"grad": False, "modes": ["eager"], "if_registered": True}
BY_OPERATOR: dict[str, Any] = {"run": f"{WORKER}:operator", **EAGER}
FLUSHED = dict.fromkeys(["tiny", "exponents"], "the legacy tracer makes the processor flush subnormal numbers")


def aligned(function: Callable[[Any, Any], Any], name: str, x: Any, y: Any, axis: int) -> Any:
    """The axes of the operand of lower rank lie along those of the other from `axis` on."""
    rank = max(x.ndim, y.ndim)
    return function(*(z.reshape((*z.shape, *[1] * (rank - axis - z.ndim) * (z.ndim < rank))) for z in (x, y)))


def elementwise(kernel: str, name: str, function: Any, left: Any = real, right: Any = real, **more: Any) -> None:
    def form(
        a: int = 2, b: int = 3, c: int = 5, d: int = 4, *, _from: int = 1, _rank: int = 2, _swapped: bool = False
    ) -> Any:
        shapes = [(a, b, c, d), (a, b, c, d)[_from : _from + _rank]][:: -1 if _swapped else 1]
        return call(name, tensor(*shapes[0], domain=left), tensor(*shapes[1], domain=right), axis=_from)

    attrs = {"_from": [0, 2], "_rank": [1], "_swapped": [True]}
    raw(kernel, partial(aligned, function), form, attrs=attrs, **more)


def reduction(kernel: str, name: str, function: Any, listed: bool = False, **more: Any) -> None:
    """With `reduce_all`, the list of axes is ignored, unless shape inference needs them all `listed`."""

    def truth(name: str, x: Any, dim: list[int], reduce_all: bool, keep_dim: bool = False) -> Any:
        return function(x, keepdims=keep_dim)

    def form(*shape: int) -> Any:
        return call(name, tensor(*shape), dim=list(range(len(shape) if listed else 1)), reduce_all=True)

    raw(kernel, truth, form, attrs={"keep_dim": [True]}, ranks=(1, 4), **more)


def with_diagonal(out: Any, name: str, blank: Any, **attrs: Any) -> dict[str, Any]:
    """Elements at even distances from the first are set, and the others are drawn."""
    values = plain(out).ravel()
    is_set = np.isin(np.arange(values.size), np.arange(attrs["diag_num"]) * (attrs["diag_step"] + 1))
    return {"diagonal": values[is_set] == attrs["diag_val"], **uniform(values[~is_set], attrs["min"], attrs["max"])}


def raw(kernel: str, *args: Any, **kwargs: Any) -> None:
    op(
        kernel,
        *args,
        name=kernel + RAW,
        kernel=kernel + RAW,
        as_declared=["axis", "dim"],
        without=FLUSHED,
        **BY_OPERATOR,
        **kwargs,
    )


elementwise("add", "elementwise_add", np.add, dtypes=WITH_INTEGERS)
elementwise("subtract", "elementwise_sub", np.subtract, dtypes=WITH_INTEGERS)
elementwise("multiply", "elementwise_mul", np.multiply)
elementwise("divide", "elementwise_div", np.divide, right=nonzero)
elementwise("maximum", "elementwise_max", np.maximum, dtypes=WITH_INTEGERS)
elementwise("minimum", "elementwise_min", np.minimum, dtypes=WITH_INTEGERS)
elementwise("remainder", "elementwise_mod", np.remainder, positive, positive, dtypes=["int32", "int64"])
elementwise("floor_divide", "elementwise_floordiv", np.floor_divide, positive, positive, dtypes=["int32", "int64"])
elementwise("elementwise_pow", "elementwise_pow", np.power, left=positive)
reduction("sum", "reduce_sum", np.sum, dtypes=(*FLOATS, "int64"))
reduction("mean", "reduce_mean", np.mean)
reduction("max", "reduce_max", np.max, dtypes=WITH_INTEGERS)
reduction("min", "reduce_min", np.min, dtypes=WITH_INTEGERS)
reduction("amax", "reduce_amax", np.max, listed=True)
reduction("amin", "reduce_amin", np.min, listed=True)
reduction("all", "reduce_all", np.all, dtypes=["bool"])
reduction("any", "reduce_any", np.any, dtypes=["bool"])
op(
    "uniform",
    lambda name, x, **attrs: x,
    lambda: call("uniform_random", blank(32, 128), min=-1.0, max=1.0, diag_num=30, diag_step=128, diag_val=7.0),
    attrs={"diag_num": [1], "diag_step": [0, 3]},
    name="uniform" + RAW,
    kernel="uniform" + RAW,
    holds=with_diagonal,
    random=True,
    run=f"{WORKER}:shaped_like",
    **EAGER,
)
op("_C_ops.memcpy_d2h", lambda x: x, dtypes=WITH_INTEGERS, name="memcpy_d2h", run=f"{WORKER}:memcpy_d2h", **EAGER)
