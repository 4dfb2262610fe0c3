"""The wrong samples of a trial, as the evidence from which a cause is named."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity.calls.answers import ask
from parity.calls.judge import judge
from parity.calls.record import Record, Status
from parity.cases.samples import Array, Sample
from parity.checks.ops.trial import Trial
from parity.judge.causes import Clues, Witness
from parity.judge.compare import Expected
from parity.judge.formats import FORMATS, Format
from parity.protocol.ops import POISON

REPEATS = 45
_LARGEST = 1 << 20  # elements of a tensor that is searched for a pattern
_MAP = (24, 64)


def witnesses(record: Record) -> Iterator[Witness]:
    """Yields the record's tensors with wrong values, from the first call or a repetition. If none is wrong, all."""
    sample, expected, answer, mismatches = record.sample, record.expected, record.answer, record.mismatches
    inputs = [array for array in (*sample.arrays, sample.upstream) if array]
    special = any(operand.data.dtype.name in FORMATS and not np.isfinite(operand.data).all() for operand in inputs)
    strided = any(operand.layout != "contiguous" for operand in inputs)
    arrays = [array.data for array in sample.arrays]
    named = {mismatch.tensor for mismatch in mismatches}
    for index, want in enumerate(expected):
        calls = [
            values[index] for values in (answer.values or [], *answer.other_values) if len(values) == len(expected)
        ]
        alike = [got for got in calls if (got.shape, got.dtype.name) == (want.value.shape, want.dtype) and got.size]
        if (want.name in named or not named) and alike:
            terms = _terms(sample, want)
            each_call = [Witness(sample.name, want, got, special, strided, terms, arrays) for got in alike]
            with np.errstate(all="ignore"):
                worst = max(each_call, key=lambda witness: witness.shares.max())
            yield worst


def gather(trial: Trial, kernel: str, on_device: bool = True) -> Clues:
    """Unless `on_device`, the experiments that need the device show nothing."""
    records = {
        witness: record for record in trial.wrong for witness in witnesses(record) if witness.got.size <= _LARGEST
    }
    distinct = list({id(record): record for record in records.values()}.values())

    def varies() -> bool:
        return on_device and any(_varies(trial, record) for record in sorted(distinct, key=size_of)[-8::2])

    def right_if_flushed() -> float:
        lenient = replace(trial.empty_copy(), arithmetic=replace(trial.arithmetic, flush_to_zero=True))
        return float(np.mean([_passes(lenient, record) for record in distinct[:12]]))

    def truth_on_rounded(witness: Witness, format: Format) -> Expected | None:
        expected = trial.expect(_rounded(records[witness].sample, format))
        return (
            next((want for want in expected if want.name == witness.want.name), None)
            if isinstance(expected, list)
            else None
        )

    def unwritten() -> bool:
        ordinary = [record for record in distinct if not (record.sample.is_edge or record.sample.aliasing)]
        return on_device and any(_unwritten(trial, record) for record in ordinary[:1])

    breadth, experiments = (
        len(trial.wrong) / max(trial.right + len(trial.wrong) + len(trial.inherited), 1),
        (varies, right_if_flushed, truth_on_rounded, unwritten),
    )
    return Clues(list(records), breadth, *experiments, kernel, trial.right_sizes)


def size_of(record: Record) -> int:
    return sum(array.data.size for array in record.sample.arrays) + sum(want.value.size for want in record.expected)


def error_map(seen: Sequence[Witness]) -> dict[str, Any] | None:
    """For the page: the worst error, as a share of its budget, in each block of a tensor of a size that shows well."""
    if not seen:
        return None
    witness = min(seen, key=lambda witness: (not witness.wrong.any(), abs(math.log(witness.got.size / 400))))
    grid = np.nan_to_num(np.atleast_1d(witness.shares), nan=1e9, posinf=1e9)
    grid = grid.reshape(-1, grid.shape[-1])
    for axis, most in enumerate(_MAP):
        grid = np.maximum.reduceat(grid, np.arange(0, grid.shape[axis], math.ceil(grid.shape[axis] / most)), axis)
    return {"tensor": witness.want.name, "shape": list(witness.got.shape), "grid": np.round(grid, 2).tolist()}


def _terms(sample: Sample, want: Expected) -> float:
    """About how many terms go into each element, if the op is a reduction or a product of two operands."""
    alike = all(array.data.shape == want.value.shape or array.data.size <= 1 for array in sample.arrays)
    if alike or len(sample.arrays) > 3:
        return 1
    sizes = sorted([1, 1, *(array.data.size for array in sample.arrays)])
    as_product = math.sqrt(sizes[-1] * sizes[-2] / want.value.size) if sizes[-2] > 1 else 0
    return max(sizes[-1] / want.value.size, as_product, 1)


def _varies(trial: Trial, record: Record) -> bool:
    if trial.op.random:
        return False
    # Separate calls rather than repetitions, which an op that writes to its inputs does not get.
    count = REPEATS if size_of(record) < 20_000 and trial.target.mode == "eager" else 3
    answers = ask(trial.pool.worker(trial.target), trial.op, [record.sample] * count, trial.target.mode)().answers
    calls = [answer.values for answer in (record.answer, *answers) if answer.values is not None]
    for want, *seen in zip(record.expected, *calls, strict=False):
        if want.dtype in FORMATS and all(got.shape == want.value.shape for got in seen):
            gaps = np.abs(np.array(seen).astype(want.value.dtype) - seen[0].astype(want.value.dtype))
            if np.any(gaps > (0 if want.budget is None else 2 * want.budget)):
                return True
        elif want.budget is None and any(got.tobytes() != seen[0].tobytes() for got in seen):
            return True
    return False


def _unwritten(trial: Trial, record: Record) -> bool:
    """Whether an output shows the bytes that free memory was filled with."""
    (answer,) = ask(trial.pool.worker(trial.target), trial.op, [record.sample], trial.target.mode)().answers
    bytes_of = (np.frombuffer(value.tobytes(), np.uint8) for value in answer.values or () if value.nbytes >= 8)
    return any(np.mean(element == POISON) >= 0.5 for element in bytes_of)


def _passes(trial: Trial, record: Record) -> bool:
    return judge(trial.call(record.sample), trial.expect(record.sample), record.answer).status is Status.RIGHT


def _rounded(sample: Sample, format: Format) -> Sample:
    def cut(array: Array) -> Array:
        if array.data.dtype.kind != "f":
            return array
        return replace(array, data=np.asarray(format.round(array.data), array.data.dtype))

    return sample.with_arrays(cut, upstream=sample.upstream and cut(sample.upstream))
