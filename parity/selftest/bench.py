"""One op check's samples, with their truths and references computed once, for any number of implementations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from parity.cases.samples import Array, Sample
from parity.checks.ops.answers import Answer, ask
from parity.checks.ops.check import REPEATS, OpCheck
from parity.checks.ops.trial import Suspect, Trial
from parity.judge.compare import Expected
from parity.known.entries import paddle_bugs
from parity.known.excuse import excuse
from parity.result import Mismatch, Placement, Result, Verdict
from parity.runner.lab import Lab
from parity.selftest.peers import PEERS, accepts
from parity.selftest.scores import OP_RULES, OURS, Honest

# Smaller than a check's own batches, so that a fault which every rule has caught costs no more.
_BATCH_SAMPLES, _BATCH_ELEMENTS = 64, 1 << 18


def failure(check: OpCheck, backend: str) -> Result:
    """To hold against a list of known failures."""
    where: dict[str, Any] = {"name": check.name, "variant": check.variant, "precision": check.target.precision}
    return Result(Verdict.FAIL, id="", kind="op", backend=backend, mode="eager", **where)


class Replay(Trial):
    """The product's own judge, given answers that were fetched already."""

    def take(self, samples: Sequence[Sample], answers: Sequence[Answer]) -> None:
        examined = map(self._examine, samples, map(self.expect, samples), answers)
        if suspects := [each for each in examined if each]:
            self._blame(suspects)

    def failures(self, check: OpCheck) -> list[Suspect]:
        """What is wrong, and not among the bugs of Paddle's own that the suite lists."""
        paddle = self.lab.facts(check.target.backend).paddle_version
        results = (replace(failure(check, "sim"), paddle=paddle, mismatches=each.found) for each in self.wrong)
        return [
            x for x, result in zip(self.wrong, results, strict=True) if excuse(result, paddle_bugs()).verdict.failed
        ]

    def wanted(self, sample: Sample) -> list[Expected] | None:
        wanted = self.expect(sample)
        return wanted if isinstance(wanted, list) else None

    def rejects(self, sample: Sample, answer: Answer) -> bool:
        """Whoever is to blame."""
        return self._examine(sample, self.expect(sample), answer) is not None

    def references(self, samples: list[Sample]) -> list[Answer]:
        return self.on_cpu([Suspect(each, self.wanted(each) or [], Answer(), []) for each in samples])


@dataclass
class Batch:
    bench: Bench
    samples: list[Sample]
    repeats: int

    def on_sim(self) -> tuple[list[Answer], Placement]:
        """With whatever is planted now."""
        check = self.bench.check
        return ask(self.bench.lab.worker(check.target), check.op, self.samples, "eager", self.repeats)()

    @cached_property
    def on_cpu(self) -> list[Answer]:
        return self.bench.judge().references(self.samples)

    @cached_property
    def in_float64(self) -> list[Answer]:
        return self.bench.judge().references([_in_float64(each) for each in self.samples])

    def peer_rejects(self, rule: str, index: int, answer: Answer) -> bool:
        """A peer is given all that the harness sees: exceptions, changed inputs and repeated calls."""
        reference = self.on_cpu[index].values
        if answer.values is None or reference is None:
            return reference is not None and bool(answer.raised or answer.crashed)
        if len(answer.values) != len(reference) or (answer.changed and not self.bench.check.op.mutates):
            return True

        def exact(output: int) -> Callable[[], np.ndarray | None]:
            return lambda: (values := self.in_float64[index].values) and values[output]  # type: ignore[return-value]

        runs = (answer.values, *answer.again)
        return not all(accepts(rule, got, reference[i], exact(i)) for run in runs for i, got in enumerate(run))


