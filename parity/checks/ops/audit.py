"""Judging each op of a model where it ran, on the values that it really got.

A budget for a whole model widens with its depth. A budget for one op does not, and no op is blamed for an error that it
was handed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from parity.backends.base import Backend, Target
from parity.calls.judge import judge
from parity.calls.record import Call, Reason, Record, Status
from parity.calls.reference import LiveCpu
from parity.calls.summary import Summary
from parity.calls.truth import NoAnswer
from parity.cases.kernels import main_launch, op_of, sample_of
from parity.cases.samples import Sample
from parity.checks.launch_count import LaunchCount
from parity.checks.ops.trial import Trial, arithmetic_of
from parity.protocol.devices import Launch, Placement
from parity.protocol.ops import Answer
from parity.protocol.recording import Observation, Tally
from parity.result import Failure, Mismatch
from parity.runner.pool import WorkerPool

_MOST_KEPT = 4  # wrong calls of one kernel, with their arrays
_NO_TRUTH = "neither a definition nor the CPU in float64 gives a truth for its arguments"


class WrongCall(NamedTuple):
    """A call that went wrong, for a diagnosis. Its record is the trial's one wrong sample."""

    seen: Observation
    trial: Trial

    @property
    def kernel(self) -> str:
        return main_launch(self.seen).kernel


@dataclass
class KernelScore:
    """What was seen of one kernel in one dtype, on the device or off it."""

    summary: Summary = field(default_factory=Summary)
    by_the_cpu: bool = False  # whether some truth came from no definition
    fell_back: bool = False  # it ran on the CPU because the device has no such kernel
    raised: Mismatch | None = None  # its exception in a backward pass
    wrong: list[WrongCall] = field(default_factory=list)
    inherited: list[WrongCall] = field(default_factory=list)


