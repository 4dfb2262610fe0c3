"""What the declarations of fused ops share."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import constant, op, plain, stored
from parity.judge.compare import MARGIN

# In half precision, a parameter that kernels keep in float32 has this dtype.
WIDE = "float32"
INT8 = {"quant_scale": 0.15, "quant_round_type": 0, "quant_max_bound": 127.0, "quant_min_bound": -127.0}


def fused(name: str, *args: Any, variant: str = "", wrapped: bool = False, **kwargs: Any) -> None:
    """An API of `incubate.nn.functional`. One that is `wrapped` is called by the worker's function of its name."""
    run = f"parity.worker.ops.fused:{name}" if wrapped else None
    label = f"{name}.{variant}" if variant else name
    op(f"incubate.nn.functional.{name}", *args, name=label, run=run, run_as_api=wrapped, **kwargs)


def plus(x: Any, bias: Any) -> Any:
    """Fused kernels add in the tensors' own dtype."""
    return x if bias is None else stored(x + bias)


def quantized(
    y: Any, quant_scale: float = -1, quant_round_type: int = 0, quant_max_bound: float = 0, quant_min_bound: float = 0
) -> Any:
    """As int8, if the scale is positive. An element is not judged if rounding errors can carry it across a half."""
    if quant_scale <= 0:
        return y
    if quant_max_bound != 127:
        raise ValueError("the result is not int8")
    scaled = stored(y) * constant(np.float32(quant_scale)) * 127
    low, high = (
        np.clip(np.rint(plain(scaled) + way * MARGIN * scaled.bound()), quant_min_bound, 127) for way in (-1, 1)
    )
    return np.ma.masked_where(low != high, np.nan_to_num(low).astype("int8"))


def undropped(x: Any, rate: float, training: bool, mode: str) -> Any:
    """Dropout where it draws nothing."""
    if training and rate:
        raise ValueError("it draws random numbers")
    return stored(x * stored(1 - constant(float(rate)))) if mode == "downscale_in_infer" and rate else x
