"""Errors that are each within budget, but lean one way, as when half-precision results are cut instead of rounded."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from parity.judge.compare import Expected
from parity.judge.formats import FORMATS
from parity.result import Mismatch

BIAS = 0.25  # in unit roundoffs: truncation gives 0.72, and rounding to nearest nothing
STANDARD_ERRORS = 6
_FEWEST, _MOST = 48, 1 << 14  # elements


def bias(want: Expected, got: np.ndarray, common: Callable[[], np.ndarray], sample: str) -> Mismatch | None:
    """Judge the mean relative error. `common()` gives the part of each budget that does not average out."""
    if not want.unbiased or want.budget is None or got.size < _FEWEST:
        return None
    format, spread = FORMATS[want.dtype], slice(None, None, got.size // _MOST | 1)
    value, budget, got = (each.reshape(-1)[spread] for each in (want.value, want.budget, got))
    size = np.abs(value)
    telling = (budget > 0) & (budget < size / 4) & (size > format.smallest_normal) & (size < format.max / 2)
    with np.errstate(all="ignore"):
        rounded = telling & (value.astype(got.dtype) != value)  # the others show nothing of how results are rounded
    chosen = rounded if np.count_nonzero(rounded) >= _FEWEST else telling
    weights = (size[chosen] / budget[chosen]) ** 2
    weights /= weights.sum()
    if not weights.size or weights @ weights > 1 / _FEWEST:
        return None
    relative = got[chosen].astype(np.float64) / value[chosen] - 1
    lean = float(weights @ relative)
    noise = np.linalg.norm(weights * (relative - lean))
    allowed = BIAS * format.unit_roundoff + STANDARD_ERRORS * noise + weights @ relative**2  # the last is second order
    if abs(lean) > allowed:
        allowed += weights @ (common().reshape(-1)[spread][chosen] / size[chosen])
    if abs(lean) <= allowed:
        return None
    note = f"biased: {weights.size} elements are too {'large' if lean > 0 else 'small'} by {abs(lean):.2g} on average"
    return Mismatch(want.name, abs(lean), float(allowed), sample=sample, note=note)
