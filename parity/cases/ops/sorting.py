"""Order and search. Which of several equal elements an index names is free, unless the sort is stable."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import among, call, drawn, op, picked, plain, tensor
from parity.cases.ops.indexing import REAL

ALONG_ONE = {"axis": [0, 1]}


def order(x: Any, axis: int = -1, descending: bool = False) -> np.ndarray:
    """Stable either way, with NaN as the largest."""
    if not x.ndim:
        return np.zeros((), "int64")
    if not descending:
        return np.argsort(plain(x), axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(plain(x), axis), axis, kind="stable"), axis)


def sort(x: Any, axis: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return picked(x, order(x, axis, descending), axis) if x.ndim else x


def names(x: Any, positions: np.ndarray, values: Any, axis: int) -> dict[str, Any]:
    """That the indices lead to the right values, and that none is given twice."""
    x, positions, values = (np.atleast_1d(plain(array)) for array in (x, positions, values))
    return {
        "indices of the values": np.array_equal(np.take_along_axis(x, positions, axis), values, True),
        "distinct indices": np.all(np.diff(np.sort(positions, axis), axis=axis, prepend=-1) > 0),
    }


def ranks(x: Any, places: Any, axis: int, keepdim: bool = True, descending: bool = False) -> Any:
    """The elements that come at these places in order, and their indices."""
    positions = np.take(order(x, axis, descending), places, axis)
    results = picked(x, positions, axis), positions
    return results if keepdim else tuple(np.squeeze(result, axis) for result in results)


def topk(x: Any, k: int, axis: int = -1, largest: bool = True) -> Any:
    return ranks(x, np.arange(k), axis, descending=largest)


def mode(x: Any, axis: int = -1, keepdim: bool = False) -> Any:
    """The smallest of the commonest values."""
    lanes = np.moveaxis(plain(x), axis, -1)
    counts = (lanes[..., None] == lanes[..., None, :]).sum(-1)
    positions = np.expand_dims(np.lexsort((lanes, -counts))[..., 0], axis)
    results = picked(x, positions, axis), positions
    return results if keepdim else tuple(np.squeeze(result, axis) for result in results)


def values_are_named(outputs: Any, x: Any, *args: Any, axis: int = -1, **kwargs: Any) -> dict[str, Any]:
    values, positions = (output if output.ndim == x.ndim else np.expand_dims(output, axis) for output in outputs)
    return names(x, positions, values, axis)


def extreme(api: str, find: Any) -> None:
    def truth(x: Any, axis: int | None = None, keepdim: bool = False, dtype: str = "int64") -> Any:
        return np.asarray(find(plain(x), axis, keepdims=keepdim)).astype(dtype)

    def holds(positions: Any, x: Any, axis: int | None = None, **kwargs: Any) -> dict[str, Any]:
        x, axis = (plain(x).ravel(), 0) if axis is None or not x.ndim else (plain(x), axis)
        right = find(x, axis, keepdims=True)
        return names(x, positions.reshape(right.shape), np.take_along_axis(x, right, axis), axis)

    attrs = {"axis": [0, 1, -1], "keepdim": [True], "dtype": ["int32"]}
    op(api, truth, attrs=attrs, dtypes=(*REAL, "int16", "uint8"), grad=False, free=True, holds=holds)


def searchsorted(edges: Any, values: Any, out_int32: bool = False, right: bool = False) -> np.ndarray:
    edges, values = plain(edges)[..., None, :], plain(values)[..., None]
    return np.sum(~(values < edges if right else values <= edges), -1, "int32" if out_int32 else "int64")


def ascending(*shape: int) -> Any:
    """Whole numbers, some of them equal, which other inputs often hit."""
    return tensor(*shape, domain=drawn(lambda random, shape: np.sort(random.integers(-3, 4, shape))))


def nonzero(x: Any, as_tuple: bool = False) -> Any:
    return np.nonzero(x) if as_tuple else np.argwhere(x)


SORTS: dict[str, Any] = {"dtypes": REAL, "kernel": "argsort"}
BY_INDEX: dict[str, Any] = {"ranks": (1, 5), "dtypes": REAL, "free": [1], "holds": values_are_named}
SIDES: dict[str, Any] = {
    "attrs": {"right": [True], "out_int32": [True]},
    "dtypes": REAL,
    "grad": False,
    "largest": 4099,
}

op("sort", sort, attrs={**ALONG_ONE, "descending": [True]}, **SORTS)
op("msort", lambda x: sort(x, 0), ranks=(1, 3), kernel="argsort")
op(
    "argsort",
    order,
    attrs={**ALONG_ONE, "descending": [True]},
    grad=False,
    free=True,
    holds=lambda positions, x, axis=-1, descending=False: names(x, positions, sort(plain(x), axis, descending), axis),
    **SORTS,
)
op(
    "argsort",
    lambda x, stable, **how: order(x, **how),
    lambda m=3, n=40: call(tensor(m, n), stable=True),
    attrs={"axis": [0], "descending": [True]},
    name="argsort.stable",
    grad=False,
    **SORTS,
)
extreme("argmax", np.argmax)
extreme("argmin", np.argmin)
op(
    "topk",
    topk,
    lambda *shape, axis=-1, _all=False: (
        (tensor(*shape), shape[axis] if _all else shape[axis] // 3 + 1) if shape[axis] else None
    ),
    attrs={**ALONG_ONE, "largest": [False], "_all": [True]},
    **BY_INDEX,
)
op(
    "kthvalue",
    lambda x, k, axis=-1, keepdim=False: ranks(x, [k - 1], axis, keepdim),
    lambda *shape, axis=-1: (tensor(*shape), shape[axis] // 3 + 1),
    attrs={**ALONG_ONE, "keepdim": [True]},
    **BY_INDEX,
)
op(
    "mode",
    mode,
    lambda a=3, b=4, c=9: tensor(a, b, c, domain=among(range(-2, 3), None)),
    attrs={**ALONG_ONE, "keepdim": [True]},
    largest=257,
    **BY_INDEX,
)

op(
    "searchsorted",
    searchsorted,
    {
        "": lambda m=3, n=6, k=9: (ascending(m, n), tensor(m, k)),
        "shared": lambda n=6, k=9: (ascending(n), tensor(2, k)),
    },
    **SIDES,
)
op(
    "bucketize",
    lambda x, edges, **how: searchsorted(edges, x, **how),
    lambda m=3, k=9, n=6: (tensor(m, k), ascending(n)),
    kernel="searchsorted",
    **SIDES,
)
op("nonzero", nonzero, attrs={"as_tuple": [True]}, ranks=(1, 5), dtypes=(*REAL, "bool"), grad=False)
op("argwhere", nonzero, ranks=(1, 3), dtypes=["float32", "bool"], grad=False, kernel="nonzero")
