"""Weights in 8 or 4 bits, and the products that use them. Nothing here depends on how a device packs them."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import HALVES, between, call, op, plain, stored, tensor
from parity.cases.ops._quantizing import ONLY_FINITE, full_scale_codes

WORKER = "parity.worker.ops.quantized"
INT8, INT4 = "weight_only_int8", "weight_only_int4"
DEPTH, WIDTH = 64, 32  # CUDA's kernels take multiples of these, so the sizes count them
ON_DEVICE_WEIGHTS: dict[str, Any] = {"dtypes": HALVES, "modes": ["eager"]}


def largest_code(algo: str) -> int:
    return 7 if algo.endswith("4") else 127


def group_scales(x: Any, algo: str, group_size: int) -> Any:
    """A row for each group of rows of `x`."""
    step = group_size if group_size > 0 else len(x)
    return np.stack([abs(x[i : i + step]).max(0) for i in range(0, len(x), step)]) / largest_code(algo)


def for_each_row(scales: Any, rows: int, group_size: int) -> Any:
    return scales[np.arange(rows) // group_size] if group_size > 0 else scales


def codes_and_steps(x: Any, algo: str, group_size: int) -> tuple[Any, Any]:
    """The CPU divides by the scale as it is stored, and CUDA by the exact one."""
    steps, limit = stored(for_each_row(group_scales(x, algo, group_size), len(x), group_size)), largest_code(algo)
    codes = np.rint(x / np.where(plain(steps) == 0, 1, steps))
    codes.error = np.where(plain(steps) == 0, 2 * limit, np.fmin(codes.error, 2 * limit))  # any code times zero is zero
    return codes, steps


def weight_quantize(x: Any, algo: str = INT8, arch: int | None = None, group_size: int = -1) -> Any:
    scales = group_scales(x, algo, group_size)
    scales = scales if group_size > 0 else scales[0]
    packed = np.zeros((x.shape[1] // (2 if algo == INT4 else 1), len(x)), np.int8)
    return packed, scales.astype("float32") if algo == "llm.int8" else scales


def holds_the_codes(outputs: Any, x: Any, algo: str = INT8, arch: int | None = None, group_size: int = -1) -> Any:
    """A layout may put the codes in any order, and store them signed or with an offset."""
    codes, span = codes_and_steps(x, algo, group_size)[0], 2 * largest_code(algo) + 2
    low, high = (np.sort(plain(codes) + way * codes.error, None) for way in (-1, 1))
    fields = outputs[0].view(np.uint8).astype(int)
    fields = np.stack([fields % 16, fields // 16]) if algo == INT4 else fields
    readings = (np.sort(codes - span // 2, None) for codes in (fields, (fields + span // 2) % span))
    return {"the codes, in any order": any(np.all((low <= reading) & (reading <= high)) for reading in readings)}


def round_trip(x: Any, algo: str = INT8, group_size: int = -1) -> Any:
    codes, steps = codes_and_steps(x, algo, group_size)
    return codes * steps


def weight_dequantize(x: Any, scale: Any, algo: str = INT8, group_size: int = -1) -> Any:
    """`x` has a row for each output. In int4 a byte holds two outputs, the first in its low half."""
    codes = x.astype(int)
    if algo.endswith("4"):
        codes = np.stack([(codes + 8) % 16 - 8, codes // 16], 1).reshape(2 * len(x), x.shape[1])
    return codes.T * for_each_row(scale, x.shape[1], group_size)


def weight_only_linear(
    x: Any, weight: Any, bias: Any = None, weight_scale: Any = None, weight_dtype: str = "int8", group_size: int = -1
) -> Any:
    """The weights are expanded to half precision, and then multiplied."""
    product = x @ stored(weight_dequantize(weight, weight_scale, weight_dtype, group_size))
    return product if bias is None else stored(product) + bias


def llm_int8_linear(x: Any, weight: Any, bias: Any = None, weight_scale: Any = None, threshold: float = 6.0) -> Any:
    """Columns of `x` that hold an outlier are multiplied in half precision. The rest are quantized by row."""
    outliers = np.abs(plain(x)) > threshold
    apart = outliers.reshape(-1, x.shape[-1]).any(0)
    reach = np.where(outliers, 0, abs(x)).max(-1, keepdims=True)
    codes = np.rint(np.where(apart, 0, x) * 127 / np.where(plain(reach) == 0, 1, reach))
    quantized = (codes @ weight.T) * reach * weight_scale / 127
    total = stored(quantized) + stored(weight_only_linear(np.where(apart, x, 0), weight, None, weight_scale))
    return total if bias is None else stored(total) + bias


def output_count(width: int, algo: str) -> int:
    """`WIDTH` counts bytes, and a byte holds two outputs in int4."""
    return WIDTH * width * (2 if algo.endswith("4") else 1)


def matrix(depth: int = 3, width: int = 1, *, algo: str = INT8) -> Any:
    return tensor(DEPTH * depth, output_count(width, algo))


def weights(depth: int, width: int, algo: str, group_size: int = -1, scale_dtype: str | None = None) -> tuple[Any, Any]:
    inputs, outputs = DEPTH * depth, output_count(width, algo)
    groups = [-(-inputs // group_size)] if group_size > 0 else []
    scales = tensor(*groups, outputs, domain=between(0.001, 0.03), dtype=scale_dtype, grad=False)
    return tensor(WIDTH * width, inputs, domain=full_scale_codes(algo.endswith("4"))), scales


def linear_inputs(rows: tuple[int, ...], depth: int, width: int, dtype: str, group_size: int, bias: bool) -> Any:
    weight, scales = weights(depth, width, dtype, group_size)
    shift = {"bias": tensor(output_count(width, dtype), grad=False)} if bias else {}
    return call(tensor(*rows, DEPTH * depth), weight, weight_scale=scales, **shift)


def outlying(rows: int = 5, depth: int = 1, width: int = 1, *, _bias: bool = False) -> Any:
    """No typical value reaches this threshold, so the samples that have outliers are the same under every seed."""
    weight, scales = weights(depth, width, INT8, scale_dtype="float32")
    bias = tensor(WIDTH * width) if _bias else None
    return call(tensor(rows, DEPTH * depth), weight, weight_scale=scales, bias=bias, threshold=10.0)


# Each algorithm is also tried with an `arch`, without which the CPU's kernel refuses to run.
op(
    "nn.quant.weight_quantize",
    weight_quantize,
    matrix,
    attrs=[
        *({"algo": algo} for algo in (INT8, INT4, "llm.int8")),
        *({"algo": algo, "arch": arch} for algo, arch in ((INT8, 70), (INT8, 80), (INT4, 86), ("llm.int8", 80))),
        {"group_size": 64},
        {"algo": INT4, "arch": 80, "group_size": 128},
    ],
    dtypes=HALVES,
    grad=False,
    free=[0],
    holds=holds_the_codes,
    without=ONLY_FINITE,
)
op(
    "nn.quant.weight_dequantize",
    weight_dequantize,
    lambda depth=2, width=1, *, algo=INT8, group_size=-1: weights(depth, width, algo, group_size),
    attrs={"algo": [INT4], "group_size": [64, 128]},
    run=f"{WORKER}:weight_dequantize",
    run_as_api=True,
    grad=False,
    **ON_DEVICE_WEIGHTS,
)
op(
    "nn.quant.weight_dequantize",
    round_trip,
    matrix,
    attrs={"algo": [INT4], "group_size": [64]},
    name="nn.quant.weight_dequantize.round_trip",
    kernel=["weight_dequantize", "weight_quantize"],
    run=f"{WORKER}:round_trip",
    dtypes=HALVES,
    grad=False,
    without=ONLY_FINITE,
)
op(
    "nn.quant.weight_only_linear",
    weight_only_linear,
    {
        "": lambda rows=5, depth=2, width=1, *, weight_dtype="int8", group_size=-1, _bias=False: linear_inputs(
            (rows,), depth, width, weight_dtype, group_size, _bias
        ),
        "batched": lambda batch=2, rows=3, *, weight_dtype="int8", group_size=-1, _bias=True: linear_inputs(
            (batch, rows), 2, 2, weight_dtype, group_size, _bias
        ),
    },
    attrs={"weight_dtype": ["int8", "int4"], "group_size": [64, 128], "_bias": [True]},
    run=f"{WORKER}:weight_only_linear",
    run_as_api=True,
    without={"grad/*group_size*": "Paddle has a gradient only for a scale by channel"},
    **ON_DEVICE_WEIGHTS,
)
op(
    "nn.quant.llm_int8_linear",
    llm_int8_linear,
    outlying,
    attrs={"threshold": [3.0, 1000.0], "_bias": [True]},
    run=f"{WORKER}:llm_int8_linear",
    run_as_api=True,
    grad=False,
    without=ONLY_FINITE,
    **ON_DEVICE_WEIGHTS,
)
op(
    "nn.quant.apply_per_channel_scale",
    np.multiply,
    lambda rows=5, width=2: (tensor(rows, 16 * width), tensor(16 * width)),
    dtypes=HALVES,
    grad=False,
)
