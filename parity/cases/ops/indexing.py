"""Reading parts of a tensor: by slices, by indices and by masks."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, between, booleans, call, drawn, given, indices, op, real, tensor
from parity.cases.ops.shapes import movement

REAL = (*FLOATS, "int32", "int64")
NARROW_INDEX = {"_index": ["int32"]}
# A subscript by a name that can stand in a sample's, for a tensor of rank 3.
BASIC: dict[str, Any] = {
    "row": np.s_[-1],
    "range": np.s_[1:, :2],
    "step": np.s_[:, ::2, 1::3],
    "backwards": np.s_[::-1, :, -1:0:-2],
    "ellipsis": np.s_[..., 0],
    "new-axis": np.s_[None, :, None, 1],
    "element": np.s_[1, -2, 0],
    "two-integers": np.s_[1, :, -1],
    "past-the-end": np.s_[-99:99, 1:99],
    "nothing": np.s_[:, 2:1],
}


def subscript(rank: int, axes: Any, starts: Any, ends: Any, strides: Any = None) -> tuple[Any, ...]:
    parts = [slice(None)] * rank
    for axis, part in zip(axes, map(slice, starts, ends, strides or [1] * len(axes)), strict=True):
        parts[axis] = part
    return tuple(parts)


def sliced(x: Any, *args: Any, **kwargs: Any) -> Any:
    return x[subscript(x.ndim, *args, **kwargs)]


def coordinates(rows: tuple[int, ...], sizes: tuple[int, ...], dtype: str = "int64") -> Any:
    """Rows that each name one place in the leading axes. They repeat."""
    return tensor(*rows, len(sizes), domain=drawn(lambda random, shape: random.integers(0, sizes, shape), dtype))


def addressed(*batch: int, updates: bool = False) -> Any:
    """A tensor and rows of coordinates in it, with these batch axes before the rows."""

    def form(m: int = 3, n: int = 2, k: int = 9, c: int = 4, *, _depth: int = 2, _index: str = "int64") -> Any:
        inputs = tensor(m, n, c), coordinates((*batch, k), (m, n, c)[:_depth], _index)
        return (*inputs, tensor(*batch, k, *(m, n, c)[_depth:])) if updates else inputs

    return form


def one_place(m: int = 3, n: int = 2, c: int = 4, *, _depth: int = 2, _index: str = "int64") -> Any:
    return tensor(m, n, c), coordinates((), (m, n, c)[:_depth], _index)


def places_named(index: np.ndarray) -> tuple[np.ndarray, ...]:
    """The subscript for an index whose last axis holds coordinates."""
    return tuple(np.moveaxis(index, -1, 0))


def gather_nd(x: Any, index: np.ndarray) -> Any:
    """A row of no coordinates names the whole tensor."""
    return x[places_named(index)] if index.shape[-1] else np.broadcast_to(x, (*index.shape[:-1], *x.shape))


def elements_along(index: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    """The subscript that takes `index` along one axis, and each element's own position along the others."""
    places: list[Any] = list(np.indices(index.shape))
    places[axis] = index
    return tuple(places)


def advanced(kind: str, shape: tuple[int, int, int], count: int, unique: bool = False) -> Any:
    """A subscript with tensors in it."""

    def along(axis: int, *sizes: int, **more: Any) -> Any:
        return tensor(*sizes, domain=indices(shape[axis], unique=unique, **more))

    return {
        "rows": along(0, count),
        "negative": along(0, count, negative=True),
        "int32": along(0, count, dtype="int32"),
        "columns": (slice(None), along(1, count)),
        "pairs": (along(0, count), along(1, count)),
        "apart": (along(0, count), slice(None), along(2, count)),
        "outer": (slice(1, None), along(1, count, 1), along(2, 2)),
        "mask": tensor(*shape, domain=booleans),
        "row-mask": tensor(shape[0], domain=booleans),
        "inner-mask": (slice(None), tensor(*shape[1:], domain=booleans)),
    }[kind]


ADVANCED = ["negative", "int32", "columns", "pairs", "apart", "outer", "mask", "row-mask", "inner-mask"]


def selecting(m: int = 4, n: int = 5, k: int = 7, *, axis: int = 0, _index: str = "int64") -> Any:
    return call(tensor(m, n, 2), tensor(k, domain=indices((m, n, 2)[axis], dtype=_index)), axis=axis)


def column(m: int = 4, n: int = 5, k: int = 7, *, axis: int = 0) -> Any:
    return call(tensor(m, n), tensor(k, 1, domain=indices(min(m, n))), axis=axis) if axis in (0, 1, -1, -2) else None


def take_along(m: int = 4, n: int = 5, k: int = 7, *, axis: int = 1, _index: str = "int64", _thin: bool = False) -> Any:
    shape = [1 if _thin else m, 1 if _thin else n]
    shape[axis] = k
    return call(tensor(m, n), tensor(*shape, domain=indices((m, n)[axis], dtype=_index)), axis=axis)


