"""Declared arithmetic that changes a call's inputs, and so cannot be stated as a bound on each step's error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.cases.samples import Array, Sample
from parity.judge.compare import Expected
from parity.judge.formats import FORMATS
from parity.vocabulary import FLOATS

_INT32 = np.iinfo(np.int32)


def without_subnormals(sample: Sample) -> Sample | None:
    """The sample as a device that flushes them sees it; None if it has none."""

    def flushed(array: Array) -> Array:
        if array.data.dtype.name not in FLOATS:
            return array
        size = np.abs(array.data.astype(np.float64))
        subnormal = (size > 0) & (size < FORMATS[array.data.dtype.name].smallest_normal)
        data = np.where(subnormal, np.copysign(0.0, array.data.astype(np.float64)), array.data.astype(np.float64))
        return replace(array, data=data.astype(array.data.dtype)) if subnormal.any() else array

    seen = sample.with_arrays(flushed, upstream=sample.upstream and flushed(sample.upstream))
    return None if (seen.arrays, seen.upstream) == (sample.arrays, sample.upstream) else seen


def or_else(expected: Sequence[Expected], others: Sequence[Expected]) -> list[Expected] | None:
    """`expected`, with budgets that reach the other right answer too; None if that has other shapes."""
    if [want.value.shape for want in expected] != [other.value.shape for other in others]:
        return None

    def widened(want: Expected, other: Expected) -> Expected:
        same = (want.value == other.value) | ((want.value != want.value) & (other.value != other.value))
        with np.errstate(all="ignore"):
            gap = np.abs(want.value - other.value) if want.dtype in FORMATS else np.inf
        gap = np.where(same, 0.0, np.where(gap < np.inf, gap, np.inf))
        return replace(want, budget=np.maximum(_budget(want), gap + _budget(other)), signed_zeros=False)

    return list(map(widened, expected, others))


def past_int32(sample: Sample) -> bool:
    return any(array.data.dtype == np.int64 and _is_past(array.data).any() for array in sample.arrays)


def within_int32(want: Expected) -> Expected:
    """An int64 result is judged only where int32 can hold it."""
    if want.dtype != "int64":
        return want
    return replace(want, budget=np.where(_is_past(want.value), np.inf, _budget(want)))


def _is_past(values: np.ndarray) -> np.ndarray:
    return (values < _INT32.min) | (values > _INT32.max)


def _budget(want: Expected) -> np.ndarray | float:
    return 0.0 if want.budget is None else want.budget
