"""Errors in units in the last place (ULPs). They tell how accurate a kernel is, and have no part in a verdict."""

from __future__ import annotations

import numpy as np

from parity.judge.compare import Expected
from parity.judge.formats import FORMATS

_CANCELLED = 8  # times the relative budget of the tensor's median element


def ulp_errors(want: Expected, got: np.ndarray) -> np.ndarray:
    """The error of each element that has a finite true value, in ULPs of that value. Integers have none.

    An element whose terms cancel is left out, as is one so small that its budget would let zero pass. An honest
    device is thousands of ULPs off there, which would hide the rest.
    """
    if want.dtype not in FORMATS or (got.shape, got.dtype.name) != (want.value.shape, want.dtype):
        return np.empty(0)
    format, truth = FORMATS[want.dtype], want.value.reshape(-1)
    budget = np.zeros(truth.shape) if want.budget is None else want.budget.reshape(-1)
    with np.errstate(all="ignore"):
        size = np.abs(truth)
        judged = (size <= format.max) & (budget <= size)
        unit = format.spacing(size[judged])
        errors = np.abs(got.reshape(-1)[judged].astype(truth.dtype) - truth[judged]) / unit
        allowed = budget[judged] / unit
    inexact = allowed[(allowed > 0) & (size[judged] > 0)]
    limit = _CANCELLED * np.median(inexact) if inexact.size else 1.0
    return np.where(np.isnan(errors), np.inf, errors)[allowed <= limit]