def shard_index(x: np.ndarray, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1) -> np.ndarray:
    size = -(-index_num // nshards)
    return np.where(x // size == shard_id, x % size, ignore_value).astype(x.dtype)


def crop(x: Any, shape: list[int], offsets: list[int]) -> Any:
    return x[tuple(slice(at, None if size == -1 else at + size) for at, size in zip(offsets, shape, strict=True))]


movement(
    "Tensor.__getitem__",
    lambda x, index: x[index],
    lambda a=2, b=3, c=5, *, _subscript="range": (tensor(a + 2, b + 2, c + 2), BASIC[_subscript]),
    attrs={"_subscript": [style for style in BASIC if style != "range"]},
    name="getitem",
    kernel=["slice", "strided_slice"],
    view=True,
)
movement(
    "Tensor.__getitem__",
    lambda x, index: x[index],
    lambda a=4, b=3, c=5, k=7, *, _subscript="rows": (tensor(a, b, c), advanced(_subscript, (a, b, c), k)),
    attrs={"_subscript": ADVANCED},
    name="getitem.tensors",
    kernel=["index_elementwise_get", "gather", "gather_nd", "masked_select"],
)
movement(
    "slice",
    sliced,
    {
        "": lambda a=2, b=3, c=5: call(tensor(a + 1, b, c + 3), axes=[0, 2], starts=[1, 1], ends=[1 << 30, -1]),
        "one-axis": lambda *shape: call(tensor(*shape), axes=[-1], starts=[1], ends=[1 << 30]),
        "empty-axis": lambda a=2, b=3: call(tensor(a + 1, b, 0), axes=[0, 2], starts=[1, 1], ends=[1 << 30, -1]),
        "tensors": lambda n=4: call(
            tensor(3, n + 2), axes=[0, 1], starts=given([0, 1], "int32"), ends=given([2, n + 1], "int32")
        ),
    },
    attrs=[{"starts": [-1, -3]}, {"ends": [0, 2]}],
    ranks=(1, 5),
    without={"one-axis/starts=[[]-1,-3]": "it has one axis", "one-axis/ends=[[]0,2]": "it has one axis"},
    view=True,
)
movement(
    "strided_slice",
    sliced,
    lambda a=4, b=3, c=6: call(
        tensor(a + 1, b, c + 2), axes=[0, 2], starts=[0, 1], ends=[1 << 30, 1 << 30], strides=[2, 3]
    ),
    attrs=[{"strides": [1, 1]}, {"starts": [0, -1], "ends": [1, 0], "strides": [1, -2]}],
    without={"axes=*-*": "it takes no negative axis"},
    view=True,
)
op(
    "narrow",
    lambda x, dim, start, length: x[:, start : start + length],
    lambda m=3, n=4: (tensor(m, n + 3), 1, 2, n),
    kernel="as_strided",
    modes=["eager"],
    not_on_cpu={"grad/*sliced*": "the gradient is written outside its memory"},
)
op(
    "crop",
    crop,
    lambda m=3, n=4: call(tensor(m + 2, n + 3), shape=[m + 1, n + 1], offsets=[1, 2]),
    attrs={"shape": [[-1, 1]]},
    dtypes=REAL,
)

movement(
    "gather",
    lambda x, index, axis: np.take(x, index[:, 0] if index.ndim == 2 else index, axis),
    {
        "": selecting,
        "scalar": lambda n=4: call(tensor(n, 3), tensor(domain=indices(min(n, 3))), axis=0),
        "column": column,
    },
    attrs={"axis": [1, -1], **NARROW_INDEX},
)
movement("index_select", np.take, selecting, attrs={"axis": [1, -1], **NARROW_INDEX})
movement(
    "gather_nd",
    gather_nd,
    {"": addressed(), "batched": addressed(2), "batched-twice": addressed(2, 3), "one-place": one_place},
    attrs={"_depth": [1, 3], **NARROW_INDEX},
)
op(
    "take_along_axis",
    np.take_along_axis,
    take_along,
    attrs={"axis": [0, -1], "_thin": [True], **NARROW_INDEX},
    dtypes=REAL,
)
op(
    "index_sample",
    lambda x, index: np.take_along_axis(x, index, 1),
    lambda m=4, n=5, k=7, *, _index="int64": (tensor(m, n), tensor(m, k, domain=indices(n, dtype=_index))),
    attrs=NARROW_INDEX,
    dtypes=REAL,
)
op(
    "take",
    np.take,
    lambda m=3, n=4, k=9, *, mode="raise", _batch=(2,): (
        tensor(m, n),
        tensor(*_batch, k, domain=indices(m * n * (1 if mode == "raise" else 3), negative=True)),
    ),
    attrs={"mode": ["wrap", "clip"], "_batch": [(), (2, 3)]},
    kernel="index_select",
)
op(
    "multiplex",
    lambda inputs, index: np.stack(inputs)[index[:, 0], np.arange(len(index))],
    lambda m=6, n=4: ([tensor(m, n) for _ in range(3)], tensor(m, 1, domain=indices(3, dtype="int32"))),
)
movement(
    "masked_select",
    lambda x, mask: x[np.broadcast_to(mask, x.shape)],
    {
        "": lambda *shape: (tensor(*shape), tensor(*shape, domain=booleans, broadcasts=True)),
        "row": lambda m=4, n=7: (tensor(m, n), tensor(n, domain=booleans)),
    },
    ranks=(1, 5),
)
movement(
    "where",
    np.where,
    {
        "": lambda *shape: tuple(tensor(*shape, domain=domain, broadcasts=True) for domain in (booleans, real, real)),
        "broadcast": lambda a=2, b=3, c=5: (tensor(b, c, domain=booleans), tensor(c), tensor(a, b, 1)),
    },
    without={"in-place*": "where_ writes to its second argument"},
)
op(
    "shard_index",
    shard_index,
    lambda n=30: call(tensor(n, 1, domain=between(0, 19)), index_num=20, nshards=3, shard_id=1),
    attrs={"shard_id": [0, 2], "ignore_value": [-7]},
    dtypes=["int64", "int32"],
)
