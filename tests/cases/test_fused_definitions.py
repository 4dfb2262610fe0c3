"""The definitions of the fused ops agree with Paddle's unfused ops in float64, in their results and gradients."""

import importlib
from dataclasses import replace

import numpy as np
import pytest

from parity.calls.answers import ask
from parity.calls.truth import expect
from parity.cases.ops import catalogue
from parity.cases.recipes import Recipe, attrs_label, realize, typical_sizes
from parity.cases.samples import Array, Sample
from parity.cases.training_code import pack
from parity.judge.arithmetic import Arithmetic


def to_int8(p, y, quant_scale=-1, quant_max_bound=0, quant_min_bound=0, **_):
    return y if quant_scale < 0 else p.round(y * quant_scale * quant_max_bound).clip(quant_min_bound, quant_max_bound)


def total(*terms):
    return sum(term for term in terms if term is not None)


def rms_norm(p, x, shape, weight=None, eps=1e-5):
    inverse = p.rsqrt(x.flatten(-len(shape)).square().mean(-1) + eps)
    y = x * inverse.reshape(inverse.shape + [1] * len(shape))
    return y if weight is None else y * weight.reshape(shape), inverse.detach()


def rms_norm_of_rows(p, x, scale, epsilon=1e-5):
    return rms_norm(p, x, x.shape[-1:], scale, epsilon)


def layer_norm(p, x, weight, bias, epsilon, first=-1):
    shape = x.shape[first:]
    y = (x.flatten(first) - x.flatten(first).mean(-1, True)) / p.sqrt(x.flatten(first).var(-1, False, True) + epsilon)
    return total(y if weight is None else y * weight, bias).reshape(x.shape[:first] + shape)


def fast_ln(p, x, scale, bias, epsilon=1e-5):
    inverse = p.rsqrt(x.var(-1, False) + epsilon)
    return layer_norm(p, x, scale, bias, epsilon), x.mean(-1).detach(), inverse.detach()


def fused_rms_norm(p, x, weight, shift, epsilon, begin_norm_axis, bias=None, residual=None, **how):
    x = total(x, bias, residual)
    y = total(rms_norm(p, x, x.shape[begin_norm_axis:], weight, epsilon)[0], shift)
    return to_int8(p, y, **how), None if residual is None else x


def fused_layer_norm(p, x, weight, shift, epsilon, begin_norm_axis, bias=None, residual=None, residual_alpha=1, **how):
    x = x if residual is None else total(x, bias, residual * residual_alpha)
    if weight is None:
        return x
    return to_int8(p, layer_norm(p, x, weight, shift, epsilon, begin_norm_axis), **how), None if residual is None else x


def dropout(p, x, rate, training=True, mode="upscale_in_train"):
    return p.nn.functional.dropout(x, rate, training=training, mode=mode)


def dropout_layer_norm(p, x, residual, bias, scale, shift, dropout_rate, ln_epsilon=1e-5, **how):
    return layer_norm(p, dropout(p, total(x, bias), dropout_rate, **how) + residual, scale, shift, ln_epsilon)


