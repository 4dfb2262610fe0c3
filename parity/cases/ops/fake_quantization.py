"""The kernels behind the layers of quantization-aware training, which round to a grid but stay in floating point."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import KILLS_THE_CPU, between, constant, detached, drawn, given, op, plain, tensor
from parity.cases.ops._quantizing import ONLY_FINITE

WORKER = "parity.worker.ops.fake_quantized"
ROUNDINGS = {"_bits": [4], "_rounding": [0]}
# In eager mode the layers reach these by an older way, on which the kernel cannot be seen.
IN_GRAPHS: dict[str, Any] = {"modes": ["static", "to_static"], "grad": False}
SIZE = between(0.5, 4)


def codes(x: Any, scale: Any, limit: int, rounding: int) -> Any:
    """Rounding 0 keeps the code below -limit that a signed integer has. A scale near zero is raised to divide by."""
    ratio = detached(x) * limit / np.where(plain(scale) <= 1e-30, scale + 1e-6, scale)
    return np.clip(np.rint(ratio), -limit - (rounding == 0), limit)


def on_grid(x: Any, scale: Any, bits: int, rounding: int) -> Any:
    """The gradient passes straight through."""
    limit = 2 ** (bits - 1) - 1
    return codes(x, scale, limit, rounding) * scale / limit + (x - detached(x))


def along(x: Any, scale: Any, axis: int) -> Any:
    return scale.reshape([-1 if i == axis else 1 for i in range(x.ndim)])


def abs_max(x: Any, bits: int, rounding: int) -> Any:
    scale = abs(detached(x)).max()
    return on_grid(x, scale, bits, rounding), scale.reshape(1)


def channel_abs_max(x: Any, bits: int, rounding: int, axis: int) -> Any:
    scale = abs(detached(x)).max(tuple(i for i in range(x.ndim) if i != axis))
    return on_grid(x, along(x, scale, axis), bits, rounding), scale


def averaged(x: Any, total: Any, count: Any, rate: float) -> Any:
    total, count = constant(rate) * total + abs(detached(x)).max(), constant(rate) * count + 1
    return total / count, count, total


def moving_abs_max(
    x: Any, scale: Any, total: Any, count: Any, rate: float, bits: int, is_test: bool, rounding: int
) -> Any:
    state = averaged(x, total, count, rate)
    return on_grid(x, scale, bits, rounding) if is_test else (on_grid(x, state[0], bits, rounding), *state)


def state(count: int) -> list[Any]:
    return [tensor(1, domain=SIZE, grad=False) for _ in range(count)]


def linear(domain: Any = None) -> Any:
    def form(rows: int = 6, columns: int = 7, *, axis: int = -1) -> Any:
        count = (rows, columns, 1)[axis]
        x = tensor(rows, columns, domain=domain) if domain else tensor(rows, columns)
        return x, tensor(count, domain=SIZE), given(np.zeros(count))

    return form


def kernel(name: str, truth: Any, form: Any, attrs: Any, **more: Any) -> None:
    usual = {"without": ONLY_FINITE, "only_at_full": {"empty:?": KILLS_THE_CPU}, "ranks": (1, 4)}
    op(f"_C_ops.{name}", truth, form, attrs=attrs, name=name, **usual | more)


kernel(
    "fake_quantize_dequantize_abs_max",
    abs_max,
    lambda *shape, _bits=8, _rounding=1: (tensor(*shape), _bits, _rounding),
    ROUNDINGS,
    run=f"{WORKER}:fake_quantize_abs_max",
)
kernel(
    "fake_channel_wise_quantize_dequantize_abs_max",
    channel_abs_max,
    lambda *shape, _bits=8, _rounding=1, _axis=0: (tensor(*shape), _bits, _rounding, _axis),
    ROUNDINGS | {"_axis": [1]},
    run=f"{WORKER}:fake_quantize_by_channel",
    as_declared=["_axis"],
    ranks=(2, 4),
)
kernel(
    "fake_quantize_dequantize_moving_average_abs_max",
    moving_abs_max,
    lambda *shape, _rate=0.9, _bits=8, _test=False, _rounding=1: (
        tensor(*shape),
        *state(3),
        *(_rate, _bits, _test, _rounding),
    ),
    ROUNDINGS | {"_rate": [0.5], "_test": [True]},
    run=f"{WORKER}:fake_quantize_moving_average",
)
kernel(
    "moving_average_abs_max_scale",
    lambda x, total, count, rate, is_test: (x, averaged(x, total, count, rate)[0]),
    lambda *shape, _rate=0.9: (tensor(*shape), *state(2), _rate, False),
    {"_rate": [0.5]},
    run=f"{WORKER}:observed_scale",
    **IN_GRAPHS,
)
kernel(
    "quantize_linear",
    lambda x, scale, zero_point, axis=-1, bits=8: codes(x, along(x, scale, axis), 2 ** (bits - 1) - 1, 0),
    linear(),
    {"axis": [0, 1], "bits": [4]},
    run=f"{WORKER}:quantize_linear",
    dtypes=["float32"],
    **IN_GRAPHS,
)
kernel(
    "dequantize_linear",
    lambda x, scale, zero_point, axis=-1, bits=8: x * along(x, scale, axis) / (2 ** (bits - 1) - 1),
    linear(drawn(lambda random, shape: random.integers(-128, 128, shape))),
    {"axis": [0, 1], "bits": [4]},
    run=f"{WORKER}:dequantize_linear",
    dtypes=["float32", "float64"],
    kernel=["dequantize_linear", "quantize_linear"],  # Paddle 3.3 launches the second by mistake
    **IN_GRAPHS,
)
