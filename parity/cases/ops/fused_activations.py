"""Activations, softmaxes and dropout, each fused with a step beside it."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import (
    HALVES,
    between,
    call,
    constant,
    drawn,
    op,
    plain,
    stored,
    tensor,
)
from parity.cases.ops._fused import INT8, fused, plus, quantized, undropped
from parity.cases.ops.activations import NO_LIMIT, gelu, sigmoid, softmax
from parity.cases.ops.dropout import MODE, RATES, clear_of_zero, masked, upscaled
from parity.cases.ops.random import Claims
from parity.judge.arithmetic import working

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": gelu,
    "geglu": gelu,
    "swiglu": lambda x: x * sigmoid(x),
}
COMPUTE_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def bias_act(
    x: Any,
    bias: Any = None,
    dequant_scales: Any = None,
    shift: Any = None,
    smooth: Any = None,
    act_method: str = "gelu",
    compute_dtype: str = "default",
    **quantization: Any,
) -> Any:
    """`compute_dtype` is that in which int32 accumulators are held, once they are scaled."""
    dtype = COMPUTE_DTYPES.get(compute_dtype, working().storage.name)
    with working().declared.working(dtype, averaged=working().averaged).active():
        x = plus(x if dequant_scales is None else stored(constant(x) * dequant_scales), bias)
        if act_method.endswith("glu"):
            x, gate = np.split(x, 2, -1)
            y = stored(ACTIVATIONS[act_method](x)) * gate
        else:
            y = ACTIVATIONS[act_method](x)
        y = y if shift is None else plus(stored(y), shift) * smooth
        return quantized(y.astype(dtype), **quantization)


def masked_softmax(x: Any, mask: Any) -> Any:
    return softmax(x + mask)


def causal_softmax(x: Any) -> Any:
    seen = np.tri(x.shape[-1], dtype=bool)
    return np.where(seen, softmax(np.where(seen, x, -np.inf)), 0)


def dropout_add(x: Any, y: Any, p: float = 0.5, training: bool = True, mode: str = "upscale_in_train") -> Any:
    return undropped(x, p, training, mode) + y


def added_to_a_draw(out: Any, x: Any, y: Any, p: float = 0.5, mode: str = "upscale_in_train") -> Claims:
    return masked(out, upscaled(x, p, mode) + y, y, p, None)


def with_gradients(outputs: Any, x: Any, y: Any, g: Any, p: float = 0.5, mode: str = "upscale_in_train") -> Claims:
    out, of_x, of_y = outputs
    of_draw = np.where(plain(out) != plain(y), upscaled(g, p, mode), 0)
    return added_to_a_draw(out, x, y, p, mode) | {"gradient of x": (of_x, of_draw), "gradient of y": (of_y, g)}


def downcast_gradient(label: Any, shares: Any, upstream: Any) -> Any:
    gradient = (shares - (label == np.arange(shares.shape[-1]))) * upstream
    return np.where(label == -100, 0, gradient).astype("bfloat16")


def smoothing(width: int, act_method: str, dtype: str | None) -> dict[str, Any]:
    return {name: tensor(width // (1 + act_method.endswith("glu")), dtype=dtype) for name in ("shift", "smooth")}


def biased(tokens: int = 6, half: int = 10, *, act_method: str = "gelu", _with: str = "bias") -> Any:
    more = smoothing(2 * half, act_method, None) if "smooth" in _with else {}
    return call(tensor(tokens, 2 * half), tensor(2 * half) if "bias" in _with else None, **more)


def accumulators(
    tokens: int = 6, half: int = 10, *, act_method: str = "gelu", compute_dtype: str = "fp16", _with: str = "bias"
) -> Any:
    dtype, width = COMPUTE_DTYPES[compute_dtype], 2 * half
    return call(
        tensor(tokens, width, domain=between(-3000, 3000)),
        tensor(width, dtype=dtype) if "bias" in _with else None,
        dequant_scales=tensor(width, domain=between(2e-4, 2e-3), dtype="float32"),
        compute_dtype=compute_dtype,
        **(smoothing(width, act_method, dtype) if "smooth" in _with else {}),
    )


def _hide_some(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.where(random.random(shape) < 0.25, -10000, random.normal(size=shape))


def scores(batch: int = 2, heads: int = 2, eighths: int = 1, quarters: int = 9, *, _mask: str | None = None) -> Any:
    """CUDA's kernel takes queries in eights, and from 32 to 8192 keys in fours."""
    queries, keys = 8 * eighths, 4 * quarters
    mask = tensor(batch, 1, queries, keys, domain=drawn(_hide_some), dtype=_mask, grad=False)
    return (tensor(batch, heads, queries, keys), mask) if 32 <= keys < 8192 else None


