"""Norms of vectors and matrices, and distances."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import binary, call, either, op, opaque, plain, tensor
from parity.cases.ops.linalg_solvers import SMALL, matrices, svdvals
from parity.judge.arithmetic import working

ALONG_A_SCALAR = {"axis=*/rank:0": "the kernel looks for the axis outside the shape of a scalar"}
ORDERS = [1.0, 3.0, 0.5, 0.0, -1.0, np.inf, -np.inf]


def vector_norm(x: Any, p: float = 2.0, axis: Any = None, keepdim: bool = False) -> Any:
    along: dict[str, Any] = {"axis": tuple(axis) if isinstance(axis, list) else axis, "keepdims": keepdim}
    if p == 0:
        return np.sum(np.where(plain(x) == 0, np.zeros_like(x), 1), **along)
    if p == 1:
        return np.sum(abs(x), **along)
    if np.isinf(p):
        return (np.max if p > 0 else np.min)(abs(x), **along)
    # One kernel serves every order, so even the square root may be taken as a power.
    return np.sum(x * x if p == 2 else abs(x) ** p, **along) ** (1 / p)


def matrix_norm(x: Any, p: Any = "fro", axis: Any = (-2, -1), keepdim: bool = False) -> Any:
    x = np.moveaxis(x, axis, (-2, -1))
    if p == "fro":
        y = vector_norm(x, axis=[-2, -1])
    elif p == "nuc":
        y = svdvals(x).sum(-1)
    else:
        sizes = svdvals(x) if abs(p) == 2 else abs(x).sum(-2 if abs(p) == 1 else -1)
        y = (np.max if p > 0 else np.min)(sizes, -1)
    return np.expand_dims(y, tuple(axis)) if keepdim else y


def norm(x: Any, p: Any = None, axis: Any = None, keepdim: bool = False) -> Any:
    if isinstance(axis, list):
        return matrix_norm(x, p or "fro", axis, keepdim)
    return vector_norm(x, 2 if p in (None, "fro") else p, axis, keepdim)


def cond(x: Any, p: Any = 2) -> Any:
    return matrix_norm(x, p) * matrix_norm(opaque(np.linalg.inv, x), p)


def cdist(x: Any, y: Any, p: float = 2.0, compute_mode: str = "") -> Any:
    """The Euclidean one may come from a matrix product."""
    apart = x[..., :, None, :] - y[..., None, :, :]
    if p != 2 or compute_mode.startswith("donot"):
        return vector_norm(apart, p, -1)
    expanded = (x * x).sum(-1)[..., None] + (y * y).sum(-1)[..., None, :] - 2 * (x @ np.swapaxes(y, -1, -2))
    formulas = [(apart * apart).sum(-1), expanded]
    # The gradient follows the first, and with short operands it is the product's gradient that errs most.
    return np.sqrt(either(*(formulas[::-1] if working().operand else formulas)))


def pdist(x: Any, p: float = 2.0) -> Any:
    first, second = np.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], p, -1)


def renorm(x: Any, p: float, axis: int, max_norm: float) -> Any:
    norms = vector_norm(x, p, [i for i in range(x.ndim) if i != axis % x.ndim], keepdim=True)
    return x * np.where(norms > max_norm, max_norm / norms, 1)


WIDE = ("float32", "float64")


def kinked(*orders: float) -> dict[str, str]:
    return {f"grad/*{style}/*p={p}*": "it has no slope at zero" for style in ("zeros", "ties") for p in orders}


op(
    "linalg.vector_norm",
    vector_norm,
    attrs={"p": ORDERS, "axis": [0, -1], "keepdim": [True]},
    kernel="p_norm",
    without=kinked(0.5, -1.0),
    not_on_cpu=ALONG_A_SCALAR,
)
op(
    "linalg.vector_norm",
    vector_norm,
    lambda a=3, b=5, c=7: call(tensor(a, b, c), axis=[0, 2]),
    attrs={"p": ORDERS, "keepdim": [True]},
    name="linalg.vector_norm.axes",
    kernel="sum",
    composite=True,
    without=kinked(0.5, -1.0),
)
op(
    "linalg.norm",
    norm,
    attrs=[{"axis": 1}, {"p": 1, "axis": -1, "keepdim": True}, {"p": np.inf}, {"p": "fro"}, {"axis": [0, 2]}],
    kernel=["p_norm", "frobenius_norm"],
    not_on_cpu=ALONG_A_SCALAR,
)
op(
    "linalg.matrix_norm",
    matrix_norm,
    attrs={"p": [1, -1, np.inf, -np.inf], "axis": [[2, 0]], "keepdim": [True]},
    ranks=(2, 4),
    dtypes=WIDE,
    kernel="frobenius_norm",
)
op(
    "linalg.matrix_norm",
    matrix_norm,
    lambda m=4, n=3: call(matrices(m, n), p="nuc"),
    attrs={"p": [2, -2], "keepdim": [True]},
    name="linalg.matrix_norm.spectral",
    kernel="svd",
    **SMALL,
)
op(
    "linalg.cond",
    cond,
    lambda n=4: matrices(n, n),
    attrs={"p": ["fro", "nuc", 1, -1, np.inf]},
    kernel=["svd", "inverse"],
    **SMALL,
)
op(
    "linalg.vecdot",
    lambda x, y, axis=-1: np.sum(x * y, axis),
    binary(broadcast=False),
    attrs={"axis": [0]},
    ranks=(1, 4),
    kernel="sum",
    composite=True,
)
op(
    "dist",
    lambda x, y, p=2: vector_norm(x - y, p),
    binary(),
    attrs={"p": [1.0, 3.0, 0.0, np.inf, -np.inf]},
    composite=True,
)
op(
    "cdist",
    cdist,
    lambda m=4, n=5, k=6: (tensor(2, m, k), tensor(2, n, k)),
    attrs={"p": [1.0, 3.0, np.inf], "compute_mode": ["use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"]},
    dtypes=WIDE,
    kernel=["p_norm", "matmul"],
    largest=1025,
    without={"*inf*": "the two formulas differ there"},
)
op(
    "pdist",
    pdist,
    lambda m=3, k=6: tensor(m + 2, k),
    attrs={"p": [1.0, np.inf]},
    dtypes=WIDE,
    kernel="p_norm",
    largest=65,
)
op(
    "renorm",
    renorm,
    lambda a=3, b=4, c=2: call(tensor(a, b, c), p=2.0, axis=1, max_norm=3.5),
    attrs={"p": [1.0, 3.0], "axis": [0, -1]},
    dtypes=WIDE,
    without=kinked(1.0),
)
