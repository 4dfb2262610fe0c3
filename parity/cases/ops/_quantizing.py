"""What the ops that quantize share."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import constant, drawn, plain, roughly
from parity.cases.domains import Domain
from parity.judge.formats import E4M3

BLOCK = 128  # elements along a row that share a float8 scale
ONLY_FINITE = dict.fromkeys(("nan*", "inf*", "-inf*"), "no scale fits a number that is not finite")


def full_scale_codes(is_int4: bool) -> Domain:
    """Rows of int8, or of pairs of int4, in which each output reaches the largest code somewhere."""

    def source(random: Any, shape: tuple[int, ...]) -> np.ndarray:
        limit = 7 if is_int4 else 127
        low, high = codes = random.integers(-limit, limit, (2, *shape), endpoint=True)
        places = random.integers(shape[-1], size=(2, *shape[:-1], 1))
        np.put_along_axis(codes, places, random.choice([-limit, limit], places.shape), -1)
        return high * 16 + low % 16 if is_int4 else low

    return drawn(source, "int8")


def in_float8_blocks(x: Any, height: int = 1, power_of_two: bool = False, epsilon: float = 0.0) -> tuple[Any, Any]:
    """A matrix in float8, each block of `height` × 128 stretched to fill the range; and the scales that undo it."""
    rows, columns = x.shape
    padded = np.pad(abs(x), [(0, 0), (0, -columns % BLOCK)])
    largest = padded.reshape(rows // height, height, padded.shape[1] // BLOCK, BLOCK).max((1, 3))
    largest = np.maximum(largest, np.float32(epsilon)) if epsilon else largest
    largest = np.where(plain(largest) == 0, 448, largest)  # so a block of zeros has a scale of 1
    factors = _power_of_two_factors(largest) if power_of_two else 448 / largest
    # Where a factor would overflow, each kernel has a substitute of its own.
    factors = roughly(factors, np.where(plain(factors) < 2.0**127, 0.0, np.inf))
    scaled = x * factors[np.ix_(np.arange(rows) // height, np.arange(columns) // BLOCK)]
    scaled.value = np.clip(scaled.value, -E4M3.max, E4M3.max)
    return scaled.astype(E4M3.name), (1 / factors).astype("float32")


def _power_of_two_factors(largest: Any) -> Any:
    """The largest that fit. They are exact, unless a block's own largest element may lie on either side of a step."""
    size, error = largest.value, largest.bound()
    low, factors, high = (np.ldexp(0.5, np.frexp(E4M3.max / bound)[1]) for bound in (size + error, size, size - error))
    return roughly(constant(factors), np.where(error < size, high - low, np.inf))


def dequantized(x: Any, scales: Any) -> Any:
    return x * scales[:, np.arange(x.shape[1]) // BLOCK]
