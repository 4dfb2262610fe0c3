"""What must hold of a recorded call's results, where they have more than one right value."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parity.cases.declare import plain

_DEVIATIONS = 8  # an honest dropout is further from its rate less than once in 10^14 calls


def keeps_its_share(result: Any, name: str, x: Any, seed: Any, p: Any, *_: Any, kept: Any, **__: Any) -> dict[str, Any]:
    """The definition of a dropout takes the device's own mask, so only this tells a mask that drops everything."""
    mask, rate = kept[np.abs(plain(x)) > 1e-4], float(plain(p))  # a smaller element may have been flushed
    room = _DEVIATIONS * math.sqrt(mask.size * rate * (1 - rate)) + _DEVIATIONS**2 / 3
    return {"the share that it drops": abs(np.count_nonzero(~mask) - rate * mask.size) <= room}


def _lead_to(values: Any, indices: np.ndarray, x: np.ndarray, axis: int) -> dict[str, Any]:
    shape = list(x.shape)
    shape[axis] = -1
    found = np.take_along_axis(x, indices.reshape(shape), axis).reshape(indices.shape)
    return {"indices of the values": ((found == plain(values)) & (indices >= 0)) | ~np.isfinite(x).all()}


def _along(position: int) -> Callable[..., dict[str, Any]]:
    """For an op whose axis is this argument after the tensor."""

    def holds(results: Any, name: str, x: Any, *args: Any, **_: Any) -> dict[str, Any]:
        return _lead_to(results[0], results[1], np.atleast_1d(plain(x)), args[position])

    return holds


def _in_each_plane(results: Any, name: str, x: Any, *_: Any, **__: Any) -> dict[str, Any]:
    return _lead_to(results[0], results[1], plain(x).reshape(*x.shape[:2], -1), 2)


# The ops that give values and their indices, which a tie leaves free.
INDEXED = {
    **dict.fromkeys(["cummax", "cummin", "mode"], _along(0)),
    **dict.fromkeys(["max_pool2d_with_index", "max_pool3d_with_index"], _in_each_plane),
    "kthvalue": _along(1),
}
