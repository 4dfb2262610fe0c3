"""One tensor in another shape or order, and views of it."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, call, given, indices, op, tensor
from parity.families import VIEWS
from parity.vocabulary import COPY

MOVABLE = (*FLOATS, "int32", "int64", "bool", "complex64")
EAGER = ["eager"]


def movement(api: str, *args: Any, **kwargs: Any) -> None:
    """An op that only copies elements, of whatever dtype.

    If eager mode makes a view in place of its kernel, it is declared once more with views switched off.
    """
    kwargs = {"dtypes": MOVABLE, **kwargs}
    declared = op(api, *args, **kwargs)
    if declared.kernels[0] in VIEWS:
        packed = dict.fromkeys(["transposed", "sliced", "in-place*"], "without views, no tensor has strides")
        copying = {
            "name": declared.name + COPY,
            "view": False,
            "modes": EAGER,
            "without": {**declared.without, **packed},
        }
        op(api, *args, **{**kwargs, **copying}, if_registered=True, flags={"FLAGS_use_stride_kernel": False})


def having(**attrs: Any) -> Any:
    """A tensor of any shape, and the attributes that have no default."""
    return lambda *shape: call(tensor(*shape), **attrs)


def axes(axis: Any) -> Any:
    return tuple(axis) if isinstance(axis, list) else axis


def reshape(x: Any, shape: Any) -> Any:
    return x.reshape([x.shape[i] if size == 0 else size for i, size in enumerate(shape)])


def flatten(x: Any, start_axis: int = 0, stop_axis: int = -1) -> Any:
    x = np.atleast_1d(x)
    start, stop = start_axis % x.ndim, stop_axis % x.ndim + 1
    if start >= stop:
        raise ValueError("the last axis comes before the first")
    return x.reshape((*x.shape[:start], int(np.prod(x.shape[start:stop])), *x.shape[stop:]))


def unflatten(x: Any, axis: int, shape: list[int]) -> Any:
    return x.reshape((*x.shape[:axis], *shape, *x.shape[axis:][1:]))


def squeeze(x: Any, axis: Any = None) -> Any:
    """An axis that is not of size one stays."""
    return np.squeeze(x, None if axis is None else tuple(named for named in np.atleast_1d(axis) if x.shape[named] == 1))


def unsqueeze(x: Any, axis: Any) -> Any:
    for named in np.atleast_1d(axis):
        x = np.expand_dims(x, named)
    return x


def expand(x: Any, shape: Any) -> Any:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return np.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, shape, strict=True)])


def as_strided(x: Any, shape: list[int], stride: list[int]) -> Any:
    return x.ravel()[np.tensordot(stride, np.indices(shape), 1)]


def unfold(x: Any, axis: int, size: int, step: int) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(x, size, axis)
    return np.take(windows, np.arange(0, x.shape[axis] - size + 1, step), axis % x.ndim)


def roll(x: Any, shifts: Any, axis: Any = None) -> Any:
    if np.size(shifts) != np.size(axis):
        raise ValueError("each axis needs a shift of its own")
    return np.roll(x, shifts, axes(axis))


def reduce_as(x: Any, target: Any) -> Any:
    return x.sum((0, 2))[:, None]


def regrouped(*shape: int, _kept: int | None = None, _inferred: int | None = None) -> Any:
    """The sizes are reversed around one that is kept, which a 0 then stands for. A -1 stands for any other."""
    sizes = [size for axis, size in enumerate(shape) if axis != _kept][::-1]
    if _kept is not None:
        sizes.insert(_kept, 0)
    if 0 in shape or any(axis is not None and axis >= len(shape) for axis in (_kept, _inferred)):
        return None
    return tensor(*shape), [-1 if axis == _inferred else size for axis, size in enumerate([*sizes, 1])]


RESHAPED: dict[str, Any] = {
    "": lambda a=2, b=3, c=4, *, _shape=None: (tensor(a, b, 2 * c), _shape or [b, 2, a * c]) if a * b * c else None,
    "regrouped": regrouped,
    "to-scalar": lambda: (tensor(1, 1), []),
    "no-rows": lambda n=3: (tensor(0, n), [0, n, 1]),
    "shape-tensor": lambda m=4, n=3: (tensor(m + 1, n + 1), given([n + 1, m + 1], "int32")),
}
EXPANDED: dict[str, Any] = {
    "": lambda a=3, b=4, c=5, *, _kept=False: (tensor(b, 1), [a, -1 if _kept else b, c]),
    "scalar": lambda n=6: (tensor(), [n, 2]),
}

movement(
    "reshape",
    reshape,
    RESHAPED,
    attrs={"_shape": [[-1], [0, -1, 2]], "_kept": [0, 1, 2], "_inferred": [0, 1, 2]},
    view=True,
)
movement(
    "view",
    lambda x, shape: x.reshape(shape),
    lambda m=4, n=3: (tensor(m, 2 * n), [m, n, 2]),
    kernel="view_shape",
    view=True,
    modes=EAGER,
)
movement(
    "view_as",
    lambda x, other: x.reshape(other.shape),
    lambda m=4, n=3: (tensor(m, 2 * n), tensor(m, n, 2, grad=False)),
    kernel="view_shape",
    view=True,
    modes=EAGER,
)
movement("flatten", flatten, attrs={"start_axis": [1], "stop_axis": [1, -2]}, view=True)
op("ravel", np.ravel, kernel="flatten")
op("unflatten", unflatten, lambda a=3, b=2, c=4: (tensor(a, (b + 1) * 2, c), 1, [2, b + 1]), kernel="reshape")
movement("squeeze", squeeze, lambda m=3, n=5: tensor(1, m, 1, n), attrs={"axis": [0, -2, [0, 2], 1]}, view=True)
movement("unsqueeze", unsqueeze, having(axis=0), attrs={"axis": [2, -1, [0, 2], [3, 1]]}, ranks=(0, 4), view=True)
op("atleast_1d", np.atleast_1d, lambda: tensor(), kernel="reshape")
op("atleast_2d", np.atleast_2d, ranks=(0, 1), kernel="unsqueeze")
op("atleast_3d", np.atleast_3d, ranks=(0, 2), kernel="unsqueeze")

movement(
    "transpose",
    lambda x, perm: np.transpose(x, perm),
    lambda *shape, perm=None: call(tensor(*shape), perm=perm or [*range(1, len(shape)), 0][: len(shape)]),
    attrs={"perm": [[0, 1, 2], [0, 2, 1], [1, 0, 2], [2, 0, 1], [2, 1, 0]]},
    view=True,
)
op("t", np.transpose, ranks=(2, 2), kernel="transpose", view=True)
op("Tensor.T", np.transpose, ranks=(2, 4), kernel="transpose")
op("Tensor.mT", lambda x: np.swapaxes(x, -1, -2), ranks=(2, 4), kernel="transpose")
op("matrix_transpose", lambda x: np.swapaxes(x, -1, -2), ranks=(2, 4), kernel="transpose")
op("permute", lambda x, dims: np.transpose(x, dims), having(dims=[2, 0, 1]), ranks=(3, 3), kernel="transpose")
op(
    "moveaxis",
    np.moveaxis,
    having(source=0, destination=-1),
    attrs=[{"source": [0, 2], "destination": [1, 0]}],
    ranks=(2, 5),
    kernel="transpose",
)
movement(
    "flip", lambda x, axis: np.flip(x, axes(axis)), having(axis=-1), attrs={"axis": [0, [0, 2], [1]]}, ranks=(1, 5)
)
op("rot90", np.rot90, attrs={"k": [2, 3, -1], "axes": [[2, 1]]}, ranks=(2, 4), kernel="flip")
movement(
    "roll",
    roll,
    having(shifts=2),
    attrs=[{"axis": 0}, {"shifts": -9, "axis": -1}, {"shifts": [1, -2], "axis": [2, 1]}, {"shifts": 0}],
    ranks=(1, 5),
)

movement("expand", expand, EXPANDED, attrs={"_kept": [True]})
op("broadcast_to", expand, EXPANDED, kernel="expand")
movement(
    "expand_as",
    lambda x, y: np.broadcast_to(x, y.shape),
    lambda a=3, b=4, c=5: (tensor(b, 1), tensor(a, b, c, grad=False)),
)
op("reduce_as", reduce_as, lambda a=3, b=4, c=5: (tensor(a, b, c), tensor(b, 1, grad=False)))
movement(
    "tile",
    lambda x, repeat_times: np.tile(x, repeat_times),
    {"": having(repeat_times=[2]), "many": lambda n=9: call(tensor(2), repeat_times=[n + 1, 1])},
    attrs={"repeat_times": [[2, 1, 3], [1, 1, 1], [2, 1, 2, 1]]},
)
op("Tensor.repeat", lambda x, *times: np.tile(x, times), lambda m=3, n=4: (tensor(m, n), 2, 1, 3), kernel="tile")
op(
    "repeat_interleave",
    np.repeat,
    having(repeats=3),
    attrs={"axis": [0, 1, -1], "repeats": [1]},
    dtypes=(*FLOATS, "int32", "int64"),
    ranks=(1, 5),
)
op(
    "repeat_interleave",
    np.repeat,
    lambda m=3, n=7, *, _index="int64": (tensor(m, n), tensor(n, domain=indices(4, dtype=_index)), 1),
    attrs={"_index": ["int32"]},
    name="repeat_interleave.tensor",
    kernel="repeat_interleave_with_tensor_index",
)

movement(
    "as_strided",
    as_strided,
    lambda m=4, n=3, *, _overlap=False: (tensor(2 * m * n + 1), [m, n], [1, 1] if _overlap else [2, 2 * m]),
    attrs={"_overlap": [True]},
    view=True,
    modes=EAGER,
    without={"sliced": "it addresses the storage, and not the elements"},
)
movement(
    "unfold",
    unfold,
    lambda m=3, n=6: call(tensor(m + 2, n + 2), axis=1, size=2, step=2),
    attrs={"axis": [0, -1], "step": [1, 3]},
    name="Tensor.unfold",
    kernel="tensor_unfold",
    view=True,
    modes=EAGER,
)
movement(
    "Tensor.contiguous",
    np.transpose,
    run="parity.worker.ops.indexing:made_contiguous",
    kernel=["contiguous", "transpose"],  # Paddle logs no launch of the first, which cannot fall back either
    ranks=(2, 9),
    modes=EAGER,
    grad=False,
)
