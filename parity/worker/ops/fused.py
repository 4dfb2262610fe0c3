"""Fused APIs, called with their own arguments. Of their results, only those that are defined are handed on."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import _C_ops
from paddle.incubate.nn import functional as fused


def _with_statistics(out: Any, *statistics: Any) -> tuple:
    """Paddle marks a norm's statistics as differentiable, but no gradient kernel takes their gradients."""
    for statistic in statistics:
        statistic.stop_gradient = True
    return (out, *statistics)


def rms_norm(*args: Any, **kwargs: Any) -> tuple:
    return _with_statistics(*paddle.nn.functional.rms_norm(*args, **kwargs))


def fused_rms_norm_ext(*args: Any, **kwargs: Any) -> tuple:
    return _with_statistics(*fused.fused_rms_norm_ext(*args, **kwargs))


def fast_rms_norm(*args: Any, **kwargs: Any) -> tuple:
    return _with_statistics(*fused.fast_rms_norm(*args, **kwargs))


def fast_ln(*args: Any, **kwargs: Any) -> tuple:
    return _with_statistics(*fused.fast_ln(*args, **kwargs))


def _sum_if_written(results: Any, written: bool) -> Any:
    """Older versions return a lone tensor where there is no residual."""
    return results[: 1 + written] if isinstance(results, (list, tuple)) else results


def fused_rms_norm(*args: Any, **kwargs: Any) -> Any:
    return _sum_if_written(fused.fused_rms_norm(*args, **kwargs), kwargs.get("residual") is not None)


def fused_layer_norm(x: Any, norm_weight: Any, norm_bias: Any, *args: Any, **kwargs: Any) -> Any:
    written = kwargs.get("residual") is not None and (norm_weight is not None or norm_bias is not None)
    return _sum_if_written(fused.fused_layer_norm(x, norm_weight, norm_bias, *args, **kwargs), written)


def fused_rotary_position_embedding(q: Any, k: Any = None, v: Any = None, *args: Any, **kwargs: Any) -> list:
    results = fused.fused_rotary_position_embedding(q, k, v, *args, **kwargs)
    return [result for given, result in zip((q, k, v), results) if given is not None]


def fused_linear_activation(
    x: Any, y: Any, bias: Any, trans_x: bool = False, trans_y: bool = False, activation: Any = None
) -> Any:
    """In eager mode the API needs a legacy op that a CPU wheel lacks, so a plug-in's kernel is called directly."""
    if paddle.in_dynamic_mode() and not hasattr(paddle._legacy_C_ops, "fused_gemm_epilogue"):
        return _C_ops.fused_gemm_epilogue(x, y, bias, trans_x, trans_y, activation or "none")[0]
    return fused.fused_linear_activation(x, y, bias, trans_x, trans_y, activation)


def fused_linear_param_grad_add(*tensors: Any, multi_precision: bool = True, has_bias: bool = True) -> Any:
    return _C_ops.fused_linear_param_grad_add(*tensors, multi_precision, has_bias)[: 1 + has_bias]


def dropout_add_with_gradients(x: Any, y: Any, upstream: Any, p: float = 0.5, mode: str = "upscale_in_train") -> list:
    """The fused kernel itself, which the API no longer calls, and the gradients of the same draw."""
    x.stop_gradient = y.stop_gradient = False
    out = _C_ops.fused_dropout_add(x, y, None, p, False, mode, 0, False)[0]
    return [out, *paddle.grad(out, [x, y], upstream)]
