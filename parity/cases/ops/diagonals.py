"""Diagonals and triangles of matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, call, op, tensor
from parity.cases.ops.shapes import movement

OFFSETS = {"offset": [1, -2]}
TRIANGLES: dict[str, Any] = {"attrs": {"diagonal": [1, -1, 9, -9]}, "ranks": (2, 5)}
REAL = (*FLOATS, "int32", "int64")


def with_diagonal(x: Any, y: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    flat = x.flatten()
    flat[np.diagonal(np.arange(x.size).reshape(x.shape), offset, axis1, axis2)] = y
    return flat.reshape(x.shape)


def diag(x: Any, offset: int = 0, padding_value: int = 0) -> Any:
    y = np.diag(x, offset)
    return y if x.ndim == 2 else with_diagonal(np.full_like(y, padding_value), x, offset)


def diag_embed(x: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    side = x.shape[-1] + abs(offset)
    squares = with_diagonal(np.zeros_like(x, shape=(*x.shape[:-1], side, side)), x, offset, -2, -1)
    return np.moveaxis(squares, (-2, -1), (dim1, dim2))


def fill_diagonal(x: Any, value: int, offset: int = 0, wrap: bool = False) -> Any:
    rows, columns = np.indices(x.shape)
    rows = rows % (x.shape[1] + 1) if wrap else rows
    return np.where((columns == rows + offset) & (rows < x.shape[1]), np.full_like(x, value), x)


def vander(x: Any, n: int, increasing: bool = False) -> Any:
    powers = np.cumprod(np.stack([np.ones_like(x), *[x] * (n - 1)], -1), -1)
    return powers if increasing else np.flip(powers, -1)


def matrix_and_diagonal(a: int = 2, b: int = 3, c: int = 2, *, _offset: int = 0, _axes: Any = (0, 1)) -> Any:
    shape = (a + 3, b + 3, c + 3)
    return tensor(*shape), tensor(*np.diagonal(np.broadcast_to(0, shape), _offset, *_axes).shape), _offset, *_axes


op("diag", diag, lambda n=5: tensor(n), attrs={**OFFSETS, "padding_value": [3]}, dtypes=REAL, largest=129)
op("diag", diag, ranks=(2, 2), attrs=OFFSETS, dtypes=REAL, name="diag.matrix")
op(
    "diagflat",
    lambda x, offset=0: np.diagflat(x, offset),
    lambda m=2, n=3: tensor(m, n),
    attrs=OFFSETS,
    kernel="diag",
    largest=65,
)
op(
    "diag_embed",
    diag_embed,
    lambda m=3, n=4: tensor(m, n),
    attrs=[{"offset": 1}, {"offset": -2}, {"dim1": 0, "dim2": 2}, {"offset": 1, "dim1": 2, "dim2": 0}],
    dtypes=REAL,
    grad=False,
    largest=129,
)
movement(
    "diagonal", np.diagonal, attrs=[{"offset": 1}, {"offset": -2}, {"axis1": -1, "axis2": 1}], ranks=(2, 5), view=True
)
movement("tril", lambda x, diagonal=0: np.tril(x, diagonal), **TRIANGLES)
movement("triu", lambda x, diagonal=0: np.triu(x, diagonal), **TRIANGLES)

ON_DIAGONAL: dict[str, Any] = {"attrs": {"_offset": [1, -2], "_axes": [(2, 1)]}, "kernel": "fill_diagonal_tensor"}
op("diagonal_scatter", with_diagonal, matrix_and_diagonal, **ON_DIAGONAL)
movement("Tensor.fill_diagonal_tensor", with_diagonal, matrix_and_diagonal, modes=["eager"], **ON_DIAGONAL)
op(
    "Tensor.fill_diagonal_",
    fill_diagonal,
    lambda m=9, n=3: (tensor(m, n), 7),
    attrs={"offset": [1, -1], "wrap": [True]},
    run="parity.worker.ops.indexing:fill_diagonal",
    dtypes=REAL,
    kernel="fill_diagonal",
    mutates=True,
    modes=["eager"],
)
op(
    "vander",
    vander,
    lambda m=5: call(tensor(m), n=4),
    attrs={"increasing": [True], "n": [2]},
    dtypes=("float32", "float64"),
    kernel="cumprod",
)
