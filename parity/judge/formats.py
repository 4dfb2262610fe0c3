"""The floating-point formats: how finely and how far each one counts, and how to round to it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # of the significand, the hidden one included
    smallest_normal: float
    max: float

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of rounding a normal number to nearest."""
        return 2.0**-self.bits

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * 2.0 ** (1 - self.bits)

    def round(self, values: Any) -> np.ndarray:
        """The nearest numbers of this format (ties to even, overflow to infinity), as float64."""
        values = np.asarray(values, np.float64)
        with np.errstate(all="ignore"):
            if self.name in ("float64", "float32", "float16"):
                return values.astype(self.name).astype(np.float64)
            # Not by way of float32, which would round twice.
            spacing = self.spacing(values)
            rounded = np.where(np.isfinite(values), np.rint(values / spacing) * spacing, values)
            return np.where(np.abs(rounded) > self.max, np.copysign(np.inf, values), rounded)

    def spacing(self, values: Any) -> np.ndarray:
        """One unit in the last place of each value."""
        _, exponent = np.frexp(np.maximum(np.abs(values), self.smallest_normal))
        return np.ldexp(1.0, exponent - self.bits)


FLOAT64 = Format("float64", 53, 2.0**-1022, float(np.finfo(np.float64).max))
FLOAT32 = Format("float32", 24, 2.0**-126, float(np.finfo(np.float32).max))
FLOAT16 = Format("float16", 11, 2.0**-14, 65504.0)
BFLOAT16 = Format("bfloat16", 8, 2.0**-126, (2 - 2.0**-7) * 2.0**127)
TF32 = Format("tf32", 11, 2.0**-126, (2 - 2.0**-10) * 2.0**127)
E4M3 = Format("float8_e4m3fn", 4, 2.0**-6, 448.0)
E5M2 = Format("float8_e5m2", 3, 2.0**-14, 57344.0)

FLOAT8 = {float8.name: float8 for float8 in (E4M3, E5M2)}
FORMATS = {
    number_format.name: number_format for number_format in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16, TF32, E4M3, E5M2)
}
FORMATS |= {"complex64": FLOAT32, "complex128": FLOAT64}  # the format of each part


@cache
def name_of(dtype: np.dtype) -> str:
    """NumPy works `dtype.name` out anew each time, which takes as long as judging a small tensor."""
    return dtype.name


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
