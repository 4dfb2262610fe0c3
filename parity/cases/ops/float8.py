"""Casts to and from float8, quantizing to it by blocks, and its product."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, HALVES, between, call, given, op, plain, stored, tensor, tested_dtype
from parity.cases.ops._quantizing import BLOCK, ONLY_FINITE, dequantized, in_float8_blocks
from parity.cases.ops.casts import NEW_MEMORY, cast
from parity.judge.formats import E4M3, FLOAT8
from parity.judge.tracked import Tracked

FUSED = "incubate.nn.functional"
# A graph's executor neither takes float8 from NumPy nor tells it from int8 on the way back.
EAGER: dict[str, Any] = {"modes": ["eager"], "grad": False}
QUANTIZING: dict[str, Any] = {"dtypes": ["bfloat16"], "without": ONLY_FINITE, **EAGER}


def every_value(dtype: str) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64)


def around_ties(dtype: str) -> np.ndarray:
    """Each finite number, each point halfway to the next, and points just beside those in each wider format."""
    numbers = np.unique(every_value(dtype)[np.isfinite(every_value(dtype))])
    halfway = (numbers[1:] + numbers[:-1]) / 2
    return np.concatenate(
        [numbers, [-0.0], halfway, *(halfway * (1 + way * 2.0**-bits) for bits in (7, 10, 23) for way in (-1, 1))]
    )


def past_the_largest(dtype: str) -> np.ndarray:
    sizes = FLOAT8[dtype].max * np.array([1.02, 1.05, 1.1, 1.13, 2, 1e3, np.inf])
    return np.concatenate([sizes, -sizes])


def to_float8(x: Any, dtype: str) -> Any:
    """Paddle saturates on the CPU and in CUDA alike, where PyTorch gives NaN or infinity."""
    return cast(Tracked(np.clip(plain(x), -FLOAT8[dtype].max, FLOAT8[dtype].max)), dtype)


def casts(dtype: str) -> None:
    narrowing = {
        "": lambda *shape: call(tensor(*shape), dtype=dtype),
        "boundaries": lambda: call(given(around_ties(dtype)), dtype=dtype),
        "overflow": lambda: call(given(past_the_largest(dtype)), dtype=dtype),
    }
    widening = {
        "": lambda *shape: call(tensor(*shape, dtype=dtype), dtype=tested_dtype),
        "every-value": lambda: call(given(every_value(dtype), dtype), dtype=tested_dtype),
    }
    shared: dict[str, Any] = {"dtypes": FLOATS, "ranks": (0, 3), "without": NEW_MEMORY, **EAGER}
    op("cast", to_float8, narrowing, name=f"cast.{dtype}", **shared)
    op("cast", cast, widening, name=f"cast.from_{dtype}", **shared)


def exponents(scales: Any, height: int) -> np.ndarray:
    """The biased exponents of each row's scales, four to an int32."""
    fields = np.repeat(np.frexp(plain(scales))[1] + 126, height, 0).astype(np.uint8)
    unknown = np.repeat(np.isinf(scales.error), height, 0).reshape(len(fields), -1, 4).any(-1)
    return np.ma.masked_where(unknown, np.ascontiguousarray(fields).view("<i4"))


def quant_blockwise(
    x: Any,
    epsilon: float = 0.0,
    input_transpose: bool = False,
    output_scale_transpose: bool = True,
    return_transpose_only: bool = False,
    using_pow2_scale: bool = True,
    using_ue8m0_scale: bool = False,
    quant_method: str = "1x128",
) -> Any:
    def quantized(matrix: Any) -> Any:
        height = 1 if quant_method == "1x128" else BLOCK
        values, scales = in_float8_blocks(matrix, height, using_pow2_scale or using_ue8m0_scale, epsilon)
        if using_ue8m0_scale:
            return values, exponents(scales, height).T if output_scale_transpose else exponents(scales, height)
        return values, scales.T.astype("float32") if output_scale_transpose else scales

    return [quantized(matrix) for matrix in ([x.T] if return_transpose_only else [x, x.T] if input_transpose else [x])]


def blockwise_inputs(
    rows: int = 1,
    blocks: int = 2,
    *,
    input_transpose: bool = False,
    quant_method: str = "1x128",
    using_ue8m0_scale: bool = False,
) -> Any:
    """Only 1 × 128 blocks of the matrix itself take rows in fours. Four exponents fill an int32."""
    whole_blocks = input_transpose or quant_method != "1x128" or using_ue8m0_scale
    if whole_blocks and rows * blocks > 4:
        return None
    return tensor(rows * (BLOCK if whole_blocks else 4), BLOCK * blocks * (4 if using_ue8m0_scale else 1))


def stack_quant(x: Any, transpose: bool = True) -> Any:
    return in_float8_blocks(np.concatenate([matrix.T if transpose else matrix for matrix in x]), BLOCK)


def split_quant(x: Any, input_scales: Any, tokens_per_expert: list[int], pow_2_scales: bool = False) -> Any:
    """Each expert's tokens become columns. Its scales have a row for each 128 tokens."""
    x = x if input_scales is None else stored(dequantized(x, input_scales))
    ends = np.cumsum(tokens_per_expert)
    parts = [
        in_float8_blocks(x[end - n : end].T, 1, pow_2_scales) for n, end in zip(tokens_per_expert, ends, strict=True)
    ]
    return [values for values, _ in parts], [scales.T.astype("float32") for _, scales in parts]


