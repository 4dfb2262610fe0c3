"""The normalizations of language models. Their statistics are float32 in any precision."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import call, detached, drawn, either, op, plain, stored, tensor
from parity.cases.ops._fused import INT8, WIDE, fused, plus, quantized, undropped
from parity.cases.ops.dropout import upscaled
from parity.cases.ops.normalization import NO_BATCH, NO_MEAN, standardized
from parity.cases.ops.random import Claims, coin, distributed

NO_SCALE = {"*inf*": "an infinity leaves no scale to divide by", "huge*": "the squares overflow"}
WIDEST = 8192  # CUDA's fused kernels hold a row in shared memory


def axes_from(x: Any, first: int) -> tuple[int, ...]:
    if not math.prod(x.shape[first:]):
        raise ValueError("nothing has no mean")
    return tuple(range(x.ndim))[first:]


def along(x: Any, first: int, *vectors: Any) -> list[Any]:
    return [None if vector is None else vector.reshape(x.shape[first:]) for vector in vectors]


def rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: float = 1e-5) -> Any:
    first = -len(normalized_shape)
    inverse = 1 / np.sqrt((x * x).mean(axes_from(x, first), keepdims=True) + eps)
    y = x * inverse * (1 if weight is None else weight.reshape(x.shape[first:]))
    return y, detached(inverse).reshape(x.shape[:first]).astype("float32")


def rms_norm_of_rows(x: Any, scale: Any, epsilon: float = 1e-5) -> Any:
    return rms_norm(x, x.shape[-1:], scale, epsilon)


def with_flat_statistics(x: Any, scale: Any, epsilon: float = 1e-5) -> Any:
    y, inverse = rms_norm_of_rows(x, scale, epsilon)
    return y, inverse.ravel().astype("float32")


def layer_norm_of_rows(x: Any, scale: Any, bias: Any, epsilon: float = 1e-5) -> Any:
    y, values = standardized(x, axes_from(x, -1), epsilon, scale, bias), detached(x)
    return y, values.mean(-1).astype("float32"), (1 / np.sqrt(values.var(-1) + epsilon)).astype("float32")


def with_residual(x: Any, first: int, bias: Any, residual: Any, alpha: float = 1.0) -> Any:
    """Without a residual, the bias is ignored too. Kernels add the three in either order."""
    if residual is None:
        return x
    residual = residual.reshape(x.shape) if alpha == 1 else stored(residual.reshape(x.shape) * alpha)
    if bias is None:
        return plus(x, residual)
    (bias,) = along(x, first, bias)
    return either(plus(plus(x, bias), residual), plus(plus(x, residual), bias))


def fused_rms_norm(
    x: Any,
    weight: Any,
    shift: Any,
    epsilon: float,
    begin_norm_axis: int = 1,
    bias: Any = None,
    residual: Any = None,
    **quantization: Any,
) -> Any:
    total = with_residual(x, begin_norm_axis, bias, residual)
    y, _ = rms_norm(total, x.shape[begin_norm_axis:], weight, epsilon)
    y = y if shift is None else y + shift.reshape(x.shape[begin_norm_axis:])
    return quantized(y, **quantization), None if residual is None else total


def fused_layer_norm(
    x: Any,
    weight: Any,
    shift: Any,
    epsilon: float,
    residual_alpha: float = 1.0,
    begin_norm_axis: int = 1,
    bias: Any = None,
    residual: Any = None,
    **quantization: Any,
) -> Any:
    total = with_residual(x, begin_norm_axis, bias, residual, residual_alpha)
    if residual is not None and weight is None and shift is None:
        return total
    y = standardized(total, axes_from(x, begin_norm_axis), epsilon, *along(x, begin_norm_axis, weight, shift))
    return quantized(y, **quantization), None if residual is None else total


def dropout_layer_norm(
    x: Any,
    residual: Any,
    bias: Any = None,
    ln_scale: Any = None,
    ln_bias: Any = None,
    dropout_rate: float = 0.5,
    ln_epsilon: float = 1e-5,
    training: bool = True,
    mode: str = "upscale_in_train",
) -> Any:
    total = plus(undropped(plus(x, bias), dropout_rate, training, mode), residual)
    return standardized(total, axes_from(x, -1), ln_epsilon, ln_scale, ln_bias)


def of_its_draw(out: Any, x: Any, residual: Any, dropout_rate: float = 0.5, mode: str = "upscale_in_train") -> Claims:
    """The inputs are far above the residuals, so those that were kept end above their row's mean."""
    kept = plain(out) > 0
    total = plus(np.where(kept, upscaled(x, dropout_rate, mode), 0), residual)
    claims = {"values": (out, standardized(total, (-1,), 1e-5))}
    return claims | distributed(kept.astype(int), lambda v: coin(v, 1 - dropout_rate))


def scaled(*shape: int, _axes: int = 1, _weight: bool = True) -> Any:
    return call(tensor(*shape), list(shape[-_axes:]), tensor(*shape[-_axes:]) if _weight else None)


def hidden_states(parameters: int, batch: int = 2, length: int = 3, *, _width: int = 768) -> Any:
    """CUDA's fast kernels are compiled for a list of widths."""
    return tensor(batch, length, _width), *(tensor(_width) for _ in range(parameters))


