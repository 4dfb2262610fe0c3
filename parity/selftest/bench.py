"""One op check's samples, with their truths and references computed once, for any number of implementations."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.backends.sim.build import LIBRARY
from parity.calls.answers import ask
from parity.calls.judge import judge
from parity.calls.record import Record
from parity.calls.reference import LiveCpu
from parity.cases.samples import Array, Sample
from parity.checks.ops.check import OpCheck, batches
from parity.checks.ops.trial import Trial
from parity.judge.compare import Expected
from parity.protocol.devices import Placement
from parity.protocol.ops import Answer, Answers
from parity.result import Mismatch, Subject
from parity.runner.pool import WorkerPool
from parity.selftest.peers import PEERS, accepts
from parity.selftest.scores import OURS, Honest
from parity.verdict.decide import decide

# Smaller than a check's own batches, so that a fault which every rule has caught costs no more.
_BATCH_SAMPLES, _BATCH_ELEMENTS = 64, 1 << 18


def subject_of(check: OpCheck, backend: str) -> Subject:
    return Subject(check.name, "op", check.variant, backend, "eager", check.target.precision, paddle="")


@dataclass
class Batch:
    bench: Bench
    samples: list[Sample]
    repeats: int

    def on_sim(self, faults: str) -> Answers:
        check = self.bench.check
        # A sample that crashes with nothing planted would take the fault with it.
        alive = [i for i in range(len(self.samples)) if not (faults and self.plain.answers[i].crashed)]
        worker = self.bench.pool.worker(check.target)
        worker.call("parity.worker.planting:plant", library=LIBRARY, faults=faults)
        if not faults:
            return ask(worker, check.op, self.samples, "eager", self.repeats)()
        answers = dict(enumerate(self.plain.answers))
        if alive:
            reply = ask(worker, check.op, [self.samples[i] for i in alive], "eager", self.repeats)()
            # A crash takes the planted fault with it, so no sample alone can show that crash again.
            answers.update(dict.fromkeys(alive, reply.crash) if reply.crash else zip(alive, reply.answers, strict=True))
        return Answers(list(answers.values()), self.plain.placement)

    @cached_property
    def plain(self) -> Answers:
        return self.on_sim("")

    @cached_property
    def on_cpu(self) -> list[Answer]:
        return self.bench.on_cpu(self.samples)

    @cached_property
    def in_float64(self) -> list[Answer]:
        return self.bench.on_cpu([_in_float64(sample) for sample in self.samples])

    def fails(self, rule: str, index: int, answer: Answer) -> bool:
        """A peer is given all that the harness sees: exceptions, changed inputs and repeated calls."""
        if rule == OURS:
            (trial := self.bench.trial()).take([self.samples[index]], [answer])
            return bool(trial.faults())
        reference = self.on_cpu[index].values
        if answer.values is None or reference is None:
            return reference is not None and bool(answer.raised or answer.crashed)
        if len(answer.values) != len(reference) or (answer.changed and not self.bench.check.op.mutates):
            return True

        def exact(output: int) -> Callable[[], np.ndarray | None]:
            return lambda: (values := self.in_float64[index].values) and values[output]  # type: ignore[return-value]

        runs = (answer.values, *answer.other_values)
        return not all(accepts(rule, got, reference[i], exact(i)) for run in runs for i, got in enumerate(run))


class Bench:
    """Samples are drawn, run and judged only as far as some question needs."""

    def __init__(self, check: OpCheck, pool: WorkerPool, level: str) -> None:
        self.check, self.pool, self.level = check, pool, level
        settings = replace(pool.settings, level=level, ops=())  # a run that names no op repeats the least
        shared = (sample for sample in check.samples(settings) if not sample.not_on_cpu)
        groups = batches(shared, _BATCH_ELEMENTS, _BATCH_SAMPLES)  # every peer needs the CPU's answer
        drawn = (Batch(self, group, 0 if i else check.repeats_at(settings)) for i, group in enumerate(groups))
        self._batches: Iterator[Batch] = drawn

    def batches(self) -> Iterator[Batch]:
        self._batches, from_the_start = itertools.tee(self._batches)
        return from_the_start

    def trial(self) -> Trial:
        return self.check.trial(self.pool)

    def record(self, sample: Sample, answer: Answer) -> Record:
        """The product's own judgement of an answer, no matter whose fault it is."""
        trial = self.trial()
        return judge(trial.call(sample), trial.expect(sample), answer)

    def on_cpu(self, samples: Sequence[Sample]) -> list[Answer]:
        return LiveCpu(self.pool).nearest([self.record(sample, Answer()) for sample in samples], "eager")

    @cached_property
    def baseline(self) -> Trial:
        """The trial of the device with nothing planted."""
        trial = self.trial()
        for batch in self.batches():
            trial.placement |= batch.plain.placement
            trial.take(batch.samples, batch.plain.answers)
        return trial

    def catch(self, faults: str, rules: Collection[str]) -> tuple[bool, dict[str, Sample]]:
        """Whether the faults change any answer, and for each rule a sample that it fails only with them."""
        changed, caught = False, dict[str, Sample]()
        for batch in self.batches() if rules else ():
            answers = zip(batch.samples, batch.plain.answers, batch.on_sim(faults).answers, strict=True)
            for index, (sample, plain, answer) in enumerate(answers):
                # Some results of an empty input are uninitialised, and differ by themselves.
                if _same(answer, plain) or (sample.empty and self.record(sample, plain).mismatches):
                    continue
                changed = True
                for rule in set(rules) - set(caught):
                    if batch.fails(rule, index, answer) and not batch.fails(rule, index, plain):
                        caught[rule] = sample
                if len(caught) == len(rules):
                    return changed, caught
        return changed, caught

    def score(self, row: Honest, answers_to: Callable[[Batch], Sequence[Answer]] | None = None) -> Honest:
        """Count each rule's false alarms on an honest implementation: by default, the plain device."""
        trial, alarms = self.trial() if answers_to else self.baseline, Counter[str]()
        if answers_to:  # where they ran is not in question
            trial.placement = Placement({trial.kernels[0]: [trial.target.precision]})
        for batch in self.batches():
            answers = answers_to(batch) if answers_to else batch.plain.answers
            if answers_to:
                trial.take(batch.samples, answers)
            for index, answer in enumerate(answers):
                alarms.update(self._peer_alarms(batch, index, answer))
        row.samples, row.verdict = (
            trial.summary.judged,
            decide(subject_of(self.check, "sim"), trial.evidence()).verdict.value,
        )
        row.messages = [_joined(fault.mismatches) for fault in trial.faults()]
        row.alarms = {OURS: len(row.messages), **alarms}
        return row

    def _peer_alarms(self, batch: Batch, index: int, answer: Answer) -> Collection[str]:
        """A peer answers neither for a reference that is wrong, nor for elements that have no agreed value."""
        sample, cpu = batch.samples[index], batch.on_cpu[index]
        expected = self.trial().expect(sample)
        if not isinstance(expected, list) or answer.values is None or cpu.values is None or _same(answer, cpu):
            return ()
        if len(expected) == len(answer.values) == len(cpu.values):
            answer = replace(answer, values=list(map(_where_agreed, expected, answer.values, cpu.values)))
        alarms = [rule for rule in PEERS if batch.fails(rule, index, answer)]
        return () if not alarms or self.record(sample, cpu).mismatches else alarms


def _where_agreed(want: Expected, got: np.ndarray, cpu: np.ndarray) -> np.ndarray:
    if want.budget is None or not got.shape == cpu.shape == want.budget.shape or got.dtype != cpu.dtype:
        return got
    return np.where(np.isinf(want.budget), cpu, got)


def _joined(mismatches: Sequence[Mismatch]) -> str:
    return "; ".join(map(str, mismatches))


def _same(a: Answer, b: Answer) -> bool:
    """Bit for bit, but one NaN is as good as another."""
    if a.values is None or b.values is None:
        return a.values is b.values
    if a.changed != b.changed or len(a.other_values) != len(b.other_values) or len(a.values) != len(b.values):
        return False
    return all(map(_identical, a.values, b.values))


def _identical(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return a.tobytes() == b.tobytes() or (np.array_equal(a != a, b != b) and a[a == a].tobytes() == b[b == b].tobytes())


def _in_float64(sample: Sample) -> Sample:
    def widen(array: Array) -> Array:
        return array if array.data.dtype.kind in "biuc" else replace(array, data=array.data.astype(np.float64))

    return sample.with_arrays(widen, upstream=sample.upstream and widen(sample.upstream))
