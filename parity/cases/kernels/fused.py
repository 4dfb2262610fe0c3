"""The definitions of fused kernels, with their arguments as `paddle._C_ops` takes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from parity.cases.ops import fused_activations as activations
from parity.cases.ops import fused_linears as linears
from parity.cases.ops import fused_norms as norms
from parity.cases.ops import rotary
from parity.cases.ops._fused import INT8


def _by_name(quantization: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(INT8, quantization, strict=True))


def rms_norm(x: Any, weight: Any, shape: Any, epsilon: float) -> Any:
    return norms.rms_norm(x, shape, weight, epsilon)


def fused_rms_norm(x: Any, bias: Any, residual: Any, weight: Any, shift: Any, epsilon: float, *rest: Any) -> Any:
    return norms.fused_rms_norm(x, weight, shift, epsilon, rest[0], bias, residual, **_by_name(rest[1:]))


def fused_layer_norm(x: Any, bias: Any, residual: Any, weight: Any, shift: Any, epsilon: float, *rest: Any) -> Any:
    alpha, first_axis = rest[:2]
    return norms.fused_layer_norm(x, weight, shift, epsilon, alpha, first_axis, bias, residual, **_by_name(rest[2:]))


def dropout_layer_norm(*args: Any) -> Any:
    x, residual, bias, scale, shift, rate, is_test, _, _, mode, epsilon = args
    mode = mode.replace("downgrade", "downscale")
    return norms.dropout_layer_norm(x, residual, bias, scale, shift, rate, epsilon, not is_test, mode)


def bias_act(*args: Any) -> Any:
    x, bias, scales, shift, smooth, method, dtype = args[:7]
    return activations.bias_act(x, bias, scales, shift, smooth, method, dtype, **_by_name(args[7:]))


def fc(x: Any, weight: Any, bias: Any, leading: int, activation: str, is_padded: bool) -> Any:
    if is_padded or activation not in ("", "relu"):
        raise TypeError("it has no definition with these")
    rows = linears.linear_activation(x.reshape(-1, weight.shape[0]), weight, bias, activation=activation)
    return rows.reshape(*x.shape[:leading], -1)


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "cross_entropy_with_softmax_bwd_w_downcast": activations.downcast_gradient,
    "fast_ln": norms.layer_norm_of_rows,
    "fast_rms_norm": norms.rms_norm_of_rows,
    "fc": fc,
    "fused_bias_act": bias_act,
    "fused_bias_dropout_residual_layer_norm": dropout_layer_norm,
    "fused_bias_residual_layernorm": fused_layer_norm,
    "fused_gemm_epilogue": linears.linear_activation,
    "fused_partial_rope": rotary.partial_rotary,
    "fused_rms_norm_ext": norms.rms_norm_of_rows,
    "fused_rms_norm_quant": fused_rms_norm,
    "fused_rotary_position_embedding": rotary.rotary,
    "fused_softmax_mask": activations.masked_softmax,
    "fused_softmax_mask_upper_triangle": activations.causal_softmax,
    "rms_norm": rms_norm,
}
