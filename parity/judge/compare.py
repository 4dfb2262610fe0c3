"""From a tracked truth to a budget, and from a budget and a device's array to a verdict on it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity.judge.arithmetic import working
from parity.judge.formats import FLOAT32, FLOAT64, FORMATS, Format, name_of
from parity.judge.tracked import Tracked
from parity.judge.tracked.array import rounding, unaveraged
from parity.result import Failure, Mismatch
from parity.vocabulary import HALVES

MARGIN = 2  # room for other stable formulas, wherever there is more than one way to compute a thing
_OWN_ROUNDINGS = 32  # by which two runs of one wrong algorithm may differ
_BLOCK = 1 << 20  # elements judged at a time, which bounds the memory for a large tensor


@dataclass(frozen=True, eq=False)
class Expected:
    """What one tensor should be. `budget` is None where it must be exact, and infinite where anything will do."""

    name: str
    dtype: str
    value: np.ndarray
    budget: np.ndarray | None = None
    signed_zeros: bool = False
    unbiased: bool = False  # whether its errors are mostly roundings to nearest, which should cancel
    overflowed: bool = False  # whether an infinity will do for a NaN

    @property
    def conclusive(self) -> bool:
        """Whether zeros, or doubled values, would fail."""
        return self.budget is None or bool((self.budget < np.abs(self.value)).any()) or not self.budget.any()


def expected(name: str, truth: Any, dtype: str) -> Expected:
    """The value and budget for a definition's result, computed in the active formats from inputs of `dtype`."""
    want, declared = _if_rounded_to_nearest(name, truth, dtype), working().declared
    if want.dtype not in FORMATS or not (declared.round_to_zero or declared.narrow_float64):
        return want
    format = min(
        FORMATS[want.dtype], FLOAT32 if declared.narrow_float64 else FLOAT64, key=lambda candidate: candidate.bits
    )
    size, budget = np.abs(getattr(truth, "value", want.value)), 0.0 if want.budget is None else want.budget
    if declared.round_to_zero:  # a cut loses twice what a rounding does, and an exact result nothing
        budget = np.maximum(
            2 * budget, np.where((format.round(size) != size) & (size < np.inf), format.spacing(size), 0)
        )
    return replace(want, budget=np.where((size > format.max) & (size < np.inf), np.inf, budget), unbiased=False)


def _if_rounded_to_nearest(name: str, truth: Any, dtype: str) -> Expected:
    if np.ma.isMaskedArray(truth):
        known = expected(name, truth.data, dtype)
        return Expected(name, known.dtype, known.value, np.where(np.ma.getmaskarray(truth), np.inf, 0.0))
    if not isinstance(truth, Tracked):
        truth = np.asarray(truth)
        if truth.dtype.kind in "biu":
            return Expected(name, truth.dtype.name, truth)
        # Computed with no tracking, so its error is not known: it is taken to be a few roundings.
        cast = None if truth.dtype in (np.float64, np.complex128) else truth.dtype.name
        truth = Tracked(truth)
        truth.error = np.nan_to_num(2 * working().wide.unit_roundoff * np.abs(truth.value), posinf=0.0)
        truth.depth, truth.cast = 2, cast
    dtype = truth.cast or _like(truth.value, dtype)
    format, formats = FORMATS[dtype], working()
    flushed = formats.declared.flush_to_zero
    if truth.error is None:
        value = truth.value if np.iscomplexobj(truth.value) or format is formats.storage else format.round(truth.value)
        if flushed:
            return Expected(name, dtype, value, _if_subnormal(value, format))
        return Expected(name, dtype, value, signed_zeros=truth.depth == 0)
    error, size = truth.error, np.abs(truth.value)
    if formats.step.bits < formats.wide.bits:  # the last step's rounding is the output's, which is added below
        last = rounding(truth.value, formats.step)
        error = np.where(error >= last, error - last + formats.wide.unit_roundoff * size, error)
        error = np.where(size < np.inf, error, truth.error)
    # A float64 truth is as far from exact as the device is.
    budget = np.array(error * ((MARGIN if truth.depth > 1 else 1) * (2 if formats.wide is FLOAT64 else 1)), float)
    if format.bits < formats.wide.bits:
        budget += np.where((size > 0) & (size < np.inf), format.spacing(size + budget) / 2 * unaveraged(size), 0.0)
        budget += _if_subnormal(size, format) if flushed else 0.0
    plain_half = format.bits < formats.wide.bits and not formats.declared
    return Expected(name, dtype, truth.value, budget, unbiased=plain_half)


