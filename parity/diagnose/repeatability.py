"""Finding the wrong tensors that hold whatever lay in memory, for whose error no known failure can give a size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.calls.answers import ask
from parity.calls.record import Record
from parity.checks.base import Check, execute
from parity.checks.ops.check import batches
from parity.checks.ops.trial import Trial
from parity.judge.causes import CAUSES
from parity.judge.compare import Expected, excess
from parity.result import Failure, Mismatch, Result
from parity.runner.pool import WorkerPool

_REPEATS = 2
_NOISE = 0.01  # of a true value or of an error; another order of adding changes a result by less
_OTHER_POISON = 0x3C
_OF_MEMORY = (CAUSES["varies"], CAUSES["unwritten"])


def with_unrepeatable_marked(check: Check, result: Result, pool: WorkerPool) -> Result:
    """The diagnosed result, with `repeatable = False` on each fault that gives other wrong numbers next time."""
    faults = [fault for fault in result.faults if fault.failure is Failure.VALUE]
    if isinstance(result.trial, Trial):
        varying = set(_in_calls(result.trial, faults))
    elif faults and any(blame.cause in _OF_MEMORY for blame in result.blames):
        varying = set(_in_runs(faults, execute(check, pool).faults))
    else:
        return result
    marked = {fault: replace(fault, repeatable=False) for fault in faults if _place(fault) in varying}
    return replace(result, mismatches=[marked.get(mismatch, mismatch) for mismatch in result.mismatches])


def _place(mismatch: Mismatch) -> tuple[str | None, str]:
    return mismatch.as_first_call().sample, mismatch.tensor


def _in_runs(first: Sequence[Mismatch], second: Sequence[Mismatch]) -> Iterator[tuple[str | None, str]]:
    sizes = {(_place(fault), fault.step): fault.size for fault in second}
    for fault in first:
        if not math.isclose(fault.size, sizes.get((_place(fault), fault.step), fault.size), rel_tol=_NOISE):
            yield _place(fault)


def _in_calls(trial: Trial, faults: Sequence[Mismatch]) -> Iterator[tuple[str | None, str]]:
    """Each wrong call is made again, into memory that holds other bytes."""
    names = {_place(fault)[0] for fault in faults}
    records = {record.sample: record for record in trial.wrong if record.sample.name in names and _can_repeat(record)}
    for batch in batches(records):
        worker, mode = trial.pool.worker(trial.target), trial.target.mode
        answers = ask(worker, trial.op, batch * _REPEATS, mode, poison=_OTHER_POISON)().answers
        for index, record in enumerate(records[sample] for sample in batch):
            repeated = [answer.values for answer in answers[index :: len(batch)] if answer.values]
            for want, *seen in zip(
                record.expected, record.answer.values or (), *record.answer.other_values, *repeated, strict=False
            ):
                if _wrong_answers_differ(want, seen):
                    yield record.sample.name, want.name


def _can_repeat(record: Record) -> bool:
    return not (record.call.op.random or record.sample.stretch or record.sample.not_on_cpu)


def _wrong_answers_differ(want: Expected, seen: Sequence[np.ndarray]) -> bool:
    """Right answers do not count, so that a kernel that is now and then off by one factor keeps its limit."""
    with np.errstate(all="ignore"):
        fitting = (got for got in seen if (got.shape, got.dtype.name) == (want.value.shape, want.dtype))
        wrong = [got.astype(np.complex128) for got in fitting if np.any(excess(want, got)[1] > 1)]
        budget = 0.0 if want.budget is None else want.budget
        room = 2 * budget + _NOISE * np.nan_to_num(np.abs(want.value.astype(np.complex128)), posinf=0.0)
        return any(np.any((np.abs(got - wrong[0]) > room) | (np.isnan(got) != np.isnan(wrong[0]))) for got in wrong[1:])
