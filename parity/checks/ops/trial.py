"""What one check of an op has found so far, batch by batch, and the outcome that follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from parity.backends.base import Target
from parity.cases.op import Op
from parity.cases.samples import Array, Sample
from parity.checks.ops.answers import Answer, ask, fail_alike
from parity.checks.ops.expectation import Expect, NoAnswer, Truth, expect
from parity.checks.ops.findings import examine, inherits
from parity.judge.arithmetic import Arithmetic
from parity.judge.compare import Expected
from parity.judge.formats import numpy_dtype
from parity.known.entries import paddle_bugs
from parity.known.excuse import excuse
from parity.result import Mismatch, Outcome, Placement, Result, Verdict
from parity.runner.lab import Lab
from parity.vocabulary import HALVES

# For as long as a sample lives, so that the next backend does not pay for its truth again.
_EXPECTED: WeakKeyDictionary[Sample, dict[tuple[Op, Arithmetic], Truth]] = WeakKeyDictionary()


class Suspect(NamedTuple):
    sample: Sample
    wanted: list[Expected]
    answer: Answer
    found: list[Mismatch]


@dataclass
class Trial:
    op: Op
    target: Target
    lab: Lab
    kernels: Sequence[str]  # those under test
    arithmetic: Arithmetic
    placement: Placement = field(default_factory=Placement)
    judged: int = 0
    ratio: float = 0.0
    wrong: list[Suspect] = field(default_factory=list)
    inherited: list[Suspect] = field(default_factory=list)
    lacking: dict[str, str] = field(default_factory=dict)  # why, by sample
    conclusive: dict[str, bool] = field(default_factory=dict)  # by tensor

    def afresh(self) -> Trial:
        return Trial(self.op, self.target, self.lab, self.kernels, self.arithmetic)

    def add(self, batch: Sequence[Sample], repeats: int = 0, expect: Expect | None = None) -> None:
        wait = ask(self.lab.worker(self.target), self.op, batch, self.target.mode, repeats)
        expectations = list(map(expect or self.expect, batch))  # while the device works
        answers, placement = wait()
        self.placement |= placement
        examined = map(self._examine, batch, expectations, answers)
        if suspects := [each for each in examined if each]:
            self._blame(suspects)

    @property
    def tested(self) -> list[str]:
        """The kernels under test that were seen; or all that were, where Paddle took another way."""
        launched = [*self.placement.device, *self.placement.fallback]
        return [each for each in self.kernels if each in launched] or launched

    @property
    def fell_back(self) -> list[str]:
        return [each for each in self.tested if each not in self.placement.device]

    def outcome(self) -> Outcome:
        verdict, message = self._verdict()
        suspects = sorted(self.wrong, key=lambda each: bool(each.answer.crashed))
        suspects = self.inherited if verdict is Verdict.INHERITED else suspects
        mismatches = [mismatch for each in suspects for mismatch in each.found]
        details = {"api": self.op.api, "samples": self.judged}
        if suspects:
            message += f"{self.op.api}{suspects[0].sample}: {mismatches[0]}"
            details["calls"] = {each.sample.name: str(each.sample) for each in suspects}
        notes = []
        if self.arithmetic:
            details["arithmetic"] = str(self.arithmetic)
            notes.append(f"the budget allows for {self.arithmetic}")
        if self.judged and self.lacking:
            notes.append(f"not run: {', '.join(self.lacking)} ({next(iter(self.lacking.values()))})")
        kernel = [*self.fell_back, *self.tested, *self.kernels][0]
        ratio = self.ratio if self.judged else None
        outcome = Outcome(verdict, message, mismatches, ratio, self.placement, kernel, notes=notes, details=details)
        return replace(outcome, trial=self) if verdict.failed else outcome

    def _verdict(self) -> tuple[Verdict, str]:
        if self.wrong:
            return Verdict.CRASH if all(each.answer.crashed for each in self.wrong) else Verdict.FAIL, ""
        if not self.judged:
            return Verdict.UNSUPPORTED, next(iter(self.lacking.values()), "no sample has a defined answer")
        if not self.conclusive and self.inherited and all(each.answer.raised for each in self.inherited):
            return Verdict.UNSUPPORTED, f"refused, as on the CPU: {self.inherited[0].answer.raised}"
        if self.fell_back:
            return Verdict.FALLBACK, f"{', '.join(self.fell_back)} ran on the CPU"
        if self.inherited:
            return Verdict.INHERITED, "Paddle's CPU kernel is wrong in the same way: "
        if not self.tested:
            return Verdict.INCONCLUSIVE, "no kernel was seen to run"
        if vague := [name for name, conclusive in self.conclusive.items() if not conclusive]:
            return Verdict.INCONCLUSIVE, f"the budget of {', '.join(vague)} would let zeros pass"
        return Verdict.PASS, ""

    def expect(self, sample: Sample) -> Truth:
        known, key = _EXPECTED.setdefault(sample, {}), (self.op, self.arithmetic)
        if key not in known:
            known[key] = expect(self.op, sample, self.arithmetic, self._oracle)
        return known[key]

    def _oracle(self, samples: Sequence[Sample]) -> list[list[np.ndarray] | None]:
        return [answer.values for answer in self._ask_cpu(samples, "eager")]

    def _ask_cpu(self, samples: Sequence[Sample], mode: str) -> list[Answer]:
        return ask(self.lab.reference(), self.op, samples, mode)()[0]

    def _examine(self, sample: Sample, wanted: Truth, answer: Answer) -> Suspect | None:
        if wanted is NoAnswer.REDUNDANT or answer.absent or (wanted is NoAnswer.UNDEFINED and not answer.crashed):
            return None
        if answer.lacking:
            self.lacking[sample.name] = answer.lacking
            return None
        self.judged += 1
        wanted = wanted if isinstance(wanted, list) else []
        if answer.values is None:
            note = answer.crashed or f"raised {answer.raised}"
            return Suspect(sample, wanted, answer, [Mismatch("call", sample=sample.name, note=note)])
        ratio, found = examine(self.op, sample, wanted, answer, self.arithmetic)
        self.ratio = max(self.ratio, ratio)
        for i, want in enumerate(wanted):
            if want.value.size and not self.conclusive.get(want.name):
                by_property = sample.upstream is None and self.op.is_free(i) and self.op.holds is not None
                self.conclusive[want.name] = by_property or want.conclusive
        return Suspect(sample, wanted, answer, found) if found else None

    def _blame(self, suspects: list[Suspect]) -> None:
        """Sort what is wrong into the device's own faults and those that it shares with the CPU."""
        is_the_cpu = self.target.backend.name == "cpu" and self.target.mode == "eager"
        on_cpu = [each.answer for each in suspects] if is_the_cpu else self.on_cpu(suspects)
        for suspect, cpu in zip(suspects, on_cpu, strict=True):
            if suspect.answer.raised and suspect.sample.empty and cpu.values is None:
                continue  # an API may refuse an empty tensor, if it says so
            (self.inherited if not is_the_cpu and self._shared(suspect, cpu) else self.wrong).append(suspect)

    def _shared(self, suspect: Suspect, cpu: Answer) -> bool:
        if inherits(self.op, *suspect, cpu, self.arithmetic) or self._left_unset(suspect):
            return True
        # The CPU's half-precision kernel may make the same mistake, but round it in its own way.
        if self.target.precision in HALVES and cpu.values and not self.is_right(suspect, cpu):
            return inherits(self.op, *suspect, self.on_cpu_in_float32([suspect])[0], self.arithmetic)
        return False

    def is_right(self, suspect: Suspect, answer: Answer) -> bool:
        """Of another answer to the suspect's sample."""
        sample, wanted = suspect.sample, suspect.wanted
        return answer.values is not None and not examine(self.op, sample, wanted, answer, self.arithmetic)[1]

    def _left_unset(self, suspect: Suspect) -> bool:
        """With an empty or a frozen input some CPU kernels read uninitialised memory, which cannot be compared."""
        if not (suspect.sample.empty or "frozen:" in suspect.sample.name) or suspect.answer.values is None:
            return False
        on_cpu = Result(
            Verdict.FAIL,
            mismatches=suspect.found,
            id="",
            kind="op",
            name=self.op.name,
            variant="" if suspect.sample.upstream is None else "grad",
            backend="cpu",
            mode="eager",
            precision=self.target.precision,
            paddle=self.lab.facts(self.target.backend).paddle_version,
        )
        return excuse(on_cpu, paddle_bugs()).verdict is Verdict.KNOWN

    @property
    def cpu_mode(self) -> str:
        """The CPU is asked in the same mode, unless it is itself under test."""
        return "eager" if self.target.backend.name == "cpu" else self.target.mode

    def on_cpu(self, suspects: list[Suspect]) -> list[Answer]:
        """In float32 where it lacks the dtype, which in a graph it may show by any exception, or by aborting."""
        answers = self._ask_cpu([each.sample for each in suspects], self.cpu_mode)

        def lacks(cpu: Answer, device: Answer) -> bool:
            return bool(cpu.lacking) or (self.cpu_mode != "eager" and not (cpu.values or fail_alike(cpu, device)))

        lacking = [i for i, each in enumerate(suspects) if lacks(answers[i], each.answer)]
        if lacking and self.target.precision in HALVES:
            for i, answer in zip(lacking, self.on_cpu_in_float32([suspects[i] for i in lacking]), strict=True):
                answers[i] = answer
        return answers

    def on_cpu_in_float32(self, suspects: list[Suspect]) -> list[Answer]:
        answers = self._ask_cpu([_in_float32(each.sample) for each in suspects], self.cpu_mode)
        return [
            replace(answer, values=answer.values and _narrowed(answer.values, each.wanted, self.target.precision))
            for each, answer in zip(suspects, answers, strict=True)
        ]


def _in_float32(sample: Sample) -> Sample:
    def widen(array: Array) -> Array:
        return replace(array, data=array.data.astype(np.float32)) if array.data.dtype.name == sample.dtype else array

    return sample.with_arrays(widen, upstream=sample.upstream and widen(sample.upstream))


def _narrowed(values: list[np.ndarray], wanted: list[Expected], dtype: str) -> list[np.ndarray]:
    """Float32 results in `dtype`, but for those that stay float32 beside it, as an optimizer's state does."""
    wide = {i for i, want in enumerate(wanted) if want.dtype == "float32"}
    with np.errstate(over="ignore"):
        return [x if x.dtype != np.float32 or i in wide else x.astype(numpy_dtype(dtype)) for i, x in enumerate(values)]
