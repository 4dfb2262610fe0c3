"""Judging each op of a model where it ran, on the values that it really got.

A budget for a whole model widens with its depth. A budget for one op does not, and no op is blamed for an error that it
was handed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from parity.backends.base import Backend, Target
from parity.cases.kernels import main_launch, op_of, sample_of
from parity.cases.op import Op
from parity.cases.samples import Sample
from parity.checks.ops.findings import examine
from parity.checks.ops.trial import Suspect, Trial, arithmetic_of
from parity.judge.compare import Expected
from parity.protocol import RECORDABLE, Answer, Launch, Observation, Placement, Tally
from parity.result import Failure, Mismatch
from parity.runner.lab import Lab

_MISREAD = (ArithmeticError, AssertionError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError)
_MOST_KEPT = 4  # wrong calls of one kernel
_NO_TRUTH = "neither a definition nor the CPU in float64 gives a truth for its arguments"


class Wrong(NamedTuple):
    """A call that the device got wrong. It is the trial's one wrong sample."""

    seen: Observation
    trial: Trial

    @property
    def kernel(self) -> str:
        return main_launch(self.seen).kernel

    @property
    def mismatches(self) -> list[Mismatch]:
        suspect = [*self.trial.wrong, *self.trial.inherited][0]
        return [replace(each, step=self.seen.site.step, kernel=self.kernel) for each in suspect.found]


@dataclass
class Score:
    """Of one kernel in one dtype, on the device or off it."""

    seen: int = 0
    judged: int = 0
    right: int = 0
    ratio: float = 0.0
    conclusive: bool = False  # whether a wrong answer would ever have failed
    unjudged_because: str = ""
    wrong: list[Wrong] = field(default_factory=list)
    inherited: list[Wrong] = field(default_factory=list)


class Audit:
    """It keeps a few wrong calls for each kernel and nothing of the right ones, so its memory does not grow."""

    def __init__(self, lab: Lab, backend: Backend) -> None:
        self._lab, self._backend = lab, backend
        self.scores: dict[Launch, Score] = defaultdict(Score)
        self.wrong: list[Wrong] = []  # in the order of running
        self.first_overflow: tuple[Observation, bool] | None = None  # and whether it was right
        self.steps: list[int] = []
        self.graphs, self.loss_scaled = Counter[str](), False

    def add(self, entries: Iterable[Observation | Tally]) -> None:
        for entry in entries:
            self._judge(entry) if isinstance(entry, Observation) else self._count(entry)

    @property
    def on_device(self) -> dict[Launch, Score]:
        """The floating-point kernels that the device ran."""
        return {each: score for each, score in self.scores.items() if each.on_device and "float" in each.dtype}

    @property
    def placement(self) -> Placement:
        return Placement.of(self.scores)

    def coverage(self) -> dict[str, int]:
        """Of floating-point launches on the device."""
        counts = Counter[str]()
        for score in self.on_device.values():
            seen = max(score.seen, score.judged)
            counts.update(launches=seen, judged=score.judged, kernels=1, kernels_judged=bool(score.judged))
            counts.update(of_judged_kernels=seen * bool(score.judged))
        return {name: counts[name] for name in ("launches", "judged", "of_judged_kernels", "kernels", "kernels_judged")}

    def unjudged(self) -> dict[str, str]:
        """Why no launch of a kernel was judged."""
        left = ((launch, score) for launch, score in self.on_device.items() if not score.judged)
        return {
            x.kernel: score.unjudged_because or "it was launched outside any call that can be seen" for x, score in left
        }

    def _count(self, tally: Tally) -> None:
        for launch, count in (each for each in tally.launches if not each[0].kernel.startswith("empty")):
            score = self.scores[launch]
            score.seen += count
            score.unjudged_because = score.unjudged_because or tally.skipped.get(launch.kernel, "")
        self.steps.append(tally.step)
        self.graphs.update(tally.graphs)
        self.loss_scaled |= tally.loss_scaled

    def _judge(self, seen: Observation) -> None:
        score = self.scores[main_launch(seen)]
        trial, suspect = self._examined(seen, score)
        if seen.overflowed and not self.first_overflow:
            self.first_overflow = (
                replace(seen, arrays=[], values=[], upstream=None),
                bool(suspect and not suspect.found),
            )
        if suspect is None:
            score.unjudged_because = _NO_TRUTH
            return
        for launch in () if seen.repeats_launch else seen.launches:
            self.scores[launch].judged += 1
        conclusive = any(each.conclusive for each in suspect.wanted)
        for launch in seen.launches:
            self.scores[launch].conclusive |= conclusive
            self.scores[launch].right += not suspect.found
        if not suspect.found or len(score.wrong) >= _MOST_KEPT:
            return
        if "kept" not in seen.arguments[1] and trial.is_shared(suspect, trial.on_cpu([suspect])[0]):
            score.inherited = score.inherited or [Wrong(seen, replace(trial, inherited=[suspect]))]
        else:
            score.wrong.append(Wrong(seen, replace(trial, wrong=[suspect])))
            self.wrong.append(score.wrong[-1])

    def _examined(self, seen: Observation, score: Score) -> tuple[Trial, Suspect | None]:
        """The suspect has no mismatches if the call was right. There is none if it has no truth."""
        sample = sample_of(seen)
        if seen.raised:
            note, answer = f"raised {seen.raised}", Answer(raised=seen.raised, kernel=main_launch(seen).kernel)
            raised = Mismatch("call", sample=sample.name, note=note, failure=Failure.EXCEPTION)
            return self._trial(seen, op_of(seen, by_definition=False), sample.dtype), Suspect(
                sample, [], answer, [raised]
            )
        answer, misshapen = Answer(seen.values, seen.changed), None
        for op in self._ops(seen):
            trial = self._trial(seen, op, sample.dtype)
            if wanted := _truth(trial, sample):
                ratio, found = examine(op, sample, wanted, answer, trial.arithmetic)
                misshapen = trial, Suspect(sample, wanted, answer, found)
                if not any(each.failure in (Failure.SHAPE, Failure.DTYPE) for each in found):
                    score.ratio = max(score.ratio, ratio)
                    break
        return misshapen or (trial, None)

    def _ops(self, seen: Observation) -> Iterator[Op]:
        """A definition that gives another shape than the device may have misread the arguments, so the CPU is asked."""
        op = op_of(seen)
        yield op
        if op.truth and RECORDABLE.fullmatch(seen.name) and "kept" not in seen.arguments[1]:
            yield op_of(seen, by_definition=False)

    def _trial(self, seen: Observation, op: Op, dtype: str) -> Trial:
        target, kernels = Target(self._backend, "eager", dtype), [main_launch(seen).kernel]
        arithmetic = arithmetic_of([*op.kernels, *(each.kernel for each in seen.launches)], target, self._lab.settings)
        return Trial(
            op, target, self._lab, kernels, arithmetic, must_launch=False, placement=Placement.of(seen.launches)
        )


def _truth(trial: Trial, sample: Sample) -> list[Expected]:
    try:
        wanted = trial.expect(sample)
    except _MISREAD:
        import os
        import traceback

        if os.environ.get("DBG"):
            traceback.print_exc(-3)
            print(sample)
        return []
    return wanted if isinstance(wanted, list) else []
