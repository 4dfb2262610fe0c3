"""The kernels of quantized and mixture-of-experts models in Paddle's plain ops, for a worker to run in float64.

Results in float8 are given before they are rounded.
"""

import importlib

import paddle
import paddle.nn.functional as F
from paddle.nn.quant.format import LinearDequanter


def _paddles_own(module, name):
    """The fallback that Paddle has written in Python for some devices."""
    return getattr(importlib.import_module(f"paddle.incubate.nn.functional.{module}"), name)


def weight_dequantize(x, scale, algo="int8", group_size=-1):
    codes = x.astype("float64")
    if algo.endswith("4"):
        high = paddle.floor(codes / 16)
        low = codes - 16 * high
        codes = paddle.stack([paddle.where(low > 7, low - 16, low), high], 1).flatten(0, 1)
    return codes.T * (scale.repeat_interleave(group_size, 0)[: x.shape[1]] if group_size > 0 else scale)


def round_trip(x, algo="int8", group_size=-1):
    groups = x.reshape([-1, group_size if group_size > 0 else len(x), x.shape[1]])
    steps = groups.abs().max(1, keepdim=True) / (7 if algo.endswith("4") else 127)
    return ((groups / steps).round() * steps).reshape(x.shape)


def weight_only_linear(x, weight, weight_scale, bias=None, weight_dtype="int8", group_size=-1):
    return F.linear(x, weight_dequantize(weight, weight_scale, weight_dtype, group_size), bias)


def llm_int8_linear(x, weight, weight_scale, bias, threshold=6.0):
    small = x.abs() <= threshold
    steps = (x.abs() * small.astype(x.dtype)).max(1, keepdim=True) / 127
    return weight_only_linear(paddle.where(small.all(0), (x / steps).round() * steps, x), weight, weight_scale, bias)


def apply_per_channel_scale(x, scales):
    return x @ paddle.diag(scales)


def dequantize_linear(x, scale, zero_point, axis=-1, bits=8):
    return LinearDequanter(scale.numpy(), zero_point.numpy(), axis, bits)(x)


def _in_blocks(x, height=1, power_of_two=False, epsilon=0.0):
    largest = F.max_pool2d(x.abs()[None, None], [height, 128], ceil_mode=True)[0, 0].clip(epsilon, 1e30)
    scales = paddle.where(largest == 0, paddle.ones_like(largest), largest / 448)
    scales = 2 ** paddle.log2(scales).ceil() if power_of_two else scales
    return x / scales.repeat_interleave(height, 0).repeat_interleave(128, 1)[:, : x.shape[1]], scales


def fp8_quant_blockwise(x, epsilon=0.0, quant_method="1x128", using_pow2_scale=True, **switches):
    results = []
    for matrix in [x] * (not switches.get("return_transpose_only")) + [x.T] * switches.get("input_transpose", False):
        values, scales = _in_blocks(matrix, int(quant_method.split("x")[0]), using_pow2_scale, epsilon)
        if switches.get("using_ue8m0_scale"):
            fields = (paddle.log2(scales).round() + 127).reshape([len(scales), -1, 4])
            packed = (fields * paddle.to_tensor([1, 2**8, 2**16, 2**24], "float64")).sum(-1)
            scales = packed.astype("int64").astype("int32")
        results += [values, scales.T if switches.get("output_scale_transpose", True) else scales]
    return results


def fused_act_dequant(x, scales):
    return x * scales.repeat_interleave(128, 1)[:, : x.shape[1]]


def fused_stack_transpose_quant(x, transpose):
    return _in_blocks(paddle.stack(x).transpose([0, 2, 1]).flatten(0, 1), 128)


def fused_stack_quant(x, transpose):
    return _in_blocks(paddle.concat(x), 128)


