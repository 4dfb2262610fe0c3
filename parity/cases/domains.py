"""The values that an input may take, and the styles in which they are drawn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity.judge.formats import FLOAT32, FORMATS, Format, numpy_dtype

Shape = tuple[int, ...]
Random = np.random.Generator
HIGH_BITS = "huge/high-bits"  # the style of integers that differ mostly above bit 31
INTEGER_STYLES = ("typical", "zeros", "wide", "huge", "huge/positive", "huge/negative", "same-sign", "constant")
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Domain:
    """An open interval, or values from a function of one's own, which no style changes."""

    low: float = -np.inf
    high: float = np.inf
    zero: bool = True
    escapes: bool = False  # whether the edge styles may leave the interval
    source: Callable[[Random, Shape], Any] | None = None
    dtype: str | None = None  # None is the dtype under test
    count: int | None = None  # for indices: the size of the axis that they point into

    def draw(self, random: Random, shape: Shape, dtype: str, style: str = "typical") -> np.ndarray:
        if self.source is None and style == "constant" and math.prod(shape) > 1:
            return np.full(shape, self.draw(random, (), dtype, style))
        if self.source is None and (size := math.prod(shape)) > _BLOCK:  # in float64 all at once, it may not fit
            blocks = [(min(_BLOCK, size - start),) for start in range(0, size, _BLOCK)]
            return np.concatenate([self.draw(random, block, dtype, style) for block in blocks]).reshape(shape)
        if self.source is not None:
            values = np.asarray(self.source(random, shape))
            values = values if dtype.startswith("complex") else values.real
        elif dtype == "bool":
            values = random.random(shape) < {"zeros": 0.03, "same-sign": 0.97}.get(style, 0.5)
        elif dtype not in FORMATS:
            values = self._integers(random, shape, np.iinfo(dtype), style)
        else:
            values = self._floats(random, shape, FORMATS[dtype], style)
            if dtype.startswith("complex"):
                values = values + 1j * self._floats(random, shape, FORMATS[dtype], "typical")
        with np.errstate(over="ignore"):  # A given number that is past the dtype's range stands for infinity.
            return np.array(values, order="C").astype(numpy_dtype(dtype), copy=False)

    def _integers(self, random: Random, shape: Shape, limits: np.iinfo, style: str) -> np.ndarray:
        # The product of two wide ones still fits, and has more bits than a float of their size.
        reaches = {"wide": math.isqrt(limits.max), "zeros": 2, HIGH_BITS: 1}
        reach = reaches.get(style, limits.max // 4 if style.startswith("huge") else 20)
        low = int(self.low) if np.isfinite(self.low) else max(-reach, limits.min)
        high = int(self.high) if np.isfinite(self.high) else low + reach if low > 0 else reach
        values = random.integers(max(low, limits.min), min(high, limits.max), shape, endpoint=True)
        if style == HIGH_BITS:
            values = values + (random.integers(-np.isinf(self.low).astype(int), np.isinf(self.high) + 1, shape) << 32)
        elif style == "huge/positive" and np.isinf(self.high):
            values = reach - abs(values) // 2
        elif style == "huge/negative" and np.isinf(self.low) and limits.min:
            values = abs(values) // 2 - reach
        return values if self.zero else np.where(values == 0, 1, values)

    def _floats(self, random: Random, shape: Shape, format: Format, style: str) -> np.ndarray:
        bounded = np.isfinite(self.low) and np.isfinite(self.high)
        if bounded:
            values = np.asarray(self.low + (self.high - self.low) * random.uniform(0.01, 0.99, shape))
        else:
            values = np.asarray(random.normal(0, 1.5, shape))
            if self.low > -np.inf or not self.zero:
                values = self.low + 0.05 + np.abs(values) if self.low > -np.inf else values + 0.1 * np.sign(values)
        if style not in STYLES or not values.size:
            return values
        styled = STYLES[style](random, np.array(values).reshape(-1), format).reshape(shape)
        if self == real or (self.escapes and style in _EDGES):
            return styled
        rounded = format.round(styled)
        outside = (rounded <= self.low) & (self.low > -np.inf) | (rounded >= self.high) & (self.high < np.inf)
        outside |= (rounded == 0) & (not self.zero) | np.isnan(rounded) & bounded
        return np.where(outside, values, styled)


real = Domain()
positive = Domain(low=0, zero=False)
nonzero = Domain(zero=False)


def between(low: float, high: float = np.inf) -> Domain:
    """The domain of floats strictly between `low` and `high`. Integers may also equal either end."""
    return Domain(low, high)


def mostly(domain: Domain) -> Domain:
    """The same domain, for an op that is defined outside it too, as the logarithm of zero is.

    Zeros, ties, NaN and infinities are then tried even where they lie outside.
    """
    return replace(domain, escapes=True)


def drawn(source: Callable[[Random, Shape], Any], dtype: str | None = None) -> Domain:
    """A domain for inputs with structure, such as sorted, positive definite or summing to one.

    Args:
        source: `source(random, shape)` gives the values, from a NumPy generator. No style changes them.
        dtype: The default is the dtype under test.
    """
    return Domain(source=source, dtype=dtype)


def among(choices: Sequence[Any], dtype: str | None = "int64") -> Domain:
    """The domain of values picked at random from `choices`. A `dtype` of None is the dtype under test."""
    return drawn(lambda random, shape: random.choice(choices, shape), dtype)


def indices(count: int, *, negative: bool = False, unique: bool = False, dtype: str = "int64") -> Domain:
    """The domain of positions along an axis.

    Args:
        count: The size of the axis.
        negative: Whether some positions count from the end.
        unique: Whether no position may repeat. The tensor may then have at most `count` elements.
        dtype: The dtype of the indices.
    """

    def source(random: Random, shape: Shape) -> np.ndarray:
        chosen = random.choice(count, shape, replace=not unique) if all(shape) else np.zeros(shape, int)
        return chosen - count * (random.random(shape) < 0.3) if negative else chosen

    return replace(drawn(source, dtype), count=count)


booleans = Domain(dtype="bool")


def _sprinkled(*choices: float, share: float) -> Callable[[Random, np.ndarray, Format], np.ndarray]:
    def style(random: Random, values: np.ndarray, format: Format) -> np.ndarray:
        hit = random.random(values.size) < share
        hit[0], hit[values.size // 2] = False, True  # a running maximum that starts from a NaN keeps it by luck
        return np.where(hit, random.choice(choices, values.size), values)

    return style


def _masked(random: Random, values: np.ndarray, format: Format) -> np.ndarray:
    values[random.random(values.size) < 0.15] = -np.inf
    values[: values.size // 4] = -np.inf  # whole rows and windows
    return values


def _magnitudes(random: Random, values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.copysign(np.exp(random.uniform(np.log(low), np.log(high), values.size)), values)


def _every_exponent(random: Random, values: np.ndarray, format: Format) -> np.ndarray:
    """Evenly spread, so that as many values as the format has exponents leave none out."""
    lowest, highest = np.log2(_narrow(format).smallest_subnormal), np.log2(_narrow(format).max / 4)
    exponents = np.floor(np.linspace(lowest, highest, values.size))
    return np.copysign(random.permutation(random.uniform(1, 2, values.size) * 2**exponents), values)


def _at_an_extreme(sign: int) -> Callable[[Random, np.ndarray, Format], np.ndarray]:
    """Every slice lies beyond any number that a search for the least or the greatest might start from."""

    def style(random: Random, values: np.ndarray, format: Format) -> np.ndarray:
        return sign * np.abs(_magnitudes(random, values, _narrow(format).max ** 0.85, _narrow(format).max ** 0.9))

    return style


def _narrow(format: Format) -> Format:
    """float64 is tried in float32's range, as a float64 truth needs room to spare."""
    return FLOAT32 if format.bits > FLOAT32.bits else format


# Each takes typical values, flat, and gives them in its style.
STYLES: dict[str, Callable[[Random, np.ndarray, Format], np.ndarray]] = {
    "zeros": _sprinkled(0.0, -0.0, 0.0, 1.0, -1.0, share=0.25),
    "ties": lambda random, values, format: np.rint(values * 2) / 2,
    "small": lambda random, values, format: _magnitudes(random, values, 1e-6, 1e-1),
    "wide": lambda random, values, format: _magnitudes(random, values, 3, 200),
    "offset": lambda random, values, format: values + min(2.0 ** (format.bits - 5), 1e4),
    "flat": lambda random, values, format: 12 + format.spacing(12) * np.rint(values / 3),
    "constant": lambda random, values, format: _magnitudes(random, values, 3, 12),
    "same-sign": lambda random, values, format: random.uniform(0.25, 0.95, values.size),
    "huge": lambda random, values, format: _magnitudes(random, values, (top := _narrow(format).max) ** 0.4, top / 4),
    "huge/positive": _at_an_extreme(+1),
    "huge/negative": _at_an_extreme(-1),
    "tiny": lambda random, values, format: _magnitudes(
        random, values, _narrow(format).smallest_subnormal, _narrow(format).smallest_normal * 16
    ),
    "exponents": _every_exponent,
    "nan": _sprinkled(np.nan, share=0.04),
    "inf": _sprinkled(np.inf, share=0.04),
    "-inf": _masked,
    "inf/all": lambda random, values, format: np.full_like(values, np.inf),
    "-inf/all": lambda random, values, format: np.full_like(values, -np.inf),
    "infinities": _sprinkled(np.inf, -np.inf, np.inf, -np.inf, 0.0, share=0.6),
}
_EDGES = {"zeros", "ties", "nan", "inf", "-inf", "inf/all", "-inf/all", "infinities"}
