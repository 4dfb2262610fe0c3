"""The check of one op, forward or gradient, on one target."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from parity.cases.generators import samples
from parity.cases.op import Op
from parity.cases.samples import Array, Sample
from parity.checks.base import Check
from parity.checks.ops.answers import Answer, ask
from parity.checks.ops.expectation import Redundant, Undefined, expect
from parity.checks.ops.findings import examine, inherits
from parity.judge.arithmetic import Arithmetic
from parity.judge.compare import Expected
from parity.judge.formats import numpy_dtype
from parity.result import Mismatch, Outcome, Placement, Verdict
from parity.runner.lab import Lab

REPEATS = {"quick": 20, "full": 150}  # a fault of one call in twenty survives 150 once in 2000
_BATCH_ELEMENTS = 1 << 21


@dataclass(frozen=True, kw_only=True)
class OpCheck(Check):
    """`variant` is "grad" for the gradients. `given` replaces the generated samples."""

    op: Op
    kind: str = "op"
    given: tuple[Sample, ...] | None = None

    @property
    def kernels(self) -> list[str]:
        return [kernel + "_grad" * (self.variant == "grad") for kernel in self.op.kernels]

    def samples(self, lab: Lab) -> Iterator[Sample]:
        if self.given is not None:
            return iter(self.given)
        settings, target = lab.settings, self.target
        return samples(self.op, target.precision, settings.level, settings.seed, self.variant == "grad", target.mode)

    def run(self, lab: Lab) -> Outcome:
        trial = Trial(self, lab)
        for index, batch in enumerate(_batches(self.samples(lab))):
            trial.add(batch, repeats=0 if index else REPEATS[lab.settings.level])
            if not trial.judged:
                break
        return trial.outcome()


@dataclass
class Trial:
    """What has been found so far, batch by batch."""

    check: OpCheck
    lab: Lab
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    placement: Placement = field(default_factory=Placement)
    judged: int = 0
    ratio: float = 0.0
    wrong: list[Mismatch] = field(default_factory=list)
    crashes: list[Mismatch] = field(default_factory=list)
    inherited: list[Mismatch] = field(default_factory=list)
    lacking: dict[str, str] = field(default_factory=dict)  # by sample
    conclusive: dict[str, bool] = field(default_factory=dict)  # by tensor
    calls: dict[str, str] = field(default_factory=dict)  # the arguments of each wrong sample

    def __post_init__(self) -> None:
        self.arithmetic = Arithmetic(tf32=self.check.target.backend.tf32)

    def add(self, batch: Sequence[Sample], repeats: int = 0) -> None:
        op, target = self.check.op, self.check.target
        wait = ask(self.lab.worker(target), op, batch, target.mode, repeats)
        expectations = [self._expect(sample) for sample in batch]  # while the device works
        answers, placement = wait()
        self.placement |= placement
        suspects = []
        for sample, wanted, answer in zip(batch, expectations, answers, strict=True):
            if found := self._examine(sample, wanted, answer):
                suspects.append((sample, wanted if isinstance(wanted, list) else [], answer, found))
        if suspects:
            self._blame(suspects)

    def outcome(self) -> Outcome:
        kernels, seen = self.check.kernels, self.placement
        launched = [*seen.device, *seen.fallback]
        tested = [each for each in kernels if each in launched] or launched
        fell_back = [each for each in tested if each not in seen.device]
        kernel = next(iter(tested), kernels[0])
        mismatches = self.wrong + self.crashes or self.inherited
        if self.wrong or self.crashes:
            verdict = Verdict.FAIL if self.wrong else Verdict.CRASH
            message = f"{self.check.op.api}{self.calls[mismatches[0].sample or '']}: {mismatches[0]}"
        elif not self.judged:
            verdict, message = Verdict.UNSUPPORTED, next(iter(self.lacking.values()), "it has no such samples")
        elif fell_back:
            verdict, message, kernel, mismatches = (
                Verdict.FALLBACK,
                f"{', '.join(fell_back)} ran on the CPU",
                fell_back[0],
                [],
            )
        elif self.inherited:
            verdict, message = Verdict.INHERITED, f"Paddle's CPU kernel is wrong in the same way: {mismatches[0]}"
        elif not launched:
            verdict, message = Verdict.INCONCLUSIVE, "no kernel was seen to run"
        elif vague := [name for name, conclusive in self.conclusive.items() if not conclusive]:
            verdict, message = Verdict.INCONCLUSIVE, f"the budget of {', '.join(vague)} would let zeros pass"
        else:
            verdict, message = Verdict.PASS, ""
        notes = [f"allowed for: {self.arithmetic}"] if str(self.arithmetic) else []
        if self.judged and self.lacking:
            notes.append(f"not run: {', '.join(self.lacking)} ({next(iter(self.lacking.values()))})")
        details = {"api": self.check.op.api, "samples": self.judged, **({"calls": self.calls} if self.calls else {})}
        ratio = self.ratio if self.judged else None
        return Outcome(verdict, message, mismatches, ratio, seen, kernel, notes=notes, details=details)

    def _expect(self, sample: Sample) -> list[Expected] | Exception:
        try:
            return expect(self.check.op, sample, self.arithmetic, self._oracle)
        except (Undefined, Redundant) as reason:
            return reason

    def _oracle(self, asked: Sequence[Sample]) -> list[list[np.ndarray] | None]:
        return [answer.values for answer in ask(self.lab.reference(), self.check.op, asked, "eager")()[0]]

    def _examine(self, sample: Sample, wanted: list[Expected] | Exception, answer: Answer) -> list[Mismatch]:
        if isinstance(wanted, Redundant) or answer.absent:
            return []
        if answer.lacking:
            self.lacking[sample.name] = answer.lacking
            return []
        if not answer.crashed and isinstance(wanted, Undefined):
            return []
        self.judged += 1
        if answer.values is None:
            return [Mismatch("call", sample=sample.name, note=answer.crashed or f"raised {answer.raised}")]
        assert isinstance(wanted, list)
        op = self.check.op
        ratio, found = examine(op, sample, wanted, answer, self.arithmetic)
        self.ratio = max(self.ratio, ratio)
        for i, want in enumerate(wanted):
            if want.value.size and not self.conclusive.get(want.name):
                by_property = sample.upstream is None and op.is_free(i) and op.holds is not None
                self.conclusive[want.name] = by_property or want.conclusive
        return found

    def _blame(self, suspects: list[tuple[Sample, list[Expected], Answer, list[Mismatch]]]) -> None:
        """Sort what is wrong into the device's own faults and those that it shares with the CPU."""
        op, target = self.check.op, self.check.target
        is_reference = target.backend.name == "cpu" and target.mode == "eager"
        on_cpu = (
            [answer for _, _, answer, _ in suspects] if is_reference else self._on_cpu([each[0] for each in suspects])
        )
        for (sample, wanted, answer, found), cpu in zip(suspects, on_cpu, strict=True):
            if answer.raised and sample.empty and cpu.values is None:
                continue  # an API may refuse an empty tensor, if it says so
            self.calls.update({each.sample or "": str(sample) for each in found})
            cpu_found = examine(op, sample, wanted, cpu, self.arithmetic)[1] if cpu.values is not None else []
            if not is_reference and inherits(wanted, answer, found, cpu, cpu_found):
                self.inherited += found
            else:
                (self.crashes if answer.crashed else self.wrong).extend(found)

    def _on_cpu(self, suspects: list[Sample]) -> list[Answer]:
        """In the same mode, unless this is the CPU; and in float32 where it lacks the dtype."""
        op, target = self.check.op, self.check.target
        mode = "eager" if target.backend.name == "cpu" else target.mode
        answers, _ = ask(self.lab.reference(), op, suspects, mode)()
        lacking = [i for i, answer in enumerate(answers) if answer.lacking]
        if lacking and target.precision in ("float16", "bfloat16"):
            dtype = numpy_dtype(target.precision)
            again, _ = ask(self.lab.reference(), op, [_in_float32(suspects[i]) for i in lacking], mode)()
            for i, answer in zip(lacking, again, strict=True):
                with np.errstate(over="ignore"):
                    values = answer.values and [x.astype(dtype) if x.dtype == np.float32 else x for x in answer.values]
                answers[i] = replace(answer, values=values)
        return answers


def _in_float32(sample: Sample) -> Sample:
    def widen(array: Array) -> Array:
        return replace(array, data=array.data.astype(np.float32)) if array.data.dtype.name == sample.dtype else array

    return sample.with_arrays(widen, upstream=sample.upstream and widen(sample.upstream))


def _batches(drawn: Iterable[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    elements = 0
    for sample in drawn:
        size = sum(each.data.size for each in sample.arrays)
        if batch and elements + size > _BATCH_ELEMENTS:
            yield batch
            batch, elements = [], 0
        batch.append(sample)
        elements += size
    if batch:
        yield batch
