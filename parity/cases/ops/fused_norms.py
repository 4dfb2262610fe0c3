"""The normalizations of language models. Their statistics are float32 in any precision."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parity.cases.declare import call, detached, op, tensor

NO_SCALE = {"*inf*": "an infinity leaves no scale to divide by", "huge*": "the squares overflow"}


def inverse_rms(x: Any, first_axis: int, epsilon: float) -> Any:
    if not math.prod(x.shape[first_axis:]):
        raise ValueError("nothing has no mean")
    return 1 / np.sqrt((x * x).mean(tuple(range(first_axis, x.ndim)), keepdims=True) + epsilon)


def rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: float = 1e-5) -> Any:
    first = x.ndim - len(normalized_shape)
    inverse = inverse_rms(x, first, eps)
    return x * inverse * (1 if weight is None else weight), detached(inverse).reshape(x.shape[:first]).astype("float32")


def scaled(*shape: int, _axes: int = 1, _weight: bool = True) -> Any:
    return call(tensor(*shape), list(shape[-_axes:]), tensor(*shape[-_axes:]) if _weight else None)


op(
    "nn.functional.rms_norm",
    rms_norm,
    {"": scaled, "rows": lambda rows=6, width=19: scaled(rows, width)},
    attrs={"_axes": [2], "_weight": [False], "eps": [2.0**-11]},
    ranks=(2, 5),
    run="parity.worker.ops.fused:rms_norm",
    without=NO_SCALE,
)
