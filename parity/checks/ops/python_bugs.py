"""Telling a listed bug of Paddle's Python from a fault of the device on the same sample.

Such a bug composes right kernels into a wrong formula. So the call is made again under the recorder, and each kernel
is judged alone on the values that it really got.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parity.calls.answers import function_of, packed
from parity.calls.comparison import inherits
from parity.calls.record import Record
from parity.checks.ops.audit import Audit
from parity.checks.ops.trial import Trial
from parity.judge.compare import excess
from parity.known.entries import paddle_bugs
from parity.known.excuse import Excuses
from parity.protocol.ops import Answer
from parity.result import Failure
from parity.verdict.evidence import Evidence

_OBSERVE = "parity.worker.recording.replay:observe_op"


def with_kernels_audited(evidence: Evidence, trial: Trial) -> Evidence:
    """The evidence with `kernels_right` on each mismatch whose excuse depends on that."""
    if not (trial.wrong and trial.pool.has_reference and "eager" in trial.target.backend.modes):
        return evidence
    subject = trial.subject(trial.wrong[0].sample)
    excuses = Excuses(subject, paddle_bugs().about(subject))
    doubted = [record for record in trial.wrong if any(map(excuses.needs_audit, record.mismatches))]
    findings = {record.sample.name: _kernels_are_right(record, trial) for record in doubted}
    wrong = [replace(mismatch, kernels_right=findings.get(mismatch.sample or "")) for mismatch in evidence.wrong]
    return replace(evidence, wrong=wrong)


def _kernels_are_right(record: Record, trial: Trial) -> bool | None:
    """None if a launch could not be judged, or if the audited call gave another answer, as a graph's may."""
    op, sample, arithmetic, _ = record.call
    entries, values = trial.pool.worker(trial.target).call(
        _OBSERVE, function=function_of(op), sample=packed(op, sample)
    )
    audit = Audit(trial.pool, trial.target.backend)
    audit.add(entries)
    if audit.wrong:
        return False
    has_gap = any(launch.on_device for launch in audit.count.gaps)
    if len(values) != len(record.expected) or (has_gap and not (audit.first_overflow and _only_overflows(record))):
        return None
    pairs = zip(record.expected, values, strict=True)
    audited = Answer([np.zeros_like(want.value) if got is None else got for want, got in pairs])  # no gradient is zero
    return inherits(op, sample, record.expected, record.answer, record.mismatches, audited, arithmetic) or None


def _only_overflows(record: Record) -> bool:
    """Whether no wrong element is finite. The kernels after an overflow cannot be judged, but must pass it on."""
    if any(mismatch.failure is not Failure.VALUE for mismatch in record.mismatches):
        return False
    with np.errstate(all="ignore"):
        pairs = zip(record.expected, record.answer.values or (), strict=True)
        return not any(np.any(np.isfinite(got).ravel() & (excess(want, got)[1] > 1)) for want, got in pairs)