def _if_subnormal(value: np.ndarray, format: Format) -> np.ndarray:
    return np.where(np.abs(value) < format.smallest_normal, np.abs(value), 0.0)


def _like(value: np.ndarray, dtype: str) -> str:
    """The real or complex dtype, as `value` is, of the precision of `dtype`."""
    double = dtype in ("float64", "complex128")
    if np.iscomplexobj(value):
        return "complex128" if double else "complex64"
    return dtype if dtype in HALVES else "float64" if double else "float32"


def excess(want: Expected, got: np.ndarray, block: Any = slice(None)) -> tuple[np.ndarray, np.ndarray]:
    """Returns each element's error, and that error as a share of its budget, both flat. A share above one is wrong."""
    value, got = want.value.reshape(-1)[block], got.reshape(-1)[block]
    budget = 0.0 if want.budget is None else want.budget.reshape(-1)[block]
    if want.dtype not in FORMATS:
        error = np.where(got == value, 0.0, np.maximum(np.abs(got.astype(np.float64) - value), 1))
        return error, np.where(error > budget, np.inf, 0.0)
    got = got.astype(value.dtype)
    error = np.abs(got - value)
    if not np.isfinite(error.sum()):
        overflowed = np.isinf(got) & (np.sign(got) * value + budget > FORMATS[want.dtype].max)
        if np.iscomplexobj(value):  # one part that overflows takes the other with it
            overflowed = ~np.isfinite(got) & (np.abs(value) + budget > FORMATS[want.dtype].max)
        same = (
            (got == value)
            | (np.isnan(got) | want.overflowed & np.isinf(got)) & np.isnan(value)
            | overflowed
            | np.isinf(budget)
        )
        error = np.where(same, 0.0, np.where(np.isnan(error), np.inf, error))
    share = np.divide(error, budget, out=np.zeros(error.shape), where=error > 0)
    if want.signed_zeros and not np.iscomplexobj(value):
        share[(value == 0) & (np.signbit(got) != np.signbit(value))] = np.inf
    return error, share


def judge(want: Expected, got: np.ndarray, sample: str | None = None) -> tuple[float, Mismatch | None]:
    """The worst error as a share of its budget, and what is wrong, if anything."""
    if got.shape != want.value.shape:
        note = f"shape {list(got.shape)}, not {list(want.value.shape)}"
        return np.inf, Mismatch(want.name, sample=sample, note=note, failure=Failure.SHAPE)
    if name_of(got.dtype) != want.dtype:
        note = f"dtype {got.dtype.name}, not {want.dtype}"
        return np.inf, Mismatch(want.name, sample=sample, note=note, failure=Failure.DTYPE)
    worst, where, distance, wrong = 0.0, 0, 0.0, 0
    with np.errstate(all="ignore"):
        for start in range(0, got.size, _BLOCK):
            error, share = excess(want, got, slice(start, start + _BLOCK))
            index = int(share.argmax())
            if share[index] > worst:
                worst, where, distance = float(share[index]), start + index, float(error[index])
            wrong += int(np.count_nonzero(share > 1)) if worst > 1 else 0
    if not wrong:
        return worst, None
    place = [int(coordinate) for coordinate in np.unravel_index(where, got.shape)]
    values = f"got {got.flat[where].item()!r}, want {want.value.flat[where].item()!r}"
    budget = 0.0 if want.budget is None else float(want.budget.flat[where])
    note = f"{values} at {place}; {wrong} of {got.size} wrong"
    return worst, Mismatch(want.name, distance or np.inf, budget, sample=sample, note=note)


