"""Calls that take quantized weights. A test cannot know a device's packed layout, so the device packs them itself."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle.nn import quant


def _packed(codes: Any, like: Any, algo: str) -> Any:
    """`codes` has a row for each output, or in int4 for each two. Each reaches the largest code: its scale is 1."""
    rows = codes.numpy()
    if algo.endswith("4"):
        rows = np.stack([(rows << 4) >> 4, rows >> 4], 1).reshape(2 * len(rows), rows.shape[1])
    weights = np.ascontiguousarray(rows.T, np.float32)
    if like.dtype == paddle.bfloat16:
        return quant.weight_quantize(paddle.to_tensor((weights.view(np.uint32) >> 16).astype(np.uint16)), algo)[0]
    return quant.weight_quantize(paddle.to_tensor(weights.astype(np.float16)), algo)[0]


def weight_dequantize(x: Any, scale: Any, algo: str = "weight_only_int8", **more: Any) -> Any:
    return quant.weight_dequantize(_packed(x, scale, algo), scale, algo, **more)


def round_trip(x: Any, algo: str = "weight_only_int8", **groups: Any) -> Any:
    return quant.weight_dequantize(*quant.weight_quantize(x, algo, **groups), algo, **groups)


def weight_only_linear(x: Any, weight: Any, *args: Any, **more: Any) -> Any:
    weight_dtype = args[2] if len(args) > 2 else more.get("weight_dtype", "int8")
    if not x.stop_gradient and not paddle.is_compiled_with_cuda():
        more["arch"] = 80  # Paddle refuses a gradient unless a GPU's architecture is named
    return quant.weight_only_linear(x, _packed(weight, x, f"weight_only_{weight_dtype}"), *args, **more)


def llm_int8_linear(x: Any, weight: Any, *args: Any, **more: Any) -> Any:
    return quant.llm_int8_linear(x, _packed(weight, x, "llm.int8"), *args, **more)
