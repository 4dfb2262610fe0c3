"""The kernels that the layers of `paddle.nn.quant` launch, without the layers' own parameters and copies."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import _C_ops

from parity.errors import Unsupported


def _with_scales(out: Any, *scales: Any) -> tuple:
    """Paddle marks the scales as differentiable, but no gradient kernel takes their gradients."""
    for scale in scales:
        scale.stop_gradient = True
    return (out, *scales)


def _internal(name: str) -> Any:
    if paddle.__version__.startswith("2."):
        raise Unsupported(f"{name} takes other arguments in Paddle 2")
    return getattr(_C_ops, name)


def fake_quantize_abs_max(*args: Any) -> tuple:
    return _with_scales(*_internal("fake_quantize_dequantize_abs_max")(*args))


def fake_quantize_by_channel(*args: Any) -> tuple:
    return _with_scales(*_internal("fake_channel_wise_quantize_dequantize_abs_max")(*args))


def fake_quantize_moving_average(*args: Any) -> Any:
    """At test time it leaves its state unwritten."""
    out, *state = _internal("fake_quantize_dequantize_moving_average_abs_max")(*args)
    return out if args[6] else _with_scales(out, *state)


def observed_scale(*args: Any) -> Any:
    """A graph returns no values for the state."""
    return _internal("moving_average_abs_max_scale")(*args)[:2]


def _linear(name: str, x: Any, scale: Any, zero_point: Any, axis: int = -1, bits: int = 8) -> Any:
    limit = 2 ** (bits - 1) - 1
    return _internal(name)(x, scale, zero_point, scale, scale, axis, bits, -limit - 1, limit, 0, True, False)[0]


def quantize_linear(*args: Any, **kwargs: Any) -> Any:
    return _linear("quantize_linear", *args, **kwargs)


def dequantize_linear(*args: Any, **kwargs: Any) -> Any:
    return _linear("dequantize_linear", *args, **kwargs)