def swiglu_quant(x: Any, prob: Any = None, using_pow2_scaling: bool = False) -> Any:
    gate, value = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
    y = gate / (1 + np.exp(-gate)) * value
    return in_float8_blocks(y if prob is None else y * prob, 1, using_pow2_scaling)


def gemm(
    x: Any, y: Any, transpose_y: bool, output_dtype: str, bias: Any = None, scale: float = 1.0, act: str = "identity"
) -> Any:
    z = (x @ np.swapaxes(y, -1, -2)) * scale
    z = z if bias is None else z + bias
    if act == "gelu":  # cuBLASLt has only this approximation
        return z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + np.float64(0.044715) * z * z * z))) / 2
    return np.maximum(z, 0) if act == "relu" else z


def gemm_inputs(batch: tuple[int, ...], rows: int, depth: int, width: int, bias: bool) -> Any:
    x, y = (tensor(*batch, size, 16 * depth, dtype=E4M3.name) for size in (rows, 16 * width))
    return call(x, y, transpose_y=True, output_dtype=tested_dtype, bias=tensor(16 * width) if bias else None)


def with_scales(rows: int, columns: int) -> tuple[Any, Any]:
    scales = tensor(rows, -(-columns // BLOCK), domain=between(0.001, 2), dtype="float32")
    return tensor(rows, columns, dtype=E4M3.name), scales


for _dtype in FLOAT8:
    casts(_dtype)
op(
    "Tensor.astype",
    to_float8,
    lambda n=37: call(tensor(n), dtype=E4M3.name),
    attrs={"dtype": ["float8_e5m2"]},
    dtypes=["float32"],
    name="Tensor.astype.float8",
    kernel="cast",
    without=NEW_MEMORY | dict.fromkeys(("nan*", "huge*", "offset*"), "the checks of cast have these"),
    **EAGER,
)
op(
    f"{FUSED}.fp8_quant_blockwise",
    quant_blockwise,
    {"": blockwise_inputs, "ragged": lambda rows=2, columns=50: tensor(4 * rows, 4 * columns)},
    attrs=[
        {"using_pow2_scale": False},
        {"epsilon": 8.0, "output_scale_transpose": False},
        {"input_transpose": True},
        {"input_transpose": True, "return_transpose_only": True, "using_pow2_scale": False},
        {"quant_method": "128x128", "input_transpose": True, "using_pow2_scale": False},
        {"quant_method": "128x128", "output_scale_transpose": False},
        {"using_ue8m0_scale": True},
    ],
    dtypes=HALVES,
    without=ONLY_FINITE
    | dict.fromkeys(("ragged/*input_tr*", "ragged/*method*", "ragged/*ue8m0*"), "it needs whole blocks"),
    **EAGER,
)
op(
    f"{FUSED}.fused_act_dequant",
    dequantized,
    {
        "": lambda rows=3, width=13: with_scales(rows, 16 * width),
        "ragged": lambda rows=3, columns=200: with_scales(rows, columns),
    },
    dtypes=["bfloat16"],
    **EAGER,
)
for _transpose, _kernel in ((True, "fused_stack_transpose_quant"), (False, "fused_stack_quant")):
    op(
        f"{FUSED}.fused_stack_transpose_quant",
        stack_quant,
        lambda rows=1, columns=2, *, _transpose=_transpose: (
            [tensor(BLOCK * rows, BLOCK * columns) for _ in range(2)],
            _transpose,
        ),
        name=f"{FUSED}.{_kernel}",
        kernel=_kernel,
        **QUANTIZING,
    )
op(
    f"{FUSED}.fused_transpose_split_quant",
    split_quant,
    {
        "": lambda blocks=1, width=6: (
            (tensor(BLOCK * (blocks + 2), width), None, [BLOCK * blocks, 2 * BLOCK]) if width else None
        ),
        "float8": lambda width=130: (*with_scales(2 * BLOCK, width), [BLOCK, BLOCK]) if width else None,
    },
    attrs={"pow_2_scales": [True]},
    **QUANTIZING,
)
op(
    f"{FUSED}.fused_transpose_wlch_split_quant",
    lambda x, counts, **more: split_quant(np.swapaxes(x, 0, 1).reshape(sum(counts), x.shape[-1]), None, counts, **more),
    lambda ranks=2, width=6: (tensor(ranks, 3, BLOCK, width), [ranks * BLOCK] * 3),
    attrs={"pow_2_scales": [True]},
    **QUANTIZING,
)
op(
    f"{FUSED}.fused_weighted_swiglu_act_quant",
    swiglu_quant,
    # For other widths, CUDA rounds a block's largest element to bfloat16 first.
    lambda rows=3, width=50, *, _prob=True: (
        tensor(rows, 8 * width),
        tensor(rows, 1, domain=between(0, 1), dtype="float32") if _prob else None,
    ),
    attrs={"using_pow2_scaling": [True], "_prob": [False]},
    **QUANTIZING,
)
op(
    "linalg.fp8_fp8_half_gemm_fused",
    gemm,
    {
        "": lambda rows=5, depth=2, width=1, *, _bias=False: gemm_inputs((), rows, depth, width, _bias),
        "batched": lambda batch=2, *, _bias=False: gemm_inputs((batch,), 3, 1, 2, _bias),
    },
    attrs={"scale": [0.125], "_bias": [True], "act": ["relu", "gelu"]},
    dtypes=HALVES,
    **EAGER,
)
