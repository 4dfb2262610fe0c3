"""The operators of Paddle's legacy IR, which are the only way to its `_raw` kernels; and the copy of a graph."""

from __future__ import annotations

from typing import Any

from paddle import _C_ops, _legacy_C_ops
from paddle.base import core

from parity.errors import Unsupported
from parity.protocol.devices import Launch
from parity.worker.ops.tensors import dtype_name
from parity.worker.placement import report


def operator(name: str, *tensors: Any, **attrs: Any) -> Any:
    if not hasattr(_legacy_C_ops, name):
        raise Unsupported(f"this Paddle has no legacy operator {name}")
    return getattr(_legacy_C_ops, name)(*tensors, *(part for pair in attrs.items() for part in pair))


def shaped_like(name: str, blank: Any, **attrs: Any) -> Any:
    """An operator with no input, whose result has the shape and dtype of `blank`."""
    dtype = getattr(core.VarDesc.VarType, dtype_name(blank).replace("bfloat", "BF").replace("float", "FP"))
    return operator(name, shape=list(blank.shape), dtype=dtype, **attrs)


def memcpy_d2h(x: Any) -> Any:
    """Paddle's log names no copy, so the place of the result tells where it went."""
    result = _C_ops.memcpy_d2h(x, 0)
    report([Launch("memcpy_d2h", dtype_name(x), result.place.is_cpu_place())])
    return result
