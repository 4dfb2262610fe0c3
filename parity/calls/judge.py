"""The one judge of a call, whether it came from the catalogue, a list, a bundle, a model or a file of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.calls.comparison import ACCEPTED, examine, inherits, refuses
from parity.calls.record import Call, Reason, Record, Status
from parity.calls.truth import NoAnswer, Truth
from parity.calls.wording import in_words
from parity.cases.samples import FROM_MODEL, Sample
from parity.judge.compare import Expected, is_slightly_wrong
from parity.protocol.ops import Answer
from parity.result import Failure, Mismatch


def judge(
    call: Call, truth: Truth, answer: Answer, cpu: Sequence[Answer] | None = None, missing_kernel: str | None = None
) -> Record:
    """The record of one call. This is a pure function.

    The last two arguments only say whose fault a wrong answer is. They are costly to find, so a caller judges without
    them first, and then once more if the call is wrong.

    Args:
        call: The op and its arguments.
        truth: What the call should give.
        answer: What the device gave.
        cpu: The CPU's answers, as `Reference.answers` gives them. It is empty if the CPU is itself under test.
        missing_kernel: The kernel whose fallback explains a wrong answer, if the launches show one.
    """
    if reason := _reason_not_to_judge(truth, answer):
        return Record(call, truth, answer, reason=reason)
    record = _compared(call, truth, answer)
    if record.status is Status.RIGHT:
        return record
    if cpu is not None and answer.raised and call.sample.empty and all(other.values is None for other in cpu[:1]):
        return Record(call, truth, answer, reason=Reason.MEANINGLESS)  # an API may refuse an empty tensor
    if truth is not NoAnswer.INVALID and any(_is_shared(record, other) for other in cpu or ()):
        return replace(record, status=Status.INHERITED, mismatches=_with_slight_ones_marked(record))
    if missing_kernel:
        named = [replace(mismatch, kernel=missing_kernel) for mismatch in record.mismatches]
        return replace(record, status=Status.MISSING_KERNEL, mismatches=named)
    return record


def is_right(record: Record, answer: Answer) -> bool:
    """Whether `answer`, which came from elsewhere, is right for the record's call."""
    return judge(record.call, record.truth, answer).status is Status.RIGHT


def interruption(answer: Answer, tensor: str = "", sample: str | None = None) -> Mismatch:
    """The mismatch of an answer that is an exception or a crash."""
    if answer.crashed:
        return Mismatch(tensor, sample=sample, note=answer.crashed, failure=Failure.CRASH, kernel=answer.kernel)
    note = f"raised {answer.raised}"
    return Mismatch(tensor, sample=sample, note=note, failure=Failure.EXCEPTION, kernel=answer.kernel)


def _reason_not_to_judge(truth: Truth, answer: Answer) -> Reason | None:
    if truth is NoAnswer.REDUNDANT or answer.absent:
        return Reason.MEANINGLESS
    if truth is NoAnswer.UNDEFINED and not answer.crashed:
        return Reason.NO_TRUTH
    if answer.untried:
        return Reason.UNTRIED
    if answer.unsupported:
        return Reason.NOT_ON_DEVICE if answer.unsupported_on_device else Reason.NOT_IN_PADDLE
    return None


def _compared(call: Call, truth: Truth, answer: Answer) -> Record:
    """The record as right or wrong, whoever is at fault."""
    op, sample, arithmetic, parameters = call
    ratio, conclusive, expected = 0.0, {}, truth if isinstance(truth, list) else []
    if truth is NoAnswer.INVALID and not answer.crashed:
        mismatches = [] if refuses(answer) else [Mismatch("call", sample=sample.name, note=ACCEPTED)]
    elif answer.values is None:
        mismatches = [interruption(answer, "call", sample.name)]
    else:
        ratio, mismatches = examine(op, sample, expected, answer, arithmetic)
        conclusive = _conclusive(call, expected, answer.values)
    worded = [
        replace(mismatch, edge=sample.is_edge, in_words=in_words(mismatch.tensor, sample, parameters))
        for mismatch in mismatches
    ]
    return Record(call, truth, answer, Status.WRONG if worded else Status.RIGHT, None, worded, ratio, conclusive)


def _conclusive(call: Call, expected: Sequence[Expected], values: Sequence[np.ndarray]) -> dict[str, bool]:
    op, sample = call.op, call.sample

    def is_conclusive(index: int, want: Expected) -> bool:
        by_property = sample.upstream is None and op.is_free(index) and op.holds is not None
        # A linear op's second gradient is zero, and only that of its upstream can tell anything.
        is_zero = sample.second_order and index < len(expected) - 1 and np.allclose(want.value, 0, atol=1e-8)
        return by_property or is_zero or want.conclusive or _may_be_zero(want, values[index : index + 1], sample)

    return {want.name: is_conclusive(index, want) for index, want in enumerate(expected) if want.value.size}


def _may_be_zero(want: Expected, given: Sequence[np.ndarray], sample: Sample) -> bool:
    """Whether zeros pass only because they are a right gradient for this call of a model.

    That of a bias before a batch norm cancels, and its budget is then far below the terms of its sum. At a kink, zero
    may lie between the two slopes, and the device's answer counts if twice that answer would have failed.
    """
    if sample.style != FROM_MODEL or sample.upstream is None or want.budget is None:
        return False
    cancels = np.max(want.budget) < np.abs(sample.upstream.data.astype(np.complex128)).max() / 100
    doubled = (2 * got.astype(np.complex128) for got in given if got.shape == want.value.shape)
    return bool(cancels) or any(np.any(np.abs(twice - want.value) > want.budget) for twice in doubled)


def _is_shared(record: Record, cpu: Answer) -> bool:
    op, sample, arithmetic, _ = record.call
    return inherits(op, sample, record.expected, record.answer, record.mismatches, cpu, arithmetic)


def _with_slight_ones_marked(record: Record) -> list[Mismatch]:
    pairs = zip(record.expected, record.answer.values or (), strict=False)
    slight = {want.name for want, got in pairs if is_slightly_wrong(want, got)}
    return [replace(mismatch, slight=mismatch.tensor in slight) for mismatch in record.mismatches]