class Audit:
    """Has observed calls judged. It keeps only a few wrong calls for each kernel, so its memory does not grow."""

    def __init__(self, pool: WorkerPool, backend: Backend) -> None:
        self._pool, self._backend, self._reference = pool, backend, LiveCpu(pool)
        self.scores: dict[Launch, KernelScore] = defaultdict(KernelScore)
        self.count = LaunchCount()
        self.wrong: list[WrongCall] = []  # in the order of running
        self.first_overflow: tuple[Observation, bool] | None = None  # and whether it was right
        self.steps: list[int] = []
        self.graphs, self.loss_scaled, self.was_blind = Counter[str](), False, False

    def add(self, entries: Iterable[Observation | Tally], process: object = None) -> None:
        for entry in entries:
            if isinstance(entry, Observation):
                self._enter_call(entry, process)
            else:
                self._enter_tally(entry, process)

    @property
    def on_device(self) -> dict[Launch, KernelScore]:
        """The floating-point kernels that the device ran."""
        return {launch: score for launch, score in self.scores.items() if launch.on_device and "float" in launch.dtype}

    def coverage(self) -> dict[str, int]:
        """How many of the floating-point launches and kernels on the device were judged."""
        counts = Counter[str]()
        for launch in self.on_device:
            judged = self.count.judged[launch]
            launches = max(self.count.launched[launch], judged)
            counts.update(launches=launches, judged=judged, kernels=1, kernels_judged=int(judged > 0))
            counts.update(of_judged_kernels=launches if judged else 0)
        return {name: counts[name] for name in ("launches", "judged", "of_judged_kernels", "kernels", "kernels_judged")}

    def unjudged(self) -> dict[str, str]:
        """For each kernel with a gap, or with only launches that cannot matter, the reason."""
        harmless = {launch: why for launch, why in self.count.harmless.items() if not self.count.judged[launch]}
        return {launch.kernel: why for launch, why in (harmless | self.count.reasons).items() if launch.on_device}

    def _enter_tally(self, tally: Tally, process: object) -> None:
        self.count.close_step(tally, process)
        for launch in (launch for launch, _ in tally.launches if not launch.kernel.startswith("empty")):
            score = self.scores[launch]
            score.fell_back |= launch.kernel in tally.fell_back and not launch.on_device
            if error := tally.raised.get(launch.kernel):
                note = f"raised {error}"
                score.raised = Mismatch("", step=tally.step, note=note, failure=Failure.EXCEPTION, kernel=launch.kernel)
        self.steps += [] if tally.one_call or tally.step in self.steps else [tally.step]
        self.graphs.update(tally.graphs)
        self.loss_scaled |= tally.loss_scaled
        self.was_blind |= tally.blind

    def _enter_call(self, seen: Observation, process: object) -> None:
        main, record = main_launch(seen), self._record_of(seen)
        if seen.overflowed and not self.first_overflow:
            self.first_overflow = replace(seen, arrays=[], values=[], upstream=None), record.status is Status.RIGHT
        self.count.claim([] if seen.repeats_launch else seen.launches, process, was_judged=not record.reason)
        if record.reason is Reason.NO_TRUTH:
            self.count.add_gap(main, _NO_TRUTH)
        located = [replace(mismatch, step=seen.site.step, kernel=main.kernel) for mismatch in record.mismatches]
        if record.status is Status.INHERITED and any(np.isnan(array.data).any() for array in record.sample.arrays):
            # The model's numbers were lost before this call, and the fix lies where the NaN was made.
            located = [replace(mismatch, slight=True) for mismatch in located]
        # A right result vouches for every kernel of the call, and a wrong one is laid to the main one.
        for launch in dict.fromkeys(seen.launches if record.status is Status.RIGHT else [main]):
            self.scores[launch].summary.add(replace(record, mismatches=located))
        score = self.scores[main]
        score.by_the_cpu |= not record.reason and record.call.op.truth is None
        kept = {Status.WRONG: score.wrong, Status.INHERITED: score.inherited}.get(record.status)
        if kept is not None and len(kept) < _MOST_KEPT:
            kept.append(WrongCall(seen, self._trial_of(seen, record)))
            self.wrong += kept[-1:] if record.status is Status.WRONG else []

    def _record_of(self, seen: Observation) -> Record:
        record, main = self._of_exception(seen) if seen.raised else self._of_values(seen), main_launch(seen)
        if record.status is not Status.WRONG:
            return record
        (cpu,) = self._reference.answers([record], "eager") if seen.repeatable else ([],)
        return judge(record.call, record.truth, record.answer, cpu, None if main.on_device else main.kernel)

    def _of_values(self, seen: Observation) -> Record:
        """A definition that gives another shape than the device may have misread the arguments, so the CPU is asked."""
        sample, answer = sample_of(seen), Answer(seen.values, seen.changed)
        call = self._call(seen, sample, by_definition=True)
        record = judge(call, self._reference.truth_of_unusual(call), answer)
        misfits = any(mismatch.failure in (Failure.SHAPE, Failure.DTYPE) for mismatch in record.mismatches)
        if (record.reason or misfits) and call.op.truth and seen.repeatable:
            call = self._call(seen, sample, by_definition=False)
            if isinstance(truth := self._reference.truth_of_unusual(call), list):
                return judge(call, truth, answer)
        if record.reason is Reason.NO_TRUTH and seen.repeatable:
            # On large inputs an honest kernel may stray from the CPU. So only agreeing with it counts.
            call = call._replace(op=replace(call.op, unbounded=True))
            unbounded = judge(call, self._reference.truth_of_unusual(call), answer)
            return unbounded if unbounded.status is Status.RIGHT else record
        return record

    def _of_exception(self, seen: Observation) -> Record:
        """If the CPU raises too, the mistake is the script's."""
        call = self._call(seen, sample_of(seen), by_definition=False)
        answer = Answer(raised=seen.raised, kernel=main_launch(seen).kernel)
        (cpu,) = self._reference.nearest([Record(call, [], answer)], "eager")
        no_answer = NoAnswer.UNDEFINED if cpu.unsupported else NoAnswer.REDUNDANT
        return judge(call, no_answer if cpu.values is None else [], answer)

    def _call(self, seen: Observation, sample: Sample, by_definition: bool) -> Call:
        op, target = op_of(seen, by_definition), Target(self._backend, "eager", sample.dtype)
        kernels = [*op.kernels, *(launch.kernel for launch in seen.launches)]
        return Call(op, sample, arithmetic_of(kernels, target, self._pool.settings))

    def _trial_of(self, seen: Observation, record: Record) -> Trial:
        op, sample, arithmetic, _ = record.call
        target, kernels = Target(self._backend, "eager", sample.dtype), [main_launch(seen).kernel]
        placement = Placement.from_launches(seen.launches)
        return Trial(op, target, self._pool, self._reference, kernels, arithmetic, False, placement, wrong=[record])