def quarter_turn(p, width, neighbours):
    """The matrix that takes each pair (a, b) to (-b, a)."""
    blocks = np.eye(width // 2), np.array([[0.0, 1], [-1, 0]])
    return p.to_tensor(np.kron(*blocks[:: 1 if neighbours else -1]))


def rotary(p, q, k, v, sin=None, cos=None, position_ids=None, time_major=False, rotary_emb_base=1e4, **style):
    order, width = [1, 0, 2, 3] if time_major else [0, 1, 2, 3], q.shape[-1]
    if sin is None:
        angles = np.outer(range(q.shape[order[1]]), rotary_emb_base ** (-np.arange(0, width, 2) / width)).repeat(2, 1)
        sin, cos = p.to_tensor(np.sin(angles)), p.to_tensor(np.cos(angles))
    sin, cos = (table.reshape([-1, width]) for table in (sin, cos))
    if position_ids is not None:
        sin, cos = (p.nn.functional.embedding(position_ids, table) for table in (sin, cos))
    turn = quarter_turn(p, width, style.get("use_neox_rotary_style", True))
    heads = [operand.transpose(order) for operand in (q, k, v) if operand is not None]
    return [(head * cos.unsqueeze(-2) + head @ turn * sin.unsqueeze(-2)).transpose(order) for head in heads]


def partial_rotary(p, x, cos, sin):
    width = cos.shape[-1]
    end = x[..., -width:].reshape([*x.shape[:3], -1, 2]).transpose([0, 1, 2, 4, 3]).flatten(3)
    turned = end * cos + end @ quarter_turn(p, width, False) * sin
    return turned if width == x.shape[-1] else p.concat([x[..., :-width], turned], -1)


def bias_act(p, x, bias, dequant_scales=None, shift=None, smooth=None, act_method="gelu", **how):
    x = total(x if dequant_scales is None else x.astype("float64") * dequant_scales, bias)
    act = getattr(p.nn.functional, {"swiglu": "silu", "geglu": "gelu"}.get(act_method, act_method))
    y = act(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1] if act_method.endswith("glu") else act(x)
    return to_int8(p, y if shift is None else (y + shift) * smooth, **how)


def linear_activation(p, x, y, bias, trans_x=False, trans_y=False, activation="none"):
    z = total(p.matmul(x, y, trans_x, trans_y), bias)
    return {"none": z, "relu": p.nn.functional.relu(z), "gelu": p.nn.functional.gelu(z, True)}[activation]


def gradients(p, function, at, upstream):
    at = [tensor.detach() for tensor in at]
    for tensor in at:
        tensor.stop_gradient = False
    return p.grad(function(*at), at, upstream)


def parameter_gradients(p, x, upstream, of_weight, of_bias, has_bias=True, multi_precision=True):
    zeros = [p.zeros(shape, "float64") for shape in ([x.shape[-1], upstream.shape[-1]], upstream.shape[-1:])]
    found = gradients(p, lambda weight, bias: x @ weight + bias, zeros, upstream)
    return list(map(total, found, (of_weight, of_bias)))[: 1 + has_bias]


def downcast_gradient(p, label, shares, upstream):
    """The shares of a sample are drawn freely, so they stand in for those of the logits."""
    logits = shares.log()
    found = gradients(p, lambda x: p.nn.functional.softmax_with_cross_entropy(x, label), [logits], upstream)[0]
    return found + (shares - p.nn.functional.softmax(logits)) * upstream * (label != -100).astype("float64")


def feedforward(p, x, w1, w2, b1, b2, *norms, dropout1_rate, dropout2_rate, activation="relu", **how):
    before, residual = how.pop("pre_layer_norm", False), how.pop("add_residual", True)
    epsilons = how.pop("ln1_epsilon", 1e-5), how.pop("ln2_epsilon", 1e-5)
    y = layer_norm(p, x, *norms[:2], epsilons[0]) if before else x
    y = dropout(p, getattr(p.nn.functional, activation)(total(y @ w1, b1)), dropout1_rate, **how)
    y = total(dropout(p, total(y @ w2, b2), dropout2_rate, **how), x if residual else None)
    return y if before else layer_norm(p, y, *norms[2:], epsilons[1])


UNFUSED = {
    "rms_norm": rms_norm,
    "fast_rms_norm": rms_norm_of_rows,
    "fused_rms_norm_ext": rms_norm_of_rows,
    "fast_ln": fast_ln,
    "fused_rms_norm": fused_rms_norm,
    "fused_rms_norm.residual": fused_rms_norm,
    "fused_layer_norm": fused_layer_norm,
    "fused_bias_dropout_residual_layer_norm": dropout_layer_norm,
    "fused_rotary_position_embedding": rotary,
    "fused_partial_rope": partial_rotary,
    "fused_bias_act": bias_act,
    "fused_bias_act.dequantized": bias_act,
    "softmax_mask_fuse_upper_triangle": lambda p, x: p.nn.functional.softmax(x + p.triu(p.full_like(x, -1e4), 1)),
    "fused_matmul_bias": lambda p, x, y, bias, **how: p.matmul(x, y, **how) + bias,
    "fused_linear": lambda p, x, w, bias, transpose_weight=False: linear_activation(
        p, x, w, bias, False, transpose_weight
    ),
    "fused_linear_activation": linear_activation,
    "fused_linear_param_grad_add": parameter_gradients,
    "fused_feedforward": feedforward,
    "cross_entropy_with_softmax_bwd_w_downcast": downcast_gradient,
    "embedding_grad_add_to_": lambda p, tokens, table, upstream: (
        table + gradients(p, lambda x: p.nn.functional.embedding(tokens, x), [table], upstream)[0]
    ),
}


def in_float64(op):
    """Its typical samples, with each attribute."""

    def widened(array):
        return array if array.data.dtype.kind in "iu" else replace(array, data=array.data.astype("float64"))

    dtype = "float64" if op.dtypes[0] != "int32" else "int32"
    for form in op.forms:
        for attrs in ({}, *op.settings):
            for grad in {False, op.grad}:
                recipe = Recipe(attrs_label(attrs), form, typical_sizes(op, form), attrs)
                yield realize(op, recipe, dtype, 0, grad).with_arrays(widened)


@pytest.mark.parametrize("name", UNFUSED)
def test_a_definition_agrees_with_the_unfused_ops(pool, name):
    op, unfused = catalogue()[name], UNFUSED[name]
    run = pack(lambda *args, **kwargs: unfused(importlib.import_module("paddle"), *args, **kwargs), "op", True)
    for sample in in_float64(op):
        (answer,) = ask(pool.reference(), replace(op, run=run), [sample], "eager")().answers
        assert answer.values, f"{sample}: {answer}"
        for want, got in zip(expect(op, sample, Arithmetic()), answer.values, strict=True):
            judged = np.ones(got.size, bool) if want.budget is None else np.isfinite(want.budget).ravel()
            assert judged.mean() > 0.5
            np.testing.assert_allclose(want.value.ravel()[judged], got.ravel()[judged], 1e-6, 1e-6, err_msg=str(sample))


def test_the_gradient_of_a_rotation_takes_the_partners_sine():
    q, sin, cos = (np.array(row, "float32").reshape(1, 1, 1, 2) for row in ([1, 1], [1, 3], [0, 0]))
    args = Array(q, grad=True), None, None, Array(sin), Array(cos)
    sample = Sample("pair", "float32", args, {"use_neox_rotary_style": False}, Array(np.ones(2, "float32")))
    (gradient,) = expect(catalogue()["fused_rotary_position_embedding"], sample, Arithmetic())
    assert gradient.value.ravel().tolist() == [3, -1]
