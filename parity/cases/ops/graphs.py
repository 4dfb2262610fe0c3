"""Learning on graphs: reductions over segments and edges, and the sampling and renumbering of neighbours."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, KILLS_THE_CPU, call, drawn, given, indices, nonzero, op, real, stored, tensor

INDICES = ("int64", "int32")
_MESSAGES: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda x, y: x * stored(1 / (y + 1e-12)),
}


def pooled(x: Any, groups: np.ndarray, count: int, how: str) -> Any:
    """The rows of `x`, reduced in `count` groups. A group with no rows gives zeros."""
    if not x.size:
        raise ValueError("there are no rows to reduce")
    sizes = np.bincount(groups, minlength=count)
    per_row, result = sizes.reshape(-1, *[1] * (x.ndim - 1)), np.zeros_like(x, shape=(count, *x.shape[1:]))
    if how in ("max", "min"):
        for size in np.unique(sizes[sizes > 0]):  # groups of one size make a rectangle
            rows = np.flatnonzero(sizes[groups] == size)
            members = rows[np.argsort(groups[rows], kind="stable")].reshape(-1, size)
            result[sizes == size] = getattr(np, how)(x[members], 1)
        return result
    np.add.at(result, groups, x)
    if how == "mean" and x.dtype.kind == "i":
        return (np.sign(result) * (abs(result) // np.maximum(per_row, 1))).astype(x.dtype)
    return stored(result) / np.maximum(per_row, 1) if how == "mean" else result


def segment(how: str, data: Any, segment_ids: np.ndarray) -> Any:
    return pooled(data, segment_ids, segment_ids.max() + 1, how)


def segmented(rows: int = 11, columns: int = 5, *, _index: str = "int64") -> Any:
    """Some segments are empty."""
    ids = drawn(lambda random, shape: np.sort(random.integers(0, shape[0] // 3 + 1, shape) * 3 // 2), _index)
    return tensor(rows, columns), tensor(rows, domain=ids)


def message(x: Any, y: Any, message_op: str) -> Any:
    if not (x.size and y.size):
        raise ValueError("there are no messages")
    rank = max(x.ndim, y.ndim, 2)  # features broadcast from their last axis
    x, y = (operand.reshape(len(operand), *[1] * (rank - operand.ndim), *operand.shape[1:]) for operand in (x, y))
    return _MESSAGES[message_op](x, y)


def send_u_recv(x: Any, src: np.ndarray, dst: np.ndarray, reduce_op: str = "sum", out_size: Any = None) -> Any:
    return pooled(x[src], dst, out_size or len(x), reduce_op)


def send_ue_recv(
    x: Any, y: Any, src: Any, dst: Any, message_op: str = "add", reduce_op: str = "sum", out_size: Any = None
) -> Any:
    return pooled(stored(message(x[src], y, message_op)), dst, out_size or len(x), reduce_op)


def send_uv(x: Any, y: Any, src: np.ndarray, dst: np.ndarray, message_op: str = "add") -> Any:
    return message(x[src], y[dst], message_op)


def ends(nodes: int, edges: int, dtype: str, out_size: int | None) -> list[Any]:
    """An edge ends at a node that the result has a row for."""
    return [tensor(edges, domain=indices(most, dtype=dtype)) for most in (nodes, min(nodes, out_size or nodes))]


def bare_edges(
    nodes: int = 6, edges: int = 13, features: int = 5, *, _index: str = "int64", out_size: int | None = None
) -> Any:
    return tensor(nodes, features), *ends(nodes, edges, _index, out_size)


def with_features(
    per_edge: bool, nodes: int = 6, edges: int = 13, features: int = 5,
    *, message_op: str = "add", _narrow: str = "", _index: str = "int64", out_size: int | None = None,
) -> Any:  # fmt: skip
    x = tensor(nodes, 1 if _narrow == "x" else features)
    shape = edges if per_edge else nodes, 1 if _narrow == "y" else features
    return x, tensor(*shape, domain=nonzero if message_op == "div" else real), *ends(nodes, edges, _index, out_size)


def graph_op(name: str, *args: Any, **kwargs: Any) -> None:
    op(f"geometric.{name}", *args, name=name, **kwargs)


_INT32 = {"_index": ["int32"]}
_REDUCING: dict[str, list[Any]] = {"reduce_op": ["mean", "max", "min"], "out_size": [9], **_INT32}
_COMBINING = {"message_op": ["sub", "mul", "div"], "_narrow": ["x", "y"], **_INT32}
for _how in ("sum", "mean", "max", "min"):
    graph_op(
        f"segment_{_how}",
        partial(segment, _how),
        segmented,
        attrs=_INT32,
        kernel="segment_pool",
        only_at_full={"empty:0": KILLS_THE_CPU},
        dtypes=FLOATS + INDICES,
    )
graph_op(
    "send_u_recv",
    send_u_recv,
    bare_edges,
    attrs=_REDUCING,
    dtypes=FLOATS + INDICES,
)
graph_op(
    "send_ue_recv",
    send_ue_recv,
    partial(with_features, True),
    attrs=[
        *({name: value} for name, values in (_COMBINING | _REDUCING).items() for value in values),
        *({"message_op": "mul", "reduce_op": how} for how in ("mean", "max")),
        *({"_narrow": "y", "reduce_op": how} for how in ("mean", "min")),
    ],
)
graph_op("send_uv", send_uv, partial(with_features, False), attrs=_COMBINING)


def reindex(x: np.ndarray, neighbors: Any, count: Any) -> Any:
    """Nodes are numbered as they first appear. Each type of edge has its own neighbours and counts."""
    neighbors, count = (given if isinstance(given, list) else [given] for given in (neighbors, count))
    named = np.concatenate([x, *neighbors]).tolist()
    if len(named) == len(x):
        raise ValueError("there are no edges")
    numbers = {node: i for i, node in enumerate(dict.fromkeys(named))}
    centres = np.concatenate([np.repeat(np.arange(len(x)), counts) for counts in count])
    return [
        np.array(values, x.dtype) for values in ([numbers[node] for node in named[len(x) :]], centres, list(numbers))
    ]


def neighbourhoods(n: int, degrees: list[int]) -> tuple[Any, Any, Any]:
    counts = np.resize(degrees, n)
    centres, neighbours = (indices(3 * n, unique=unique).source for unique in (True, False))
    assert centres and neighbours
    return tensor(n, domain=drawn(centres)), tensor(counts.sum(), domain=drawn(neighbours)), given(counts, "int32")


def of_two_types(n: int = 5) -> Any:
    (x, *first), (_, *second) = neighbourhoods(n, [2, 0, 3]), neighbourhoods(n, [1, 2])
    return x, *map(list, zip(first, second, strict=True))


_REINDEXING: dict[str, Any] = {"kernel": "graph_reindex", "dtypes": INDICES, "grad": False}
graph_op("reindex_graph", reindex, lambda n=5: neighbourhoods(n, [2, 0, 3]), **_REINDEXING)
graph_op("reindex_heter_graph", reindex, of_two_types, **_REINDEXING)


def sampled(
    row: Any, colptr: Any, *rest: Any, sample_size: int = -1, eids: Any = None, return_eids: bool = False
) -> Any:
    """The counts are known; the neighbours and their edges are free."""
    degrees = np.diff(colptr)[rest[-1]]
    counts = (degrees if sample_size < 0 else np.minimum(degrees, sample_size)).astype("int32")
    if not counts.sum():
        raise ValueError("there is nothing to sample")
    return [np.zeros(counts.sum(), row.dtype), counts, np.zeros(counts.sum(), row.dtype)][: 2 + return_eids]


def are_neighbours(out: Any, row: Any, colptr: Any, *rest: Any, eids: Any = None, **_: Any) -> dict[str, Any]:
    """No two edges of this graph start at one node, so a neighbour tells its edge."""
    centres, edges = np.repeat(rest[-1], out[1]), np.argsort(row)[out[0]]
    claims = {
        "neighbours of their node": (colptr[centres] <= edges) & (edges < colptr[centres + 1]),
        "drawn without replacement": len(np.unique(edges)) == len(edges),
    }
    return claims | ({"the ids of their edges": (out[2], eids[edges])} if len(out) > 2 else {})


def adjacency(weighted: bool, n: int = 9, *, return_eids: bool = False) -> Any:
    starts = np.cumsum([0, *np.resize([5, 0, 2, 7, 3], n + 1)])
    row, eids = (tensor(starts[-1], domain=drawn(lambda random, shape: random.permutation(shape[0]))) for _ in range(2))
    weights = [given(np.resize([0.5, 1, 2], starts[-1]), "float32")] if weighted else []
    nodes = tensor(n, domain=drawn(lambda random, shape: random.permutation(shape[0])))
    return call(row, given(starts), *weights, nodes, sample_size=3, **({"eids": eids} if return_eids else {}))


for _name, _kernel in (("sample_neighbors", "graph_sample_neighbors"), ("weighted_sample_neighbors", "")):
    graph_op(
        _name,
        sampled,
        partial(adjacency, _name.startswith("weighted")),
        attrs={"sample_size": [-1, 1], "return_eids": [True]},
        kernel=_kernel,
        dtypes=INDICES,
        grad=False,
        free=(0, 2),  # not `random`: Paddle's samplers of neighbours ignore `paddle.seed`
        holds=are_neighbours,
        largest=4099,
    )
