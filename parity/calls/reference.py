"""Where truths and the CPU's answers come from: a live CPU, or nowhere. A bundle is a third such source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from parity.calls.answers import ask
from parity.calls.comparison import fail_alike, refuses
from parity.calls.judge import is_right
from parity.calls.record import Call, Record
from parity.calls.truth import NoAnswer, Truth, expect
from parity.cases.op import Op
from parity.cases.samples import INVALID, Array, Sample
from parity.errors import UsageError
from parity.judge.arithmetic import Arithmetic
from parity.judge.formats import numpy_dtype
from parity.protocol.devices import Placement
from parity.protocol.ops import Answer, Answers
from parity.runner.pool import WorkerPool
from parity.vocabulary import HALVES

# A truth is kept for as long as its sample lives, so that the next backend does not pay for it again.
_TRUTHS: WeakKeyDictionary[Sample, dict[tuple[Op, Arithmetic], Truth]] = WeakKeyDictionary()
# A definition raises one of these on arguments that it does not know.
_MISREAD = (ArithmeticError, AssertionError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError)
SHARES_NOTHING = Answer(values=[])  # stands for a CPU that is right, or that cannot be asked


class Reference:
    """With no CPU to ask, only a definition gives a truth, and no fault is inherited."""

    def truth(self, call: Call) -> Truth:
        return expect(call.op, call.sample, call.arithmetic) if call.op.truth else NoAnswer.UNDEFINED

    def truth_of_unusual(self, call: Call) -> Truth:
        """The truth of a call that the catalogue did not draw, whose arguments the definition may not know."""
        try:
            return self.truth(call)
        except _MISREAD:
            return NoAnswer.UNDEFINED

    def answers(self, records: Sequence[Record], mode: str) -> list[list[Answer]]:
        """For each of one op's records, the answers of the CPU from which a device may have inherited a fault."""
        return [[SHARES_NOTHING] for _ in records]


class LiveCpu(Reference):
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

    def truth(self, call: Call) -> Truth:
        """The definition's, or else that of the CPU in float64. The CPU also decides what is invalid."""
        op, sample, arithmetic, _ = call

        def oracle(samples: Sequence[Sample]) -> list[list[np.ndarray] | None]:
            in_its_place = replace(op, run=op.reference) if op.reference else op
            return [answer.values for answer in self._ask(in_its_place, samples, "eager", is_truth=True)]

        known, key = _TRUTHS.setdefault(sample, {}), (op, arithmetic)
        if key not in known:
            known[key] = self._refusal(call) if sample.style == INVALID else expect(op, sample, arithmetic, oracle)
        return known[key]

    def answers(self, records: Sequence[Record], mode: str) -> list[list[Answer]]:
        """The CPU's half-precision kernel may make the device's mistake, but round it in its own way.

        So where that kernel is wrong, the answer from float32 follows its own.
        """
        nearest = dict(zip(records, self.nearest(records, mode), strict=True))
        halves = [record for record in records if record.sample.dtype in HALVES and nearest[record].values]
        wrong = [record for record in halves if not is_right(record, nearest[record])]
        widened = dict(zip(wrong, self.from_float32(wrong, mode), strict=True))
        return [[nearest[record], *([widened[record]] if record in widened else [])] for record in records]

    def nearest(self, records: Sequence[Record], mode: str) -> list[Answer]:
        """The CPU's answers to one op's calls, from float32 if it lacks their dtype.

        In a graph, the CPU may show that it lacks a dtype by any exception, or by aborting.
        """

        def lacks_dtype(record: Record, cpu: Answer) -> bool:
            ended_otherwise = mode != "eager" and not (cpu.values or fail_alike(cpu, record.answer))
            return record.sample.dtype in HALVES and (bool(cpu.unsupported) or ended_otherwise)

        samples = [record.sample for record in records]
        answers = dict(zip(records, self._ask(records[0].call.op, samples, mode), strict=True)) if records else {}
        lacking = [record for record, cpu in answers.items() if lacks_dtype(record, cpu)]
        answers.update(zip(lacking, self.from_float32(lacking, mode), strict=True))
        return list(answers.values())

    def from_float32(self, records: Sequence[Record], mode: str) -> list[Answer]:
        """The CPU's float32 answers to one op's half-precision calls, rounded to the calls' dtype."""
        samples = [in_float32(record.sample) for record in records]
        answers = self._ask(records[0].call.op, samples, mode) if records else []
        return [
            replace(answer, values=answer.values and _narrowed(answer.values, record))
            for record, answer in zip(records, answers, strict=True)
        ]

    def _refusal(self, call: Call) -> NoAnswer:
        (cpu,) = self._ask(call.op, [call.sample], "eager")
        if not cpu.raised:  # it may have left its memory
            self._pool.reference().close()
        return NoAnswer.INVALID if refuses(cpu) else NoAnswer.REDUNDANT

    def _ask(self, op: Op, samples: Sequence[Sample], mode: str, is_truth: bool = False) -> list[Answer]:
        safe = [sample for sample in samples if not sample.not_on_cpu]
        reply = ask(self._pool.reference(), op, safe, mode)() if safe else Answers([], Placement())
        if is_truth and reply.custom:
            advice = "give it a NumPy definition, or a `reference` that is made of Paddle's own ops"
            raise UsageError(f"the custom op {reply.custom[0]} cannot be its own truth: {advice}")
        answers = iter(reply.answers)
        return [Answer(unsupported=sample.not_on_cpu) if sample.not_on_cpu else next(answers) for sample in samples]


def in_float32(sample: Sample) -> Sample:
    def widen(array: Array) -> Array:
        return replace(array, data=array.data.astype(np.float32)) if array.data.dtype.name == sample.dtype else array

    return sample.with_arrays(widen, upstream=sample.upstream and widen(sample.upstream))


def _narrowed(values: list[np.ndarray], record: Record) -> list[np.ndarray]:
    """Float32 results in the call's dtype, but for those that stay float32 beside it, as an optimizer's state does."""
    wide = {i for i, want in enumerate(record.expected) if want.dtype == "float32"}
    dtype = numpy_dtype(record.sample.dtype)
    with np.errstate(over="ignore"):
        return [got if got.dtype != np.float32 or i in wide else got.astype(dtype) for i, got in enumerate(values)]