def fused_transpose_split_quant(x, input_scales, counts, pow_2_scales=False):
    values, scales = _in_blocks((x if input_scales is None else fused_act_dequant(x, input_scales)).T, 1, pow_2_scales)
    return values.split(counts, 1), scales.T.split([count // 128 for count in counts])


def fused_transpose_wlch_split_quant(x, counts, **more):
    return fused_transpose_split_quant(x.transpose([1, 0, 2, 3]).flatten(0, 2), None, counts, **more)


def _weighted_swiglu(x, prob):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value * (1 if prob is None else prob)


def fused_weighted_swiglu_act_quant(x, prob, using_pow2_scaling=False):
    return _in_blocks(_weighted_swiglu(x, prob), 1, using_pow2_scaling)


def _gradients(function, inputs, upstream):
    inputs = [operand.detach() for operand in inputs]
    for operand in inputs:
        operand.stop_gradient = False
    return paddle.grad(function(*inputs), inputs, upstream)


def fused_swiglu_weighted_bwd(x, upstream, probs):
    return _gradients(_weighted_swiglu, [x, probs], upstream), _weighted_swiglu(x, probs)


def fp8_fp8_half_gemm_fused(x, y, transpose_y, output_dtype, bias, scale=1.0, act="identity"):
    z = paddle.matmul(x, y, transpose_y=transpose_y) * scale + (0 if bias is None else bias)
    return F.gelu(z, approximate=True) if act == "gelu" else F.relu(z) if act == "relu" else z


def margin_cross_entropy(logits, label, scale, reduction, margin1=1.0, margin2=0.5, margin3=0.0, return_softmax=False):
    label = label.reshape([-1, 1]).astype("int64")
    is_target = paddle.arange(logits.shape[1]) == label
    scores = paddle.where(is_target, paddle.cos(margin1 * paddle.acos(logits) + margin2) - margin3, logits) * scale
    # Not by `cross_entropy`, which clamps at 64 on the CPU.
    losses = paddle.logsumexp(scores, 1, keepdim=True) - scores.take_along_axis(label, 1)
    loss = {"mean": paddle.mean, "sum": paddle.sum}.get(reduction, paddle.assign)(losses)
    return (loss, paddle.exp(scores - paddle.logsumexp(scores, 1, keepdim=True)).detach()) if return_softmax else loss


def _taken(x, rows):
    """By a product, with zeros for None."""
    picks = paddle.to_tensor([-1 if row is None else row for row in rows], "int64")
    return (picks[:, None] == paddle.arange(len(x))).astype(x.dtype) @ x


def moe_permute(x, scale, routemap, probs, experts, counts, alignment, do_gather=True, return_expert_indices=False):
    rowmap, tokens, weights, owners = paddle.full([len(x), experts], -1, "int32"), [], [], []
    for expert in range(experts):
        for token, choice in paddle.nonzero(routemap == expert).tolist():
            rowmap[token, expert] = len(tokens)
            tokens, weights, owners = [*tokens, token], [*weights, float(probs[token, choice])], [*owners, expert]
        padding = -len(tokens) % alignment
        tokens, weights, owners = tokens + [None] * padding, weights + [0.0] * padding, owners + [-1] * padding
    rows = _taken(x, tokens) if do_gather else paddle.zeros([0, x.shape[1]])
    scales = _taken(scale, tokens) if do_gather and scale is not None else paddle.zeros([0])
    indices = paddle.to_tensor(owners) if return_expert_indices else None
    return rows, rowmap, paddle.to_tensor(weights, "float64"), scales, indices


def moe_unpermute(x, rowmap, routemap, probs, tokens, experts, using_mix_precision=True, using_weighted_combine=False):
    owns = (rowmap[:, :, None] == paddle.arange(len(x), dtype="int32")).astype(x.dtype)
    picks = (routemap[:, :, None] == paddle.arange(experts, dtype="int32")).astype(x.dtype)
    return (owns.sum(1) * (probs if using_weighted_combine else 1)) @ x, picks @ owns @ probs


def moe_combine(x, weights, places):
    return paddle.bmm(weights[:, None], F.embedding(places.astype("int64"), x))[:, 0]


def gradients(x, weights, places, upstream):
    (of_x,) = _gradients(lambda x: moe_combine(x, weights, places), [x], upstream)
    return of_x, F.embedding(places.astype("int64"), x) * upstream[:, None]


def moe_combine_no_weight(x, weights, places, epsilon=1e-15):
    return moe_combine(x, (weights.abs() > epsilon).astype(x.dtype), places)


def _queue(chosen, expert, first_choices_first=True):
    """The (token, choice) pairs that ask for an expert."""
    pairs = [tuple(place) for place in paddle.nonzero(chosen == expert).tolist()]
    return sorted(pairs, key=lambda pair: pair[::-1]) if first_choices_first else pairs


def _seated(x, weights, seats):
    kept, places = paddle.zeros_like(weights), paddle.zeros(weights.shape, "int32")
    for place, pair in enumerate(seats):
        if pair:
            kept[pair], places[pair] = 1, place
    return _taken(x, [pair and pair[0] for pair in seats]), weights * kept, places.T


def moe_gate_dispatch(x, gate, bias, k, capacity, use_pad):
    chosen, seats = (gate if bias is None else gate + bias).topk(k)[1], []
    for expert in range(gate.shape[1]):
        queue = _queue(chosen, expert, use_pad)
        seats += (queue[:capacity] + [None] * (capacity + len(queue)))[: capacity if use_pad else len(queue)]
    ends = paddle.bincount(chosen.flatten(), minlength=gate.shape[1]).cumsum()
    return *_seated(x, gate.take_along_axis(chosen, 1), seats), ends, chosen


def moe_gate_dispatch_permute(x, gate, bias, k, capacity, world_size):
    y, *rest = moe_gate_dispatch(x, gate, bias, k, capacity, True)
    return paddle.stack([chunk.reshape([-1, capacity, x.shape[1]]) for chunk in y.chunk(world_size)], 1), rest


def moe_gate_dispatch_and_quant(*args, use_pad, use_pow2_scale):
    y, *rest = moe_gate_dispatch(*args, use_pad)
    return _in_blocks(y, 1, use_pow2_scale), rest


def moe_gate_dispatch_partial_nosoftmaxtopk(x, weights, chosen, k, capacity, experts, use_pad, **ours):
    seats, held = [], [0] * experts
    for expert in range(ours["expert_start_index"], ours["expert_end_index"]):
        queue = _queue(chosen, expert)
        kept = sorted(queue[-capacity:] if ours["reverse_token_drop"] else queue[:capacity])
        seats += kept + [None] * (capacity - len(kept)) * use_pad
        held[expert] = len(queue if use_pad else kept)
    sources = paddle.to_tensor([pair[0] if pair else len(x) for pair in seats])
    return (
        *_seated(x, weights, seats),
        sources,
        paddle.bincount(chosen.flatten(), None, experts),
        paddle.to_tensor(held),
    )


def batched_gemm(lhs, rhs, sizes, trans_lhs=False, trans_rhs=False):
    pairs = zip(lhs.split(sizes), rhs.split(sizes) if trans_lhs else rhs.unbind(), strict=True)
    return (paddle.stack if trans_lhs else paddle.concat)(
        [paddle.matmul(*pair, trans_lhs, trans_rhs) for pair in pairs]
    )


def cal_aux_loss(*args, **kwargs):
    return _paddles_own("cal_aux_loss", "math_cal_aux_loss")(*args, **kwargs)


def int_bincount(x, low, high, dtype):
    return paddle.bincount(x.flatten(), minlength=high)[low:high]


def expand_modality_expert_id(ids, num_expert_per_modality, group_size, modality_offset, is_group_expert):
    ids = ids + paddle.arange(ids.shape[1]) * (group_size if is_group_expert else 0)
    if not num_expert_per_modality:
        return ids
    numbers = paddle.arange(64 * num_expert_per_modality).reshape([32, 2, -1])  # by rank, modality and expert
    return numbers[:, modality_offset].flatten()[ids]


def build_src_rank_and_local_expert_id(counts, _, local):
    experts = paddle.searchsorted(counts.cumsum(), paddle.arange(int(counts.sum())), right=True)
    return experts // local, experts % local