def square_scores(batch: int = 1, heads: int = 2, eighths: int = 5) -> Any:
    return tensor(batch, heads, 8 * eighths, 8 * eighths) if eighths >= 4 else None


def addends(rows: int = 32, columns: int = 128, count: int = 2) -> Any:
    return tuple(tensor(rows, columns, domain=clear_of_zero) for _ in range(count))


def predictions(tokens: int = 6, quarters: int = 5) -> Any:
    """CUDA's kernel takes four classes at a time, from one row."""
    labels = drawn(lambda random, shape: np.where(random.random(shape) < 0.2, -100, random.choice(4 * quarters, shape)))
    shares = tensor(1, tokens, 4 * quarters, domain=between(0, 1))
    return tensor(1, tokens, 1, domain=labels, dtype="int64"), shares, tensor(1, tokens, 1)


GATED = [{"act_method": activation} for activation in ("swiglu", "geglu")]
QUANTIZED = [{"act_method": "swiglu", "_with": "", **INT8}, {"_with": "bias+smooth", **INT8, "quant_round_type": 1}]
fused(
    "fused_bias_act",
    bias_act,
    biased,
    attrs=[*GATED, {"act_method": "relu"}, {"act_method": "swiglu", "_with": ""}, {"_with": "smooth"}, *QUANTIZED],
    grad=False,
    without={**NO_LIMIT, "*nan*/act_method=relu": "CUDA's kernel takes NaN as zero here"},
)
fused(
    "fused_bias_act",
    bias_act,
    accumulators,
    attrs=[*GATED, *({"compute_dtype": dtype} for dtype in ("fp32", "bf16")), *QUANTIZED],
    variant="dequantized",
    dtypes=["int32"],
    grad=False,
)
op(
    "incubate.softmax_mask_fuse",
    masked_softmax,
    scores,
    attrs={"_mask": ["float32"]},
    name="softmax_mask_fuse",
    kernel="fused_softmax_mask",
    dtypes=("float32", *HALVES),
    largest=1025,
)
op(
    "incubate.softmax_mask_fuse_upper_triangle",
    causal_softmax,
    square_scores,
    name="softmax_mask_fuse_upper_triangle",
    kernel="fused_softmax_mask_upper_triangle",
    largest=65,
)

# Paddle 3.3 composes this API of two kernels. Older versions call the fused one.
COMPOSED: dict[str, Any] = {"kernel": ("dropout", "fused_dropout_add"), "composite": True}
fused(
    "fused_dropout_add",
    dropout_add,
    lambda *shape: call(tensor(*shape), tensor(*shape), training=False, mode="downscale_in_infer"),
    attrs={"p": [0.125, 1.0], "mode": ["upscale_in_train"]},
    ranks=(1, 5),
    variant="eval",
    **COMPOSED,
)
fused(
    "fused_dropout_add",
    lambda x, y, **_: x,
    lambda rows=32, columns=128: addends(rows, columns),
    attrs={**RATES, **MODE},
    holds=added_to_a_draw,
    random=True,
    **COMPOSED,
)
op(
    "_C_ops.fused_dropout_add",
    lambda *tensors, **_: tensors,
    lambda rows=32, columns=128: addends(rows, columns, 3),
    attrs={**RATES, **MODE},
    name="fused_dropout_add.kernel",
    kernel=("fused_dropout_add", "fused_dropout_add_grad"),
    run="parity.worker.ops.fused:dropout_add_with_gradients",
    holds=with_gradients,
    random=True,
    composite=True,
    modes=["eager"],
)
fused("cross_entropy_with_softmax_bwd_w_downcast", downcast_gradient, predictions, dtypes=["float32"], grad=False)
