"""Making a wrong sample as small and as plain as it can be while it stays wrong."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from parity.calls.record import Record
from parity.cases.samples import INVALID, Array, Sample
from parity.checks.ops.trial import Trial
from parity.diagnose.evidence import REPEATS, size_of, witnesses
from parity.judge.compare import Expected
from parity.judge.formats import FORMATS

SECONDS = 5.0
PERIOD = 7  # a long input that repeats this few values still fits in a bug report
_CLEAR = 2.0  # an error this many times its budget is not a matter of luck
# A definition raises one of these on a call that a cut has spoilt.
_MEANINGLESS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, RecursionError)


def smallest(trial: Trial, varies: bool, seconds: float = SECONDS) -> Record:
    """The trial's best example, shrunk for at most this long."""
    ranked = sorted(
        trial.wrong, key=lambda candidate: (_is_odd(candidate), -min(_margin(candidate), _CLEAR), size_of(candidate))
    )
    best = next((candidate for candidate in ranked if not seconds or _right_on_cpu(trial, candidate)), ranked[0])
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, _simpler(best.sample))
        better = next(filter(None, (_still_wrong(trial, candidate, best, varies) for candidate in in_time)), None)
        if better is None:
            break
        best = better
    return best


def _is_odd(record: Record) -> bool:
    """Whether it would distract a reader, where a plain sample shows the fault too."""
    sample = record.sample
    return bool(sample.aliasing) or sample.empty or any(witness.special for witness in witnesses(record))


def _margin(record: Record) -> float:
    """How many times its budget the worst element is off; infinite for a failure of another sort."""
    return max((float(witness.shares.max()) for witness in witnesses(record)), default=np.inf)


def _sort_of(record: Record) -> tuple[bool, str, bool]:
    return bool(record.answer.crashed), record.answer.raised[:40], any(True for _ in witnesses(record))


def _is_finite(truth: list[Expected]) -> bool:
    return all(np.isfinite(want.value).all() for want in truth)


def _still_wrong(trial: Trial, sample: Sample, before: Record, varies: bool) -> Record | None:
    attempt = trial.empty_copy()
    with contextlib.suppress(*_MEANINGLESS):
        truth = attempt.expect(sample)
        # A cut can make the call meaningless, and a plainer value can make it divide by zero.
        if not isinstance(truth, list) or (_is_finite(before.expected) and not _is_finite(truth)):
            return None
        attempt.add([sample], repeats=REPEATS * varies)
    after = next(iter(attempt.wrong), None)
    if after is None or _sort_of(after) != _sort_of(before) or _margin(after) < min(_margin(before), _CLEAR):
        return None
    return after if _right_on_cpu(trial, after) else None


def _right_on_cpu(trial: Trial, record: Record) -> bool:
    """Whether the CPU gets it right. If not, it may be invalid, or meet a bug that the device cannot fix."""
    if trial.target.backend.name == "cpu" or trial.custom or record.sample.stretch:
        return True
    return trial.is_right_on_cpu(record)


def _simpler(sample: Sample) -> Iterator[Sample]:
    """Boldest first. Each is strictly simpler, so that shrinking ends."""
    arrays = sample.arrays
    if sample.stretch or sample.style == INVALID:  # it is small already, and each try is costly
        return
    for size in sorted({size for array in arrays for size in array.data.shape if size > 1}, reverse=True):
        steps = (size >> shift for shift in range(size.bit_length()))
        for kept in dict.fromkeys(max(size - step, 1) for step in steps):
            yield sample.with_arrays(_cutting(size, slice(kept)))
            yield sample.with_arrays(_cutting(size, slice(-kept, None)))
    if sample.upstream and sample.upstream.data.size > PERIOD:  # it is a pool, which is repeated as needed
        yield replace(sample, upstream=replace(sample.upstream, data=sample.upstream.data[:PERIOD]))
    for name, value in sample.kwargs.items():
        if not isinstance(value, Array):
            yield replace(sample, kwargs={key: argument for key, argument in sample.kwargs.items() if key != name})
    for array in filter(None, (*arrays, sample.upstream)):
        for plainer in _plainer(array):
            upstream = plainer if array is sample.upstream else sample.upstream
            yield sample.with_arrays(_swapping(array, plainer), upstream=upstream)


def _cutting(size: int, part: slice) -> Callable[[Array], Array]:
    """Every axis of that size is cut alike, since such axes usually belong together."""

    def cut(array: Array) -> Array:
        index = tuple(part if extent == size else slice(None) for extent in array.data.shape)
        return replace(array, data=np.array(array.data[index]))

    return cut


def _swapping(old: Array, new: Array) -> Callable[[Array], Array]:
    return lambda array: new if array is old else array


def _plainer(array: Array) -> Iterator[Array]:
    if array.layout != "contiguous":
        yield replace(array, layout="contiguous")
    data = array.data
    if data.dtype.name in FORMATS and data.dtype.kind != "c":
        wide = data.astype(np.float64)
        with np.errstate(all="ignore"):
            forms = [
                np.asarray(simpler, data.dtype) for simpler in (np.ones_like(wide), np.round(wide), np.round(wide, 1))
            ]
        for form in itertools.takewhile(lambda form: form.tobytes() != data.tobytes(), forms):
            yield replace(array, data=form)
    if not is_periodic(data):
        yield replace(array, data=np.resize(data.flat[:PERIOD], data.shape))


def is_periodic(data: np.ndarray) -> bool:
    return np.resize(data.flat[:PERIOD], data.shape).tobytes() == data.tobytes()