class Bench:
    """Made while nothing is planted: `plain` holds the honest device's answers, and `baseline` its trial."""

    def __init__(self, check: OpCheck, lab: Lab, level: str) -> None:
        self.check, self.lab, self.level = check, lab, level
        groups = _batches(check.samples(replace(lab.settings, level=level)))
        self.batches = [Batch(self, group, 0 if i else REPEATS[level]) for i, group in enumerate(groups)]
        self.baseline, self.plain = self.judge(), []
        for batch in self.batches:
            answers, placement = batch.on_sim()
            self.baseline.placement |= placement
            self.baseline.take(batch.samples, answers)
            self.plain.append(answers)

    def judge(self) -> Replay:
        check = self.check
        return Replay(check.op, check.target, self.lab, check.kernels, check.arithmetic(self.lab.settings))

    def catch(self) -> tuple[bool, list[str]]:
        """Whether the planted fault changes any answer, and which rules fail an answer that they pass without it."""
        changed, caught = False, set[str]()
        unset = {each.sample for each in self.baseline.inherited if each.sample.empty}  # these may be any memory
        rules = set(PEERS if self.baseline.failures(self.check) else OP_RULES)  # failing anyway is no catch
        for batch, plain in zip(self.batches, self.plain, strict=True):
            for index, (sample, answer) in enumerate(zip(batch.samples, batch.on_sim()[0], strict=True)):
                if sample in unset or _same(answer, plain[index]):
                    continue
                changed = True
                for rule in rules - caught:
                    if rule == OURS:
                        (trial := self.judge()).take([sample], [answer])
                        catches = bool(trial.failures(self.check))
                    else:
                        catches = batch.peer_rejects(rule, index, answer)
                        catches = catches and not batch.peer_rejects(rule, index, plain[index])
                    caught.update([rule] * catches)
                if caught == rules:
                    return True, sorted(caught)
        return changed, sorted(caught)

    def score(self, row: Honest, answers_to: Callable[[Batch], Sequence[Answer]] | None = None) -> Honest:
        """Count each rule's false alarms on an honest implementation: by default, the plain device."""
        trial = self.judge() if answers_to else self.baseline
        if answers_to:  # where they ran is not in question
            trial.placement = Placement.of({"device": {trial.kernels[0]: [trial.target.precision]}, "fallback": {}})
        alarms = Counter[str]()
        for batch, answers in zip(self.batches, self.plain, strict=True):
            if answers_to:
                trial.take(batch.samples, answers := answers_to(batch))
            for index, answer in enumerate(answers):
                alarms.update(self._peer_alarms(batch, index, answer))
        row.samples, row.verdict = trial.judged, trial.outcome().verdict.value
        row.messages = [_spelt(each.found) for each in trial.failures(self.check)]
        row.alarms = {OURS: len(row.messages), **alarms}
        return row

    def _peer_alarms(self, batch: Batch, index: int, answer: Answer) -> Collection[str]:
        """A peer answers neither for a reference that is wrong, nor for elements that have no agreed value."""
        sample, judge = batch.samples[index], self.judge()
        wanted, cpu = judge.wanted(sample), batch.on_cpu[index]
        if wanted is None or answer.values is None or cpu.values is None or _same(answer, cpu):
            return ()
        if len(wanted) == len(answer.values) == len(cpu.values):
            answer = replace(answer, values=list(map(_where_agreed, wanted, answer.values, cpu.values)))
        alarms = [rule for rule in PEERS if batch.peer_rejects(rule, index, answer)]
        return () if not alarms or judge.rejects(sample, cpu) else alarms


def _where_agreed(want: Expected, got: np.ndarray, cpu: np.ndarray) -> np.ndarray:
    if want.budget is None or not got.shape == cpu.shape == want.budget.shape or got.dtype != cpu.dtype:
        return got
    return np.where(np.isinf(want.budget), cpu, got)


def _spelt(found: Sequence[Mismatch]) -> str:
    return "; ".join(map(str, found))


def _same(a: Answer, b: Answer) -> bool:
    """Bit for bit, but one NaN is as good as another."""
    if a.values is None or b.values is None:
        return a.values is b.values
    if a.changed != b.changed or len(a.again) != len(b.again) or len(a.values) != len(b.values):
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


def _batches(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    elements = 0
    for sample in samples:
        size = sum(each.data.size for each in sample.arrays)
        if batch and (len(batch) == _BATCH_SAMPLES or elements + size > _BATCH_ELEMENTS):
            yield batch
            batch, elements = [], 0
        batch.append(sample)
        elements += size
    if batch:
        yield batch
