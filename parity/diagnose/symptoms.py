"""Sorting a trial's wrong samples by how they go wrong, since one kernel may have several faults."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity.calls.comparison import SEED
from parity.calls.record import Record
from parity.cases.samples import INVALID
from parity.checks.ops.trial import Trial
from parity.result import Failure, Reason


class Symptom(NamedTuple):
    cause: str | None  # a key of `CAUSES`; None for wrong values, whose cause is read from their pattern
    kernel: str | None = None  # the one that raised or crashed, if the log tells
    numbers: str = ""  # the sort of the wrong values


def symptom_of(record: Record) -> Symptom:
    sample, expected, answer, mismatches = record.sample, record.expected, record.answer, record.mismatches
    failures = {mismatch.failure for mismatch in mismatches}
    if answer.values is None:
        return Symptom("crashes" if answer.crashed else "sticky" if answer.sticky else "raises", answer.kernel)
    if answer.overrun or answer.leaked:
        return Symptom("overrun" if answer.overrun else "leak")
    if answer.early:
        return Symptom("no_wait")
    if sample.style == INVALID:
        return Symptom("accepts_invalid")
    if sample.stretch and failures == {Failure.VALUE}:
        return Symptom("past_size")
    if any(got.shape == (*want.value.shape, 0) for want, got in zip(expected, answer.values, strict=False)):
        return Symptom("unwritten")  # Paddle reads an output that has no memory as an array with one more, empty axis
    if failures & {Failure.SHAPE, Failure.DTYPE}:
        return Symptom("shape" if Failure.SHAPE in failures else "dtype")
    if seeding := [mismatch for mismatch in mismatches if mismatch.tensor == SEED]:
        return Symptom("same_draws" if seeding[-1].reason is Reason.SAME_DRAWS else "seeding")
    if any(mismatch.reason is Reason.CHANGED_INPUT for mismatch in mismatches):
        return Symptom("changes_input")
    dtypes = [sample.dtype, *(want.dtype for want in expected)]
    if any(dtype.startswith("complex") for dtype in dtypes):
        return Symptom(None, numbers="complex")
    return Symptom(None, numbers="real" if "float" in sample.dtype else "integer")


def by_symptom(trial: Trial) -> dict[Symptom, Trial]:
    """The ordinary ones first. Each trial has one symptom's samples as its wrong ones."""
    groups: dict[Symptom, list[Record]] = {}
    # These explain whatever else is wrong.
    explaining = [record for record in trial.wrong if record.answer.overrun or record.answer.early]
    for record in sorted(explaining or trial.wrong, key=lambda record: record.sample.is_edge):
        groups.setdefault(symptom_of(record), []).append(record)
    return {symptom: replace(trial, wrong=records) for symptom, records in groups.items()}


def with_lost_nans(trial: Trial) -> Trial:
    """The samples on which a NaN that is due has become a number, which no small error explains."""

    def loses_nan(record: Record) -> bool:
        pairs = zip(record.expected, record.answer.values or (), strict=False)
        alike = [(want, got) for want, got in pairs if want.value.shape == got.shape and not want.overflowed]
        judged = ((want.value, got, 0.0 if want.budget is None else want.budget) for want, got in alike)
        # A kernel that gives nothing but zeros has only that fault.
        lost = (
            np.any((value != value) & (got == got) & (budget < np.inf)) and got.any() for value, got, budget in judged
        )
        return any(lost)

    return replace(trial, wrong=[record for record in trial.wrong if record.sample.is_edge and loses_nan(record)])
