"""Judging each op of a model where it ran, on the values that it really got.

A budget for a whole model widens with its depth. A budget for one op does not, and no op is blamed for an error that it
was handed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from parity.backends.base import Backend, Target
from parity.calls.comparison import examine
from parity.cases.kernels import main_launch, op_of, sample_of
from parity.cases.op import Op
from parity.cases.samples import Sample
from parity.checks.ops.trial import Suspect, Trial, arithmetic_of
from parity.judge.compare import Expected
from parity.protocol import Answer, Launch, Observation, Placement, Tally
from parity.result import Failure, Mismatch
from parity.runner.lab import Lab

_MISREAD = (ArithmeticError, AssertionError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError)
_MOST_KEPT = 4  # wrong calls of one kernel
_NO_TRUTH = "neither a definition nor the CPU in float64 gives a truth for its arguments"


class WrongCall(NamedTuple):
    """A call that the device got wrong. It is the trial's one wrong sample."""

    seen: Observation
    trial: Trial

    @property
    def kernel(self) -> str:
        return main_launch(self.seen).kernel

    @property
    def mismatches(self) -> list[Mismatch]:
        suspect = [*self.trial.wrong, *self.trial.inherited][0]
        return [replace(each, step=self.seen.site.step, kernel=self.kernel) for each in suspect.mismatches]


class _Examined(NamedTuple):
    trial: Trial
    suspect: Suspect  # it has no mismatches if the call was right
    ratio: float


@dataclass
class KernelScore:
    """The counts for one kernel in one dtype, on the device or off it."""

    seen: int = 0
    judged: int = 0
    right: int = 0
    by_the_cpu: int = 0  # observations whose truth came from no definition
    ratio: float = 0.0
    conclusive: bool = False  # whether a wrong answer would ever have failed
    unjudged_because: str = ""
    fell_back: bool = False  # it ran on the CPU because the device has no such kernel
    raised: Mismatch | None = None  # its exception in a backward pass
    wrong: list[WrongCall] = field(default_factory=list)
    inherited: list[WrongCall] = field(default_factory=list)


