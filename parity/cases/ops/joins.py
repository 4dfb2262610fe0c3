"""Several tensors made one, and one made several."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, KILLS_THE_CPU, call, op, tensor
from parity.cases.ops.shapes import movement


def pieces(*shape: int, axis: int = 0, _count: int = 3) -> Any:
    """They differ in length along the axis."""
    return [tensor(*(size + i * (at == axis % len(shape)) for at, size in enumerate(shape))) for i in range(_count)]


def split(x: Any, num_or_sections: Any, axis: int = 0) -> Any:
    if isinstance(num_or_sections, int):
        return np.split(x, num_or_sections, axis)
    rest = x.shape[axis] - sum(num_or_sections) - 1
    return np.split(x, np.cumsum([rest if size == -1 else size for size in num_or_sections])[:-1], axis)


def unstack(x: Any, axis: int = 0) -> Any:
    if not x.shape[axis]:
        raise ValueError("there is nothing to unstack")
    return list(np.moveaxis(x, axis, 0))


def meshgrid(*vectors: Any) -> Any:
    return np.meshgrid(*vectors, indexing="ij")


def block_diag(inputs: list[Any]) -> Any:
    blocks = [np.atleast_2d(operand) for operand in inputs]
    ends = np.cumsum([block.shape[1] for block in blocks])
    return np.concatenate(
        [
            np.pad(block, [(0, 0), (end - block.shape[1], ends[-1] - end)])
            for block, end in zip(blocks, ends, strict=True)
        ]
    )


def combinations(x: Any, r: int = 2, with_replacement: bool = False) -> Any:
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return np.stack([x[list(column)] for column in zip(*choose(range(len(x)), r), strict=True)], 1)


def even(a: int = 2, b: int = 1, c: int = 2) -> Any:
    return call(tensor(3 * a, 3 * b, 3 * c), 3)


def like(*shape: int, _count: int = 3) -> Any:
    return [tensor(*shape) for _ in range(_count)]


FROZEN_KILLS = {"crossed/frozen:?": KILLS_THE_CPU}
ALONG = {"axis": [1, -1]}

movement("concat", lambda x, axis=0: np.concatenate(x, axis), pieces, attrs={**ALONG, "_count": [1, 9]}, ranks=(1, 5))
movement("stack", np.stack, like, attrs={"axis": [1, 3, -2], "_count": [1, 9]}, ranks=(0, 4))
op("hstack", np.hstack, lambda *shape: like(*shape, _count=2), ranks=(0, 3), kernel="concat")
op("vstack", np.vstack, lambda *shape: like(*shape, _count=2), ranks=(0, 3), kernel="concat")
op("row_stack", np.vstack, lambda n=4: [tensor(n), tensor(2, n)], kernel="concat")
op("dstack", np.dstack, lambda *shape: like(*shape, _count=2), ranks=(0, 3), kernel="concat")
op("column_stack", np.column_stack, lambda n=4: [tensor(n), tensor(n, 2)], kernel="concat")
op("block_diag", block_diag, lambda m=2, n=3: [tensor(m, n), tensor(2), tensor(n, 1)], kernel="concat", largest=129)

movement("split", split, even, attrs=ALONG, kernel="split_with_num")
movement(
    "split",
    split,
    lambda a=2, b=1, c=3: call(tensor(a + 4, b + 4, c + 4), num_or_sections=[1, -1, 2]),
    attrs=ALONG,
    name="split.sections",
)
op("chunk", split, even, attrs=ALONG, kernel="split_with_num")
op("Tensor.split_with_sizes", split, lambda m=3, n=4: (tensor(m + 3, n), [2, m + 1]), kernel=["slice", "split"])
op(
    "tensor_split",
    lambda x, num_or_indices, axis=0: np.array_split(x, num_or_indices, axis),
    lambda m=4, n=5: call(tensor(m + 3, n + 3), num_or_indices=3),
    attrs={"axis": [1], "num_or_indices": [[1, 3]]},
    kernel=["slice", "split"],
)
op("hsplit", np.hsplit, even, kernel=["split", "split_with_num", "slice"])
op("vsplit", np.vsplit, even, kernel=["split", "split_with_num", "slice"])
op("dsplit", np.dsplit, even, kernel=["split", "split_with_num", "slice"])
COUNTED = {"dynamic:[0a]*": "a graph must know how many outputs there are"}
movement("unbind", unstack, attrs=ALONG, ranks=(1, 5), largest=129, without=COUNTED)
op("unstack", unstack, attrs=ALONG, ranks=(1, 5), largest=129, without=COUNTED, dtypes=(*FLOATS, "int32", "int64"))

movement(
    "broadcast_tensors",
    lambda x: np.broadcast_arrays(*x),
    lambda a=2, b=3, c=5: [tensor(a, 1, c), tensor(b, 1), tensor(1, 1, c)],
    only_at_full=FROZEN_KILLS,
)
op(
    "meshgrid",
    meshgrid,
    lambda a=2, b=3, c=5: (tensor(a), tensor(b), tensor(c)),
    dtypes=(*FLOATS, "int32", "int64"),
    only_at_full=FROZEN_KILLS,
)
op(
    "cartesian_prod",
    lambda x: np.stack([grid.ravel() for grid in meshgrid(*x)], 1),
    lambda m=3, n=4: [tensor(m), tensor(n)],
    kernel="meshgrid",
    only_at_full=FROZEN_KILLS,
)
op(
    "combinations",
    combinations,
    lambda n=2: tensor(n + 3),
    attrs={"r": [1, 3], "with_replacement": [True]},
    kernel="masked_select",
    composite=True,
    largest=17,
)
