"""Dropout and its relatives. Each element must be one of the values that it may be, and each as often as it should."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import call, constant, drawn, op, plain, stored, tensor
from parity.cases.ops.random import WEIGHTS, WORKER, Claims, coin, distributed

SELU_FLOOR = -1.0507009873554805 * 1.6732632423543772
RATES = {"p": [0.125, 0.75]}
clear_of_zero = drawn(lambda random, shape: random.uniform(0.25, 1.25, shape) * random.choice([-1, 1], shape))
logits = drawn(lambda random, shape: np.broadcast_to(np.log(WEIGHTS + 0.25), shape))


def activations(rows: int = 32, columns: int = 128) -> Any:
    """None is near a value that stands in for a dropped one, so that what became of each shows."""
    return tensor(rows, columns, domain=clear_of_zero)


def channels(*space: int) -> Callable[..., Any]:
    def form(n: int = 32, c: int = 24, *, data_format: str = "NC") -> Any:
        return tensor(*((n, c, *space) if data_format[1] == "C" else (n, *space, c)), domain=clear_of_zero)

    return form


def masked(out: Any, if_kept: Any, if_dropped: Any, p: float, axes: Any) -> Claims:
    """One decision is made for each position along `axes`, or for each element."""
    kept = np.abs(plain(out) - plain(if_kept)) < np.abs(plain(out) - plain(if_dropped))
    axes = range(kept.ndim) if axes is None else np.atleast_1d(axes)
    decisions = kept[tuple(slice(None) if axis in axes else slice(1) for axis in range(kept.ndim))]
    claims = {"values": (out, np.where(kept, if_kept, if_dropped)), "one decision for each": kept == decisions}
    return claims | distributed(decisions.astype(int), lambda v: coin(v, 1 - p))


def upscaled(x: Any, p: float, mode: str) -> Any:
    return stored(x * stored(1 / stored(1 - constant(p)))) if mode == "upscale_in_train" and p < 1 else x


def dropout(out: Any, x: Any, p: float = 0.5, axis: Any = None, mode: str = "upscale_in_train") -> Claims:
    certain = {"certainty": (plain(out) == 0) == bool(p)} if p in (0, 1) else {}
    return certain | masked(out, upscaled(x, p, mode), 0, p, axis)


def channel_dropout(out: Any, x: Any, p: float = 0.5, data_format: str = "NC") -> Claims:
    return dropout(out, x, p, [0, data_format.index("C")])


def alpha_dropout(out: Any, x: Any, p: float = 0.5, axes: Any = None) -> Claims:
    scale = float(((1 - p) * (1 + p * SELU_FLOOR**2)) ** -0.5)
    shift = -scale * SELU_FLOOR * p
    return masked(out, scale * x + shift, constant(scale) * SELU_FLOOR + shift, p, axes)


def rrelu(out: Any, x: Any, lower: float = 1 / 8, upper: float = 1 / 3) -> Claims:
    """The inputs are powers of two, so the slopes can be read off exactly."""
    negative = plain(x) < 0
    slopes = (out / x)[negative]
    claims = {"positives": (out[~negative], x[~negative]), "range": (np.clip(plain(slopes), lower, upper), slopes)}
    return claims | distributed(slopes, lambda v: np.clip((v - lower) / (upper - lower), 0, 1))


def gumbel_softmax(out: Any, x: Any, temperature: float = 1.0, hard: bool = False) -> Claims:
    """The largest is drawn as by softmax; and two logarithms differ by a logistic variable, over the temperature."""
    weights, shares = np.exp(plain(x)[:1]).ravel(), plain(out)
    below = np.cumsum([0, *weights]) / weights.sum()
    claims = distributed(shares.argmax(-1), lambda v: below[np.clip(v + 1, 0, 7).astype(int)]) if shares.size else {}
    if hard:
        claims["one-hot"] = np.isin(shares, (0, 1))
    elif shares.size:
        gap = (np.log(shares[:, 0] / shares[:, 3]) * temperature - np.log(weights[0] / weights[3])) > 1
        claims["temperature"] = distributed(gap.astype(int), lambda v: coin(v, 1 / (1 + np.e)))["distribution"]
    return {"sum": (np.sum(out, -1), 1), **claims}


def noise(api: str, holds: Callable[..., Claims], inputs: Any, kernel: str, **more: Any) -> None:
    op(
        f"nn.functional.{api}",
        lambda x, **_: x,
        inputs,
        holds=holds,
        kernel=kernel,
        random=True,
        composite=True,
        **more,
    )


def backward(api: str, slope: Callable[..., Any], inputs: Any, **more: Any) -> None:
    """The gradient must be that of the very draw that the forward call made: `slope(draw, x, upstream)`."""

    def holds(outputs: Any, api: str, x: Any, upstream: Any, **attrs: Any) -> Claims:
        return {"gradient": (outputs[1], slope(outputs[0], x, upstream, **attrs))}

    def form(rows: int = 6, columns: int = 11) -> call:
        return call(api, x := inputs(rows, columns), tensor(*x.shape, domain=clear_of_zero))

    common = {"holds": holds, "random": True, "composite": True, "modes": ("eager",), "run": f"{WORKER}:with_gradient"}
    op(
        f"nn.functional.{api}",
        lambda api, x, g, **_: [x, g],
        form,
        name=f"{api}.backward",
        kernel=f"{api}_grad",
        **common,
        **more,
    )


def powers(rows: int = 32, columns: int = 128) -> Any:
    return tensor(rows, columns, domain=drawn(lambda random, shape: random.choice([-4, -1, -0.5, 0, 2], shape)))


def nonzero_powers(rows: int, columns: int) -> Any:
    return tensor(rows, columns, domain=drawn(lambda random, shape: random.choice([-4, -0.5, 2], shape)))


def dropout_slope(y: Any, x: Any, g: Any, p: float = 0.5, mode: str = "upscale_in_train") -> Any:
    return np.where(plain(y) != 0, upscaled(g, p, mode), 0)


def at_inference(x: Any, training: bool, p: float = 0.5, mode: str = "downscale_in_infer") -> Any:
    return x * (1 - constant(p))


MODE = {"mode": ["downscale_in_infer"]}
noise("dropout", dropout, activations, "dropout", attrs={"p": [0.125, 0.75, 0.0, 1.0], "axis": [0, [1]], **MODE})
# One sample: Paddle does not say whether those of a batch lose the same channels, as they do in 3.3.
noise("dropout1d", channel_dropout, lambda c=768: channels(3)(1, c), "uniform", attrs=RATES)
noise("dropout2d", channel_dropout, channels(2, 3), "uniform", attrs={**RATES, "data_format": ["NHWC"]})
noise("dropout3d", channel_dropout, channels(2, 1, 3), "uniform", attrs={**RATES, "data_format": ["NDHWC"]})
noise("alpha_dropout", alpha_dropout, activations, "uniform", attrs=RATES)
noise("feature_alpha_dropout", partial(alpha_dropout, axes=[0, 1]), channels(3), "uniform", attrs=RATES)
noise("rrelu", rrelu, powers, "rrelu", name="rrelu.train", attrs=[{"lower": 0.25, "upper": 0.75}])
noise(
    "gumbel_softmax",
    gumbel_softmax,
    lambda rows=2048: tensor(rows, 7, domain=logits),
    "gumbel_softmax",
    attrs={"temperature": [2.0], "hard": [True]},
    largest=1 << 13,
)

backward("dropout", dropout_slope, activations, attrs={**RATES, **MODE})
backward("rrelu", lambda y, x, g: g * (y / x), nonzero_powers)
backward("gumbel_softmax", lambda y, x, g: y * (g - np.sum(g * y, -1, keepdims=True)), activations)

op(
    "nn.functional.dropout",
    at_inference,
    lambda *shape: call(tensor(*shape), training=False, mode="downscale_in_infer"),
    attrs=RATES,
    name="dropout.eval",
    kernel="dropout",
    composite=True,
)