class Audit:
    """Judges observed calls. It keeps only a few wrong calls for each kernel, so its memory does not grow."""

    def __init__(self, lab: Lab, backend: Backend) -> None:
        self._lab, self._backend = lab, backend
        self.scores: dict[Launch, KernelScore] = defaultdict(KernelScore)
        self.wrong: list[WrongCall] = []  # in the order of running
        self.first_overflow: tuple[Observation, bool] | None = None  # and whether it was right
        self.steps: list[int] = []
        self.graphs, self.loss_scaled = Counter[str](), False

    def add(self, entries: Iterable[Observation | Tally]) -> None:
        for entry in entries:
            if isinstance(entry, Observation):
                self._judge(entry)
            else:
                self._count(entry)

    @property
    def on_device(self) -> dict[Launch, KernelScore]:
        """The floating-point kernels that the device ran."""
        return {each: score for each, score in self.scores.items() if each.on_device and "float" in each.dtype}

    @property
    def placement(self) -> Placement:
        return Placement.of(self.scores)

    def coverage(self) -> dict[str, int]:
        """How many of the floating-point launches and kernels on the device were judged."""
        counts = Counter[str]()
        for score in self.on_device.values():
            seen = max(score.seen, score.judged)
            counts.update(launches=seen, judged=score.judged, kernels=1, kernels_judged=int(score.judged > 0))
            counts.update(of_judged_kernels=seen if score.judged else 0)
        return {name: counts[name] for name in ("launches", "judged", "of_judged_kernels", "kernels", "kernels_judged")}

    def unjudged(self) -> dict[str, str]:
        """For each kernel of which no launch was judged, the reason."""
        left = ((launch, score) for launch, score in self.on_device.items() if not score.judged)
        return {
            x.kernel: score.unjudged_because or "it was launched outside any call that can be seen" for x, score in left
        }

    def _count(self, tally: Tally) -> None:
        for launch, count in (each for each in tally.launches if not each[0].kernel.startswith("empty")):
            score = self.scores[launch]
            score.seen += count
            score.unjudged_because = score.unjudged_because or tally.skipped.get(launch.kernel, "")
            score.fell_back |= launch.kernel in tally.fell_back and not launch.on_device
            if error := tally.raised.get(launch.kernel):
                note = f"raised {error}"
                score.raised = Mismatch("", step=tally.step, note=note, failure=Failure.EXCEPTION, kernel=launch.kernel)
        self.steps.append(tally.step)
        self.graphs.update(tally.graphs)
        self.loss_scaled |= tally.loss_scaled

    def _judge(self, seen: Observation) -> None:
        score, sample = self.scores[main_launch(seen)], sample_of(seen)
        examined = self._refused(seen, sample) if seen.raised else self._examined(seen, sample)
        if seen.overflowed and not self.first_overflow:
            is_honest = bool(examined and not examined.suspect.mismatches)
            self.first_overflow = replace(seen, arrays=[], values=[], upstream=None), is_honest
        if examined is None:
            score.unjudged_because = _NO_TRUTH
            return
        trial, suspect, ratio = examined
        score.ratio, score.by_the_cpu = max(score.ratio, ratio), score.by_the_cpu + (trial.op.truth is None)
        conclusive = any(each.conclusive for each in suspect.wanted)
        for part in (self.scores[launch] for launch in seen.launches):
            part.judged += not seen.repeats_launch
            part.right += not suspect.mismatches
            part.conclusive |= conclusive
        if not suspect.mismatches or len(score.wrong) >= _MOST_KEPT:
            return
        if seen.repeatable and trial.is_shared(suspect, trial.on_cpu([suspect])[0]):
            score.inherited = score.inherited or [WrongCall(seen, replace(trial, inherited=[suspect]))]
        else:
            score.wrong.append(WrongCall(seen, replace(trial, wrong=[suspect])))
            self.wrong.append(score.wrong[-1])

    def _examined(self, seen: Observation, sample: Sample) -> _Examined | None:
        """A definition that gives another shape than the device may have misread the arguments, so the CPU is asked."""
        defined, answer, examined = op_of(seen), Answer(seen.values, seen.changed), None
        can_ask_cpu = defined.truth and seen.repeatable
        for op in [defined, op_of(seen, by_definition=False)] if can_ask_cpu else [defined]:
            trial = self._trial(seen, op, sample.dtype)
            if wanted := _truth(trial, sample):
                ratio, mismatches = examine(op, sample, wanted, answer, trial.arithmetic)
                examined = _Examined(trial, Suspect(sample, wanted, answer, mismatches), ratio)
                if not any(each.failure in (Failure.SHAPE, Failure.DTYPE) for each in mismatches):
                    break
        return examined

    def _refused(self, seen: Observation, sample: Sample) -> _Examined | None:
        """Examine a call that raised. If the CPU raises too, the mistake is the script's, and None is returned."""
        trial = self._trial(seen, op_of(seen, by_definition=False), sample.dtype)
        raised = Mismatch("call", sample=sample.name, note=f"raised {seen.raised}", failure=Failure.EXCEPTION)
        suspect = Suspect(sample, [], Answer(raised=seen.raised, kernel=main_launch(seen).kernel), [raised])
        return _Examined(trial, suspect, 0.0) if trial.on_cpu([suspect])[0].values is not None else None

    def _trial(self, seen: Observation, op: Op, dtype: str) -> Trial:
        target, placement = Target(self._backend, "eager", dtype), Placement.of(seen.launches)
        arithmetic = arithmetic_of([*op.kernels, *placement.launched], target, self._lab.settings)
        return Trial(op, target, self._lab, [main_launch(seen).kernel], arithmetic, False, placement)


def _truth(trial: Trial, sample: Sample) -> list[Expected]:
    """The expected tensors, or none if there is no truth. A definition raises on arguments that it does not know."""
    try:
        wanted = trial.expect(sample)
    except _MISREAD:
        return []
    return wanted if isinstance(wanted, list) else []
