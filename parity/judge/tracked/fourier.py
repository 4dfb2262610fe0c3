"""Error and slope of the discrete Fourier transform. The tape is real, so a complex array is a pair of real ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parity.judge.arithmetic import working
from parity.judge.tracked.array import Tracked, derive, incoming

ROUNDINGS = 2  # of a transform's largest bin, for each stage of butterflies and for the final scaling


def dft(real: Any, imag: Any, axes: Sequence[int], sign: int = -1, scale: float = 1) -> tuple[Any, Any]:
    """The real and imaginary parts of `scale` · Σ x exp(sign · 2πi jk/n) along `axes`."""
    parts: Any = np.stack([real, imag])
    result = _of_stacked(parts, tuple(1 + axis % real.ndim for axis in axes), sign, scale)
    return result[0], result[1]


def _of_stacked(x: Tracked, axes: tuple[int, ...], sign: int, scale: float) -> Tracked:
    formats, lane, count = working(), (0, *axes), math.prod(x.shape[axis] for axis in axes)
    finite = np.isfinite(x.value)
    known = np.where(finite, x.value, 0.0)
    spectrum = np.fft.fftn(known[:1] - sign * 1j * known[1:], axes=axes)
    value = scale * np.concatenate([spectrum.real, -sign * spectrum.imag])

    unit = (formats.operand or formats.wide).unit_roundoff  # a matrix unit may do the butterflies
    error = ROUNDINGS * (1 + math.log2(count)) * unit * scale * np.abs(spectrum).max(axes, keepdims=True)
    error = error + 2 * count * formats.underflow(formats.wide)
    if (carried := incoming(x)) is not None:
        error = error + scale * carried.sum(lane, keepdims=True)
    # Which bins an infinity or a NaN spoils depends on the algorithm. But the first is a plain sum in all of them.
    spoilt = ~(np.abs(x.value).sum(lane, keepdims=True) < formats.wide.max / count)
    error = np.array(np.broadcast_to(np.where(spoilt, np.inf, error), x.shape))
    first = tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))
    has_nan = np.isnan(x.value).any(axes, keepdims=True)
    value[first], error[first] = np.where(has_nan, np.nan, value[first]), np.where(has_nan, 0.0, error[first])
    return derive(value, error, [(x, lambda g: _of_stacked(g, axes, -sign, scale))], 2)


def split(x: Tracked) -> tuple[Any, Any]:
    """The parts of an array, which may be a real one."""
    return (x.real, x.imag) if np.iscomplexobj(x) else (x, np.zeros_like(x))


def joined(real: Tracked, imag: Tracked) -> Tracked:
    """A complex array, with no gradient. It is NaN where either part is."""
    value = np.stack([real.value, imag.value], -1).copy().view(np.complex128)[..., 0]
    is_nan = np.isnan(real.value) & (real.bound() < np.inf) | np.isnan(imag.value) & (imag.bound() < np.inf)
    return Tracked(value, np.where(is_nan, 0.0, np.hypot(real.bound(), imag.bound())), 2)