def last_digits(budget: Any, scale: Any) -> Any:
    """The largest error that leaves a number of this scale half of the digits that honest rounding leaves it."""
    return np.fmax(budget, np.sqrt(budget * scale))


def is_slightly_wrong(want: Expected, got: np.ndarray) -> bool:
    """Whether `got` is wrong only in its last digits, as a long sum is that was added up in sequence."""
    if got.shape != want.value.shape or got.dtype.name != want.dtype or want.dtype not in FORMATS:
        return False
    with np.errstate(all="ignore"):
        size = np.nan_to_num(np.abs(want.value), posinf=0.0)
        scale = np.maximum(size, np.median(size))  # a sum whose terms cancel is as far off as its neighbours
        budget = np.asarray(last_digits(0.0 if want.budget is None else want.budget, scale))
        return not np.any(excess(replace(want, budget=budget, signed_zeros=False), got)[1] > 1)


def copies(want: Expected, got: np.ndarray, cpu: np.ndarray) -> bool:
    """Whether the CPU's result is wrong too, and each wrong element of `got` is within budget of it."""
    if got.shape != want.value.shape or cpu.shape != got.shape or got.dtype.name != want.dtype:
        same_dtype = got.dtype == cpu.dtype or (got.dtype.name == want.dtype and got.shape != want.value.shape)
        return same_dtype and alike(want, got, cpu)
    with np.errstate(all="ignore"):
        budget = want.budget
        if want.dtype in FORMATS:
            cpu = cpu.astype(want.value.dtype)
            # The budget was made for the right value; a wrong one of another size rounds differently.
            roundings = 4 * FORMATS[want.dtype].spacing(np.nan_to_num(np.abs(cpu), posinf=0.0))
            budget = np.asarray(roundings + (0.0 if budget is None else _growth(want.value, cpu) * budget))
        as_cpu = Expected(want.name, want.dtype, cpu, budget, want.signed_zeros)
        wrong, cpu_wrong = (excess(want, answer)[1] > 1 for answer in (got, cpu))
        if not wrong.any():  # it is a bias
            return np.array_equal(got.astype(cpu.dtype), cpu, equal_nan=want.dtype in FORMATS)
        return bool(cpu_wrong.any()) and not np.any(wrong & (excess(as_cpu, got)[1] > 1))


def alike(want: Expected, got: np.ndarray, cpu: np.ndarray) -> bool:
    """Whether two results agree, where the truth has another shape or dtype, or leaves their values free.

    No element has a budget of its own then, so each may differ by the truth's largest, in proportion.
    """
    if got.shape != cpu.shape:
        return False
    if got.dtype.name not in FORMATS or not got.size:
        return np.array_equal(got, cpu)
    with np.errstate(all="ignore"):
        format = min(FORMATS[got.dtype.name], FORMATS.get(want.dtype, FLOAT64), key=lambda candidate: candidate.bits)
        share = _OWN_ROUNDINGS * format.unit_roundoff
        if want.budget is not None and _largest(want.value):
            share += _largest(want.budget) / _largest(want.value)
        cpu = Tracked(cpu).value
        as_cpu = Expected(want.name, got.dtype.name, cpu, np.full(cpu.shape, share * _largest(cpu)))
        return not np.any(excess(as_cpu, got)[1] > 1)


def _largest(values: np.ndarray) -> float:
    sizes = np.abs(Tracked(values).value)
    return float(sizes[np.isfinite(sizes)].max(initial=0.0))


def _growth(right: np.ndarray, wrong: np.ndarray) -> float:
    """How many times larger the wrong values are. A few wild ones among them count only so far."""
    before, after = (np.nan_to_num(np.abs(values), posinf=0.0) for values in (right, wrong))
    typical = np.median(after) / np.median(before) if before.size else 1
    return float(max(1, min(np.nan_to_num(after.sum() / before.sum()), 16), np.nan_to_num(typical, posinf=1)))
