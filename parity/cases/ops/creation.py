"""Tensors made from attributes, copied, or made from another tensor's shape."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import EVERY_DTYPE, FLOATS, call, constant, either, given, op, plain, tensor, tested_dtype
from parity.cases.ops.indexing import REAL
from parity.cases.ops.shapes import MOVABLE, movement
from parity.judge.formats import FORMATS
from parity.judge.tracked import Tracked

IN_PLACE: dict[str, Any] = {"dtypes": MOVABLE, "mutates": True, "modes": ["eager"]}


def created(api: str, *args: Any, **kwargs: Any) -> None:
    op(api, *args, **{"dtypes": MOVABLE, "grad": False, **kwargs})


def exactly(values: Any, dtype: str) -> Any:
    """Each value rounded once."""
    if dtype not in FORMATS:
        return np.asarray(values).astype(dtype)
    return Tracked(FORMATS[dtype].round(np.asarray(values, float)) + (0j if "complex" in dtype else -0.0)).astype(dtype)


def full(shape: Any, fill_value: Any, dtype: str) -> Any:
    return exactly(np.full(shape, fill_value), dtype)


def full_like(x: Any, fill_value: Any, dtype: str | None = None) -> Any:
    if dtype:
        return full(x.shape, fill_value, dtype)
    if isinstance(x, np.ndarray):
        return np.full_like(x, fill_value)
    return Tracked(np.full(x.shape, fill_value, x.dtype))


def filled(x: Any, value: int) -> Any:
    """Its gradient is zero."""
    return np.where(True, np.full_like(x, value), x) if x.dtype.kind != "c" else full_like(x, value)


def arange(start: Any, end: Any, step: Any, dtype: str) -> Any:
    """A kernel may add the step again and again."""
    counts = np.arange(len(np.arange(start, end, step)))
    if dtype not in FORMATS:
        return (start + step * counts).astype(dtype)
    steps = np.concatenate([constant(start).reshape(1), np.full_like(constant(counts[1:]), step)])[: len(counts)]
    return either(start + step * constant(counts), np.cumsum(steps))


def linspace(start: float, stop: float, num: int, dtype: str) -> Any:
    """From either end."""
    step, counts = (stop - constant(start)) / max(num - 1, 1), np.arange(num)
    return either(start + step * counts, stop - step * counts[::-1])


def shaped(*shape: int) -> Any:
    return call(list(shape), dtype=tested_dtype)


def triangle_indices(function: Any) -> Any:
    return lambda row, col, offset=0, dtype="int64": np.array(function(row, offset, col)).astype(dtype)


created("zeros", lambda shape, dtype: full(shape, 0, dtype), shaped, kernel="full")
created("ones", lambda shape, dtype: full(shape, 1, dtype), shaped, kernel="full")
created(
    "full",
    full,
    lambda *shape: call(list(shape), fill_value=3, dtype=tested_dtype),
    attrs={"fill_value": [0, 100]},
    dtypes=EVERY_DTYPE,
)
created(
    "full",
    full,
    lambda n=5: call([n], fill_value=0.3, dtype=tested_dtype),
    attrs={"fill_value": [1e-40, -1.7, 1e30, np.inf, -np.inf, np.nan]},
    dtypes=FLOATS,
    name="full.floats",
)
# Paddle's graphs keep one constant for both zeros, so after this one the next graph's zeros would be negative.
created("full", full, lambda: ([5], -0.0, tested_dtype), dtypes=FLOATS, name="full.negative_zero", modes=["eager"])
created("full", full, lambda n=5: ([n], 2**53 + 1, "int64"), dtypes=["int64"], name="full.integers")
created(
    "full_like",
    full_like,
    lambda *shape: (tensor(*shape), 3),
    attrs={"dtype": ["int32", "float64"]},
    dtypes=(*REAL, "complex64"),
)
created("zeros_like", lambda x, dtype=None: full_like(x, 0, dtype), attrs={"dtype": ["int32"]}, kernel="full_like")
created("ones_like", lambda x, dtype=None: full_like(x, 1, dtype), attrs={"dtype": ["int32"]}, kernel="full_like")
for _name, _value in (("zeros", ()), ("ones", ()), ("full", (3,))):
    created(
        f"Tensor.new_{_name}",
        lambda x, shape, value=int(_name == "ones"): full_like(np.zeros_like(x, shape=shape), value),
        lambda n=5, *, _value=_value: (tensor(2), [n, 3], *_value),
        dtypes=["float32", "int64"],
        kernel="full",
    )
op(
    "Tensor.fill_",
    filled,
    lambda *shape: (tensor(*shape), 3),
    run="parity.worker.ops.indexing:fill",
    kernel="fill",
    **IN_PLACE,
)
op("Tensor.zero_", lambda x: filled(x, 0), run="parity.worker.ops.indexing:zero", kernel="fill", grad=False, **IN_PLACE)
movement("assign", lambda x: x)
op("clone", lambda x: x, kernel="assign")
created(
    "assign",
    lambda x: Tracked(x).astype("float32"),
    lambda n=6: np.linspace(-1, 2, n, dtype="float32"),
    dtypes=["float32"],
    name="assign.array",
    kernel="assign_value",
    largest=1025,
)
created(
    "assign",
    lambda x: x,
    dtypes=["float32", "float64", "int32", "int64", "bool"],
    name="assign.values",
    kernel="assign_value",
    run="parity.worker.ops.internal:assign_value",
    modes=["eager"],
    largest=1025,
)

STEPPED: dict[str, Any] = {
    "inputs": lambda n=9, *, step=3: call(-4, -4 + n * step, step=step, dtype=tested_dtype),
    "attrs": {"step": [1, -2]},
    "kernel": ["arange", "arange_tensor"],
}
created("arange", arange, dtypes=["float32", "float64", "int32", "int64"], **STEPPED)
# The ends are first cast to the dtype, and bfloat16 has every whole number only up to 256.
created("arange", arange, dtypes=["float16", "bfloat16"], name="arange.half", largest=65, **STEPPED)
created(
    "arange",
    arange,
    lambda n=9: (0.25, 0.25 + (n - 0.5) * 0.3, 0.3, tested_dtype) if n else None,
    dtypes=["float32", "float64"],
    name="arange.fractions",
    kernel=["arange", "arange_tensor"],
    largest=4099,
)
created(
    "arange",
    lambda start, end, step, dtype: arange(int(plain(start)), int(plain(end)), int(plain(step)), dtype),
    lambda n=9: call(given(1), given(1 + 2 * n), given(2), dtype=tested_dtype),
    dtypes=["float32", "int64", "int32"],
    name="arange.tensors",
    kernel="arange_tensor",
)
created(
    "range",
    lambda start, end, step, dtype: arange(start, end + 1, step, dtype),
    lambda n=9: (1, 1 + 2 * n, 2, tested_dtype),
    dtypes=["float32", "int64"],
    kernel="range_v2",
    largest=4099,
)
created("linspace", linspace, lambda n=9: (-1.5, 4.25, n, tested_dtype), dtypes=FLOATS)
created(
    "logspace",
    lambda start, stop, num, dtype, base=10.0: constant(base) ** linspace(start, stop, num, dtype),
    lambda n=9: call(-1.5, 2.25, n, dtype=tested_dtype) if n else None,
    attrs={"base": [2.0, 0.5]},
    dtypes=FLOATS,
)
created(
    "eye",
    lambda num_rows, num_columns, dtype: exactly(np.eye(num_rows, num_columns), dtype),
    {"": lambda m=3, n=5: (m, n, tested_dtype), "square": lambda n=4: (n, None, tested_dtype) if n < 130 else None},
    dtypes=REAL,
    largest=4099,
)
for _name in ("tril_indices", "triu_indices"):
    created(
        _name,
        triangle_indices(getattr(np, _name)),
        lambda row=4, col=5: (row, col),
        attrs={"offset": [1, -2], "dtype": ["int32"]},
        dtypes=["int64"],
        largest=4099,
    )

created("numel", lambda x: np.int64(x.size), dtypes=["float32", "float16", "int64"])
created("is_empty", lambda x: np.bool_(not x.size), dtypes=["float32", "int64"])
