"""Changes of dtype, the parts of complex numbers, and the parts of floats."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import (
    COMPLEX,
    EVERY_DTYPE,
    FLOATS,
    NUMBERS,
    binary,
    call,
    nonzero,
    op,
    plain,
    positive,
    real,
    tensor,
    unary,
)
from parity.judge.arithmetic import working
from parity.judge.formats import FLOAT32, FORMATS, numpy_dtype
from parity.judge.tracked import Tracked

SINGLE_AND_DOUBLE = ("float32", "float64")
LAST_AXIS_WHOLE = dict.fromkeys(("transposed", "sliced"), "the last axis must be contiguous")
NEW_MEMORY = {"in-place*": "elements of another size do not fit where the old ones lie"}
OF_PARTS: dict[str, Any] = {"dtypes": SINGLE_AND_DOUBLE, "grad": False}


def cast(x: Any, dtype: str) -> Any:
    values = plain(x)
    if dtype == "bool":
        return values != 0
    if dtype in COMPLEX:
        return Tracked(FORMATS[dtype].round(values.real) + 1j * FORMATS[dtype].round(values.imag)).astype(dtype)
    if dtype not in FORMATS:
        if not isinstance(x, Tracked):
            return x.astype(dtype)
        whole, limits = np.trunc(values.real), np.iinfo(dtype)  # C leaves a float that does not fit undefined
        return np.ma.masked_where(~((whole >= limits.min) & (whole < limits.max + 1.0)), whole.astype(dtype))
    format, y = FORMATS[dtype], x.real.copy() if isinstance(x, Tracked) else Tracked(x)
    once, twice = format.round(y.value), format.round(FLOAT32.round(y.value))
    y.value = np.asarray(once)
    if format.bits < FLOAT32.bits and np.any(apart := np.abs(once - twice) > 0):  # the way may be through float32
        y.error = np.where(apart, np.abs(once - twice), 0.0)
    return y.astype(dtype)


def from_parts(real: Any, imag: Any) -> Any:
    """`real + 1j * imag` would spread a NaN or an infinity to the other part."""
    parts = np.stack(np.broadcast_arrays(plain(real), plain(imag)), -1)
    return Tracked(np.ascontiguousarray(parts).view(np.complex128)[..., 0])


def reinterpreted(x: Any, shape_or_dtype: str) -> Any:
    bits = np.ascontiguousarray(plain(x), working().storage.name if isinstance(x, Tracked) else x.dtype)
    return bits.view(shape_or_dtype)


def nextafter(x: Any, y: Any) -> Any:
    dtype = numpy_dtype(working().storage.name)
    return Tracked(np.nextafter(plain(x).astype(dtype), plain(y).astype(dtype)))


def frexp(x: Any) -> Any:
    """C gives no exponent to a number that is not finite."""
    mantissa, exponent = np.frexp(plain(x))
    return Tracked(mantissa), Tracked(exponent, np.where(np.isfinite(x), 0.0, np.inf))


def to(dtype: str) -> Any:
    return lambda *shape: call(tensor(*shape), dtype=dtype)


# Each target has every style of values, as rounding and overflow differ for each.
for _dtype in (*FLOATS, "int32", "int64", "bool"):
    op(
        "cast",
        cast,
        to(_dtype),
        dtypes=(*NUMBERS, "bool"),
        name=f"cast.{_dtype}",
        grad=_dtype in FLOATS,
        ranks=(0, 3),
        without=NEW_MEMORY,
    )
op(
    "Tensor.astype",
    cast,
    to("int16"),
    attrs={"dtype": ["int8", "uint8", *COMPLEX]},
    dtypes=EVERY_DTYPE,
    kernel="cast",
    grad=False,
)
op(
    "Tensor.type_as",
    lambda x, other: cast(x, "float64"),
    lambda *shape: (tensor(*shape), tensor(1, dtype="float64", grad=False)),
    dtypes=["float32", "int32"],
    kernel="cast",
)
op(
    "view",
    reinterpreted,
    lambda m=3, n=4, *, shape_or_dtype="int16": call(tensor(m, 2 * n), shape_or_dtype=shape_or_dtype),
    attrs={"shape_or_dtype": ["uint8", "int32", "int64"]},
    dtypes=["float32", "int32", "int64"],
    name="view.dtype",
    kernel="view_dtype",
    grad=False,
    modes=["eager"],
    without={**LAST_AXIS_WHOLE, "nan": "a NaN has many bit patterns"},
)

op("real", np.real, dtypes=COMPLEX, view=True)
op("imag", np.imag, dtypes=COMPLEX, view=True)
op("conj", np.conj, dtypes=(*COMPLEX, "float32"))
op("angle", lambda x: np.arctan2(x.imag, x.real), dtypes=COMPLEX)
op("sgn", lambda x: x / abs(x), unary(nonzero), dtypes=COMPLEX, kernel="divide")
op("as_real", lambda x: np.stack([x.real, x.imag], -1), dtypes=COMPLEX, view=True)
op(
    "as_complex",
    lambda x: from_parts(x[..., 0], x[..., 1]),
    lambda *shape: tensor(*shape, 2),
    ranks=(0, 4),
    without=LAST_AXIS_WHOLE,
    **OF_PARTS,
)
op("view_as_real", lambda x: np.stack([x.real, x.imag], -1), dtypes=["complex64"], kernel="as_real")
op(
    "view_as_complex",
    lambda x: from_parts(x[..., 0], x[..., 1]),
    lambda n=5: tensor(n, 2),
    kernel="as_complex",
    without=LAST_AXIS_WHOLE,
    **OF_PARTS,
)
op("complex", from_parts, binary(), **OF_PARTS)
op(
    "polar",
    lambda abs, angle: abs * np.cos(angle) + abs * np.sin(angle) * np.complex128(1j),
    binary(positive, real),
    kernel="complex",
    without={"*inf*": "a part that is not finite has no angle"},
    **OF_PARTS,
)
op("nextafter", nextafter, binary(broadcast=False), **OF_PARTS)
op("frexp", frexp, kernel="log2", **OF_PARTS)
