"""Calls of network kernels that no public function makes with all of their tensors as arguments."""

from __future__ import annotations

from typing import Any

import paddle


def running_statistics(x: Any, mean: Any, variance: Any, *parameters: Any, **attrs: Any) -> Any:
    paddle.nn.functional.batch_norm(x, mean, variance, *parameters, **attrs)
    return mean, variance


def group_norm(x: Any, groups: int, weight: Any = None, bias: Any = None, **attrs: Any) -> Any:
    """Paddle 2.6 has only the layer."""
    if hasattr(paddle.nn.functional, "group_norm"):
        return paddle.nn.functional.group_norm(x, groups, weight=weight, bias=bias, **attrs)
    layer = paddle.nn.GroupNorm(groups, groups, weight_attr=False, bias_attr=False, **attrs)
    vars(layer).update(weight=weight, bias=bias)
    return layer(x)


def l2_normalize(x: Any, axis: int, epsilon: float) -> Any:
    result = paddle._C_ops.norm(x, axis, epsilon, False)
    return result[0] if isinstance(result, (list, tuple)) else result


def rnn(x: Any, states: list, weights: list, mode: str, layers: int, both_ways: bool, lengths: Any = None) -> Any:
    """The kernel behind `nn.LSTM`, `nn.GRU` and `nn.SimpleRNN`, called as they call it."""
    no_dropout = paddle.zeros([0], "uint8")
    sizes = x.shape[-1], states[0].shape[-1], layers
    y, _, last = paddle._C_ops.rnn(x, states, weights, lengths, no_dropout, 0.0, both_ways, *sizes, mode, 0, False)
    return y, last


def cell(x: Any, states: list, weights: list, mode: str) -> Any:
    """One step of a cell whose parameters are these tensors."""
    sizes = x.shape[-1], states[0].shape[-1]
    if mode.startswith("RNN_"):
        layer = paddle.nn.SimpleRNNCell(*sizes, activation=mode[4:].lower())
    else:
        layer = getattr(paddle.nn, f"{mode}Cell")(*sizes)
    layer._parameters.update(zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), weights))
    return layer(x, states if mode == "LSTM" else states[0])[1]
