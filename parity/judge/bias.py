"""Errors that are each within budget, but lean one way, as when half-precision results are cut instead of rounded."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from parity.judge.compare import Expected
from parity.judge.formats import FORMATS, Format
from parity.result import Mismatch

BIAS = 0.25  # in unit roundoffs: truncation gives 0.72, and rounding to nearest nothing
STANDARD_ERRORS = 6
_FEWEST, _MOST = 48, 1 << 14  # elements
_USUALLY_INFORMATIVE = 8  # one element in this many, or more
_UNCLEAR = 0.02  # of a last place, and of the elements: float32's own errors may decide these


def bias(want: Expected, got: np.ndarray, common: Callable[[], np.ndarray], sample: str) -> Mismatch | None:
    """Judge the mean relative error. `common()` gives the part of each budget that does not average out."""
    if not want.unbiased or want.budget is None or got.size < _FEWEST:
        return None
    format, spread = FORMATS[want.dtype], slice(None, None, got.size // _MOST | 1)
    value, budget, got = (array.reshape(-1)[spread] for array in (want.value, want.budget, got))
    size = np.abs(value)
    informative = (budget > 0) & (budget < size / 4) & (size > format.smallest_normal) & (size < format.max / 2)
    if count := _count_truncated(format, value[informative], got[informative].astype(np.float64)):
        note = f"biased: {count} elements are cut, not rounded"
        return Mismatch(want.name, format.unit_roundoff, BIAS * format.unit_roundoff, sample=sample, note=note)
    with np.errstate(all="ignore"):
        rounded = informative & (value.astype(got.dtype) != value)  # the others show nothing of how results are rounded
    chosen = rounded if np.count_nonzero(rounded) >= _FEWEST else informative
    weights = (size[chosen] / budget[chosen]) ** 2
    weights /= weights.sum()
    if not weights.size or weights @ weights > 1 / _FEWEST:
        return None
    relative = got[chosen].astype(np.float64) / value[chosen] - 1
    drift = float(weights @ relative)
    noise = np.linalg.norm(weights * (relative - drift))
    allowed = BIAS * format.unit_roundoff + STANDARD_ERRORS * noise + weights @ relative**2  # the last is second order
    if abs(drift) > allowed:
        # A few informative elements may be one row, and share what would have averaged out over all rows.
        few = max(1, np.sqrt(value.size * (weights @ weights) / _USUALLY_INFORMATIVE))
        allowed += weights @ (np.minimum(few * common().reshape(-1)[spread], budget)[chosen] / size[chosen])
    if abs(drift) <= allowed:
        return None
    # A few repeated values can all round one way, as the multiples of π do that `acos` gives.
    nearest = float(weights @ (format.round(value[chosen]) / value[chosen] - 1))
    if abs(drift - nearest) <= BIAS * format.unit_roundoff:
        return None
    note = f"biased: {weights.size} elements are too {'large' if drift > 0 else 'small'} by {abs(drift):.2g} on average"
    return Mismatch(want.name, abs(drift), float(allowed), sample=sample, note=note)


def _count_truncated(format: Format, value: np.ndarray, got: np.ndarray) -> int:
    """How many results are the truth cut towards zero, if nearly all are and no honest rounding explains it.

    This holds however wide the budget is: steps in half precision scatter a result, and do not land it just there.
    """
    if value.size < 2 * _FEWEST or np.count_nonzero(np.abs(got) > np.abs(value)) > value.size / 8:
        return 0
    value, first = np.unique(value, return_index=True)
    spacing = format.spacing(value)
    fraction = np.abs(value) / spacing % 1
    clear = (fraction > _UNCLEAR) & (fraction < 1 - _UNCLEAR)
    value, got, spacing, fraction = value[clear], got[first][clear], spacing[clear], fraction[clear]
    others = np.count_nonzero(got != np.trunc(value / spacing) * spacing)
    if value.size < 2 * _FEWEST or others > _UNCLEAR * value.size or np.mean(fraction > 0.5) < 1 / 3:
        return 0
    # A constant that was rounded down moves every result too, but by a share of its size and not of a last place.
    factors = 1 - format.unit_roundoff * np.linspace(0, 1.25, 81)
    unexplained = min(np.count_nonzero(got != format.round(value * factor)) for factor in factors)
    return int(value.size - others) if unexplained > others + 8 + value.size / 100 else 0
