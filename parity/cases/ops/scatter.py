"""Writing parts of a tensor. Indices repeat wherever the result is then defined."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, between, booleans, call, drawn, indices, mostly, op, real, stored, tensor
from parity.cases.ops.indexing import (
    ADVANCED,
    BASIC,
    NARROW_INDEX,
    REAL,
    addressed,
    advanced,
    coordinates,
    elements_along,
    places_named,
    subscript,
)
from parity.cases.ops.shapes import movement


def assigned(x: Any, index: Any, value: Any) -> Any:
    x = x.copy()
    x[index] = value
    return x


def added(x: Any, index: Any, value: Any) -> Any:
    x = x.copy()
    np.add.at(x, index, value)
    return x


def along(axis: int, x: Any, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % x.ndim), index)


def scatter(x: Any, index: Any, updates: Any, overwrite: bool = True) -> Any:
    return assigned(x, index, updates) if overwrite else added(assigned(x, index, 0), index, updates)


def put_along_axis(
    x: Any,
    index: Any,
    values: Any,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
    broadcast: bool = True,
) -> Any:
    at = elements_along(index, axis)
    if reduce == "assign":
        return assigned(x, at, values)
    counts = added(np.zeros(x.shape, int), at, 1)
    if reduce in ("add", "sum", "mean"):
        total = added(x if include_self else assigned(x, at, 0), at, values)
        return total / np.maximum(counts + include_self, 1) if reduce == "mean" else total
    combine = {"mul": np.multiply, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}[reduce]
    begun = np.full(x.shape, include_self)
    for step in range(index.shape[axis]):  # within one step, no place repeats
        here, new = tuple(np.take(indices, step, axis) for indices in at), np.take(values, step, axis)
        x, begun[here] = assigned(x, here, np.where(begun[here], stored(combine(x[here], new)), new)), True
    return x


def masked_scatter(x: Any, mask: np.ndarray, value: Any) -> Any:
    return assigned(x, mask, value[: mask.sum()])


def rows(m: int = 6, k: int = 4, n: int = 5, *, overwrite: bool = True, _index: str = "int64") -> Any:
    if overwrite:
        return tensor(m + k, n), tensor(k, domain=indices(m + k, unique=True, dtype=_index)), tensor(k, n)
    return tensor(m, n), tensor(2 * k, domain=indices(m, dtype=_index)), tensor(2 * k, n)


def slabs(m: int = 4, n: int = 3, k: int = 7, *, _axis: int = 0, _index: str = "int64") -> Any:
    shape = [m, n, 2]
    x, index = tensor(*shape), tensor(k, domain=indices(shape[_axis], dtype=_index))
    shape[_axis] = k
    return x, index, _axis, tensor(*shape)


def elements(m: int = 4, n: int = 5, k: int = 6, *, _axis: int = 1, _index: str = "int64", domain: Any = real) -> Any:
    shape = (k, n) if _axis % 2 == 0 else (m, k)
    index = tensor(*shape, domain=indices((m, n)[_axis], dtype=_index))
    return tensor(m, n, domain=domain), index, tensor(*shape, domain=domain), _axis


def distinct_elements(m: int = 4, n: int = 2, k: int = 3, *, _single: bool = False) -> Any:
    lanes = drawn(lambda random, shape: np.argsort(random.random((m, n + k)))[:, :k], "int64")
    return tensor(m, n + k), tensor(m, k, domain=lanes), tensor(1, 1) if _single else tensor(m, k), 1


def reducing(reduce: str) -> Any:
    domain = mostly(between(0.5, 2)) if reduce == "mul" else real  # a product stays in the range of float16
    return lambda m=4, n=5, k=6, *, _axis=1, _index="int64": call(
        *elements(m, n, k, _axis=_axis, _index=_index, domain=domain), reduce=reduce
    )


def as_in_torch(m: int = 4, n: int = 5, k: int = 6) -> Any:
    x, index, values, axis = elements(m, n, k)
    return x, axis, index, values


def basic_assignment(a: int = 2, b: int = 3, c: int = 5, *, _subscript: str = "range", _value: str = "whole") -> Any:
    x, index = tensor(a + 2, b + 2, c + 2), BASIC[_subscript]
    shape = np.broadcast_to(0, x.shape)[index].shape
    return x, index, {"whole": tensor(*shape), "row": tensor(*shape[-1:]), "number": 3}[_value]


def advanced_assignment(
    a: int = 2, b: int = 1, c: int = 2, k: int = 3, *, _subscript: str = "rows", _number: bool = False
) -> Any:
    shape = (a + k, b + k, c + k + 2)
    value = {"rows": (k, *shape[1:]), "columns": (k, 1), "pairs": (shape[2],), "apart": (k, shape[1]), "outer": (k, 2)}
    return (
        tensor(*shape),
        advanced(_subscript, shape, k, unique=True),
        3 if _number else tensor(*value.get(_subscript, ())),
    )


def places(m: int = 2, n: int = 3, k: int = 6, *, accumulate: bool = False) -> Any:
    m += 0 if accumulate else k
    first = tensor(k, domain=indices(m, negative=True, unique=not accumulate))
    return tensor(m, n, 2), (first, tensor(k, domain=indices(n))), tensor(k, 2)


SETITEM: dict[str, Any] = {"run": "parity.worker.ops.indexing:setitem", "mutates": True}
movement(
    "Tensor.__setitem__",
    assigned,
    basic_assignment,
    attrs={"_subscript": [style for style in BASIC if style != "range"], "_value": ["row", "number"]},
    name="setitem",
    kernel=["set_value_with_tensor", "set_value", "strided_copy"],
    **SETITEM,
)
movement(
    "Tensor.__setitem__",
    assigned,
    advanced_assignment,
    attrs={"_subscript": ADVANCED, "_number": [True]},
    name="setitem.tensors",
    kernel=["index_elementwise_put_with_tensor", "index_elementwise_put", "index_put", "masked_fill"],
    largest=17,
    not_on_cpu=dict.fromkeys(["*sliced*", "*static/*inner-mask*"], "Paddle writes outside the tensor's memory"),
    **SETITEM,
)
op(
    "slice_scatter",
    lambda x, value, *where: assigned(x, subscript(x.ndim, *where), value),
    lambda m=3, n=4: (tensor(m, 2 * n + 1), tensor(m, n), [1], [1], [2 * n + 1], [2]),
    kernel="set_value_with_tensor",
)
op(
    "select_scatter",
    lambda x, values, axis, index: assigned(x, along(axis, x, index), values),
    lambda m=3, n=4: (tensor(m, 3, n), tensor(m, n), 1, 2),
    kernel="set_value_with_tensor",
)

op("scatter", scatter, rows, attrs={"overwrite": [False], **NARROW_INDEX}, dtypes=REAL)
op(
    "scatter_nd_add",
    lambda x, index, updates: added(x, places_named(index), updates),
    {
        "": addressed(updates=True),
        "batched": addressed(2, updates=True),
        "batched-twice": addressed(2, 3, updates=True),
    },
    attrs={"_depth": [1, 3], **NARROW_INDEX},
    dtypes=REAL,
)
op(
    "scatter_nd",
    lambda index, updates, shape: added(np.zeros_like(updates, shape=shape), places_named(index), updates),
    lambda m=3, k=9, c=4, *, _batch=(): (coordinates((*_batch, k), (m,)), tensor(*_batch, k, c), [m, c]),
    attrs={"_batch": [(2,)]},
    kernel="scatter_nd_add",
)
op(
    "index_add",
    lambda x, index, axis, value: added(x, along(axis, x, index), value),
    slabs,
    attrs={"_axis": [1, -1], **NARROW_INDEX},
    dtypes=REAL,
)
op(
    "index_fill",
    lambda x, index, axis, value: assigned(x, along(axis, x, index), value),
    lambda m=4, n=5, k=3, *, _axis=0: (tensor(m, n), tensor(k, domain=indices((m, n)[_axis])), _axis, 3),
    attrs={"_axis": [1]},
    dtypes=REAL,
    kernel="index_put",
)
movement(
    "index_put",
    lambda x, indices, value, accumulate=False: (added if accumulate else assigned)(x, indices, value),
    places,
    attrs={"accumulate": [True]},
    dtypes=REAL,
)

op("put_along_axis", put_along_axis, distinct_elements, attrs={"_single": [True]}, dtypes=REAL, largest=4099)
for _reduce in ("add", "mul", "mean", "amax", "amin"):
    op(
        "put_along_axis",
        put_along_axis,
        reducing(_reduce),
        attrs={"_axis": [0], "include_self": [False], "broadcast": [False], **NARROW_INDEX},
        name=f"put_along_axis.{_reduce}",
        dtypes=REAL if _reduce in ("add", "amax", "amin") else FLOATS,
        largest=4099 if _reduce == "add" else 17,
    )
op(
    "scatter_add",
    lambda x, dim, index, src: put_along_axis(x, index, src, dim, "add"),
    as_in_torch,
    kernel="put_along_axis",
    largest=129,
)
op(
    "scatter_reduce",
    lambda x, dim, index, src, reduce: put_along_axis(x, index, src, dim, reduce),
    lambda m=4, n=5: call(*as_in_torch(m, n), reduce="sum"),
    attrs={"reduce": ["mean"]},
    kernel="put_along_axis",
    largest=129,
)

movement(
    "masked_fill",
    lambda x, mask, value: np.where(mask, np.full_like(x, value) if isinstance(value, int) else value, x),
    {
        "": lambda *shape: (tensor(*shape), tensor(*shape, domain=booleans, broadcasts=True), 3),
        "row": lambda m=4, n=7: (tensor(m, n), tensor(n, domain=booleans), tensor()),
    },
    kernel=["masked_fill", "where"],
)
op(
    "masked_scatter",
    masked_scatter,
    lambda m=4, n=5: (tensor(m, n), tensor(m, n, domain=booleans), tensor(m * n)),
    kernel="where",
)