def rows(dtype: str | None, *shape: int, begin_norm_axis: int = 1, _with: str = "") -> Any:
    """`_with` names the optional tensors that are given, and `dtype` is that of the norm's own."""
    if (width := math.prod(shape[begin_norm_axis:])) > WIDEST:
        return None
    weight, shift = (tensor(width, dtype=dtype) if name in _with else None for name in ("weight", "shift"))
    addends = {"bias": shape[begin_norm_axis:], "residual": shape}
    more = {name: tensor(*sizes) for name, sizes in addends.items() if name in _with}
    return call(tensor(*shape), weight, shift, 1e-5, begin_norm_axis=begin_norm_axis, **more)


def blocks(dtype: str | None, usual: str) -> dict[str, Any]:
    def matrix(tokens: int = 6, width: int = 20, *, _with: str = usual) -> Any:
        return rows(dtype, tokens, width, _with=_with)

    def batched(
        batch: int = 2, length: int = 3, width: int = 8, *, _with: str = usual, begin_norm_axis: int = 2
    ) -> Any:
        return rows(dtype, batch, length, width, _with=_with, begin_norm_axis=begin_norm_axis)

    return {"": matrix, "batched": batched}


def block(batch: int = 2, length: int = 3, width: int = 20, *, _without: str = "", dropout_rate: float = 0.0) -> Any:
    vectors = {"bias": tensor(width), "ln_scale": tensor(width, dtype=WIDE), "ln_bias": tensor(width, dtype=WIDE)}
    given = [None if name == _without else vector for name, vector in vectors.items()]
    return call(tensor(batch, length, width), tensor(batch, length, width), *given, dropout_rate=dropout_rate)


def separable(length: int = 32) -> Any:
    large = drawn(lambda random, shape: random.uniform(4, 4.25, shape))
    small = drawn(lambda random, shape: random.uniform(0, 0.25, shape))
    return tensor(1, length, 128, domain=large), tensor(1, length, 128, domain=small)


EPSILON = {"epsilon": [2.0**-11]}
ROUNDED_AWAY = {**INT8, "quant_round_type": 1, "quant_scale": 0.5}
op(
    "nn.functional.rms_norm",
    rms_norm,
    {"": scaled, "rows": lambda rows=6, width=19: scaled(rows, width)},
    attrs={"_axes": [2], "_weight": [False], "eps": [2.0**-11]},
    ranks=(2, 5),
    run="parity.worker.ops.fused:rms_norm",
    run_as_api=True,
    without=NO_SCALE | NO_BATCH,
)
fused(
    "fused_rms_norm_ext",
    with_flat_statistics,
    {
        "": lambda tokens=6, width=20: (tensor(tokens, width), tensor(width)),
        "batched": lambda batch=2, length=3, width=8: (tensor(batch, length, width), tensor(width)),
    },
    attrs=EPSILON,
    dtypes=("float32", "bfloat16"),
    wrapped=True,
    without=NO_SCALE,
)
for _name, _truth, _count in (("fast_rms_norm", rms_norm_of_rows, 1), ("fast_ln", layer_norm_of_rows, 2)):
    _form = partial(hidden_states, _count)
    fused(_name, _truth, _form, attrs={**EPSILON, "_width": [4096]}, wrapped=True, without=NO_SCALE, largest=129)

RMS: dict[str, Any] = {"kernel": "fused_rms_norm_quant", "wrapped": True, "without": NO_SCALE}
fused("fused_rms_norm", fused_rms_norm, blocks(None, "weight"), attrs={"begin_norm_axis": [1]}, **RMS)
fused(
    "fused_rms_norm",
    fused_rms_norm,
    blocks(None, "weight+residual"),
    attrs=[
        {"_with": "weight+shift"},
        {"_with": "weight+shift+bias+residual"},
        INT8,
        {"_with": "weight", **ROUNDED_AWAY},
    ],
    variant="residual",
    grad=False,
    **RMS,
)
fused(
    "fused_layer_norm",
    fused_layer_norm,
    blocks(WIDE, "weight+shift+bias+residual"),
    attrs=[
        *({"_with": parts} for parts in ("weight+shift", "weight+shift+residual", "residual")),
        {"_with": "bias+residual", "residual_alpha": 0.75},
        {"residual_alpha": 0.75},
        {"begin_norm_axis": 1},
        INT8,
        {"_with": "weight+shift", **ROUNDED_AWAY},
    ],
    kernel="fused_bias_residual_layernorm",
    wrapped=True,
    grad=False,
    without=NO_MEAN,
)
fused(
    "fused_bias_dropout_residual_layer_norm",
    dropout_layer_norm,
    block,
    attrs=[
        *({"_without": part} for part in ("bias", "ln_bias")),
        {"ln_epsilon": 2.0**-11},
        *(
            {"training": False, "dropout_rate": 0.25, "mode": mode}
            for mode in ("upscale_in_train", "downscale_in_infer")
        ),
    ],
    without={**NO_MEAN, "grad/*training=False*": "Paddle has no gradient of it at inference"},
)
fused(
    "fused_bias_dropout_residual_layer_norm",
    lambda x, residual, **_: x,
    separable,
    attrs={"dropout_rate": [0.25], "mode": ["downscale_in_infer"]},
    variant="train",
    holds=of_its_draw,
    random=True,
    largest=1025,
)
