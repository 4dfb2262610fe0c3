"""Calling one op again, as a model called it."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import _C_ops


def replay(name: str, *args: Any, **kwargs: Any) -> list:
    """Its floating-point results, without those that a kernel saves for its own gradient, in a form of its choosing."""
    if name.endswith("norm") and "16" in str(args[0].dtype):  # a norm's parameters and statistics stay in float32
        args = (args[0], *(x.astype("float32") if isinstance(x, paddle.Tensor) else x for x in args[1:]))
    result = getattr(paddle.Tensor if name.startswith("__") else _C_ops, name)(*args, **kwargs)
    outputs = list(result) if isinstance(result, (list, tuple)) else [result]
    floats = [x for x in outputs if isinstance(x, paddle.Tensor) and x._is_initialized() and x.is_floating_point()]
    return floats[-1:] if "entropy" in name else floats if name.startswith(("split", "un")) else floats[:1]
