"""The forward operators that Paddle can hand to PopART, by their legacy names."""

from __future__ import annotations

from typing import Any

from paddle.base import core

from parity.worker import device

_ACTIVATION = """abs acos asin atan brelu ceil cos cosh elu erf exp floor gelu hard_shrink hard_sigmoid hard_swish
    leaky_relu log log10 log1p log2 log_softmax logsigmoid mish prelu reciprocal relu relu6 round rsqrt selu sigmoid
    sign silu sin sinh softplus softshrink softsign sqrt square swish tan tanh tanh_shrink thresholded_relu"""
_ARITHMETIC = """arg_max arg_min argsort bmm cumsum elementwise_add elementwise_div elementwise_max elementwise_min
    elementwise_mod elementwise_mul elementwise_pow elementwise_sub equal greater_than less_than logical_and
    logical_not logical_or matmul matmul_v2 mean mul pow reduce_max reduce_mean reduce_min reduce_prod reduce_sum
    scale softmax sum top_k top_k_v2"""
_LOSS = """bce_loss cross_entropy2 huber_loss identity_loss kldiv_loss rank_loss sigmoid_cross_entropy_with_logits
    softmax_with_cross_entropy warpctc"""
_NETWORK = """affine_channel batch_norm bicubic_interp_v2 bilinear_interp_v2 conv2d conv2d_transpose data_norm
    depthwise_conv2d depthwise_conv2d_transpose dropout group_norm instance_norm layer_norm linear_interp_v2
    max_pool2d_with_index nearest_interp_v2 pad3d pool2d trilinear_interp_v2"""
_TENSOR = """assign assign_value cast clip concat dist dot expand expand_as_v2 expand_v2 fill_any_like fill_constant
    flatten2 flatten_contiguous_range flip gather gaussian_random lookup_table lookup_table_v2 meshgrid one_hot
    one_hot_v2 p_norm print reshape2 shape share_data slice split squeeze2 stack strided_slice tile transpose2
    uniform_random unsqueeze2 unstack where"""

_HANDLERS = f"{_ACTIVATION} {_ARITHMETIC} {_LOSS} {_NETWORK} {_TENSOR}".split()
_COMPUTE_NOTHING = {"identity_loss", "print", "shape", "share_data"}  # the first is lowered to a reduction


def handled(device_type: str) -> frozenset[str]:
    """The ops that the stand-in device has kernels for. The rest would fall back, which an IPU cannot do."""
    table = device.registry()
    keys = {op: table.get(core._get_phi_kernel_name(op)) or table.get(op, ()) for op in _HANDLERS}
    return frozenset(op for op in _HANDLERS if op in _COMPUTE_NOTHING or any(device_type in key for key in keys[op]))


def check_handlers(forward: Any, handlers: frozenset[str]) -> None:
    """Refuse a forward graph as Paddle's canonicalization pass does, with its exception and its words."""
    ops = forward.global_block().ops
    missing = sorted({op.type for op in ops} - handlers)
    if missing:
        raise NotImplementedError(f"Found unimplemented op_handler(s) for IPU: {', '.join(missing)}")
    if any(op.type == "softmax_with_cross_entropy" and op.attr("soft_label") for op in ops):
        raise ValueError("soft_label is not supported yet in IPU")
