"""The check of one op, forward or gradient, on one target."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from parity.calls.reference import LiveCpu, Reference
from parity.calls.truth import Expect
from parity.cases.domains import STYLES
from parity.cases.generators import samples, suitable
from parity.cases.invalid import invalid_samples
from parity.cases.op import Op
from parity.cases.ops import is_shipped, most_direct
from parity.cases.recipes import is_named
from parity.cases.samples import Sample
from parity.checks.base import INTERRUPTIONS, Check, interrupted
from parity.checks.ops import huge_tensors
from parity.checks.ops.accuracy import AccuracyMeter
from parity.checks.ops.python_bugs import with_kernels_audited
from parity.checks.ops.stored import stored_samples, stored_truths
from parity.checks.ops.trial import Trial, arithmetic_of
from parity.judge.arithmetic import Arithmetic
from parity.runner.pool import WorkerPool
from parity.settings import Settings
from parity.verdict.evidence import Evidence
from parity.vocabulary import kernel_of

REPEATS = {"smoke": 20, "quick": 40, "full": 150}  # a fault of one call in twenty survives 150 once in 2000
FEWEST_REPEATS = 2  # the first sample again, after all the others, shows what they have left behind
_BATCH_ELEMENTS = 1 << 21


@dataclass(frozen=True, kw_only=True)
class OpCheck(Check):
    """`variant` is "grad" for the gradients, and "double_grad" for theirs. `given` replaces the generated samples."""

    op: Op
    kind: str = "op"
    given: tuple[Sample, ...] | None = None
    repeats: int | None = None  # of the first sample; see `repeats_at`
    must_launch: bool | None = None  # see `Trial`
    leads: bool | None = None  # whether it gets the most crossed samples; by default, in the op's usual dtype

    @property
    def grad(self) -> bool:
        return bool(self.variant)

    @property
    def second_order(self) -> bool:
        return self.variant == "double_grad"

    @property
    def kernels(self) -> list[str]:
        return [kernel_of(kernel, self.variant) for kernel in self.op.kernels]

    def arithmetic(self, settings: Settings) -> Arithmetic:
        """A graph keeps the Python numbers in a user's function as float32, so only eager mode tests all its digits."""
        declared = arithmetic_of([*self.op.kernels, *self.kernels], self.target, settings)
        is_traced = self.target.mode != "eager" and not isinstance(self.op.run, str | None)
        return replace(declared, narrow_float64=True) if is_traced and self.target.precision == "float64" else declared

    def samples(self, settings: Settings) -> Iterable[Sample]:
        if self.given is not None:
            return self.given
        draw = samples if settings.level == "full" else _kept_samples
        dtype, mode = self.target.precision, self.target.mode
        which = self.grad, mode, settings.sample, self.second_order, self._leads(settings)
        return draw(self.op, dtype, settings.level, settings.seed, *which)

    def _leads(self, settings: Settings) -> bool:
        if settings.ops or settings.sample or not is_shipped(self.op):
            return True
        return self.target.precision == self.op.usual_dtype if self.leads is None else self.leads

    def has_sample(self, settings: Settings) -> bool:
        """Whether `--parity-sample` names one of its samples. None is drawn to tell."""
        dtype, mode = self.target.precision, self.target.mode
        recipes = suitable(self.op, dtype, settings.level, self.grad, mode, self.second_order, self._leads(settings))
        names = (recipe.name for recipe in recipes)
        of_elements = settings.elements and not self.grad and str(settings.sample).startswith(huge_tensors.NAME)
        return any(is_named(name, settings.sample) for name in names) or bool(
            of_elements or self.invalid_samples(settings)
        )

    def typical(self, settings: Settings) -> list[Sample]:
        """The first sample, if there is one."""
        dtype, mode = self.target.precision, self.target.mode
        drawn = samples(self.op, dtype, "quick", settings.seed, self.grad, mode, second_order=self.second_order)
        return list(itertools.islice(drawn, 1))

    def repeats_at(self, settings: Settings) -> int:
        """How often the first sample is run again, to find a fault that comes only now and then.

        Such a fault is a kernel's. So only its most direct check repeats, and half as often in its other dtypes.
        """
        full, dtype = REPEATS[settings.level], self.target.precision
        if self.repeats or settings.ops or settings.sample or self.given is not None or not is_shipped(self.op):
            return self.repeats or full
        if not any(most_direct(kernel, dtype) is self.op for kernel in self.kernels):
            return FEWEST_REPEATS
        return full if dtype == self.op.usual_dtype else max(full // 2, REPEATS["smoke"])

    def trial(self, pool: WorkerPool) -> Trial:
        must_launch = False if self.second_order else self.must_launch  # Paddle composes some of other kernels
        arithmetic = self.arithmetic(pool.settings)
        return Trial(self.op, self.target, pool, self.reference(pool), self.kernels, arithmetic, must_launch)

    def reference(self, pool: WorkerPool) -> Reference:
        return LiveCpu(pool) if pool.has_reference else Reference()

    def run(self, pool: WorkerPool) -> Evidence:
        trial, meter = self.trial(pool), AccuracyMeter()
        if self.given is None and not self._registered(pool) and (first := self.typical(pool.settings)):
            # One sample shows whether there is anything here to test, and saves drawing the rest.
            (probe := trial.empty_copy()).add(first)
            if not probe.wrong and (probe.fell_back or probe.summary.unsupported):
                return probe.evidence()
        try:
            self._try_samples(trial, meter)
            evidence = self._traced_to_forward(trial) if self.grad and trial.wrong else trial.evidence()
            evidence = with_kernels_audited(evidence, trial)
        except INTERRUPTIONS as error:
            return interrupted(trial.evidence(), error)
        evidence.details |= meter.details()
        answered = [record.sample for record in (*trial.wrong, *trial.inherited) if not record.answer.raised]
        astray = any(sample.style not in STYLES for sample in answered)
        if self.target.backend.forkable and (
            astray or any(mismatch.kernel in self.kernels for mismatch in evidence.missing_kernel)
        ):
            pool.worker(self.target).close()  # wrong on more than odd values, it may have written out of bounds
        return evidence

    def _try_samples(self, trial: Trial, meter: AccuracyMeter) -> None:
        settings = trial.pool.settings
        with self._truths(trial) as expect:
            for index, batch in enumerate(batches(self.samples(settings))):
                records = trial.add(batch, 0 if index else self.repeats_at(settings), expect)
                if settings.ops or settings.report:  # nothing else would show it, and it takes the CPU's time
                    meter.add(trial, records)
        if self.given is not None or not trial.pool.has_reference or self.target.mode != "eager":
            return
        if settings.level == "full" and not settings.sample and not self.second_order:
            from parity.checks.ops.search import search  # Hypothesis is slow to import

            search(trial, self.id, self.grad)
        if settings.elements and not self.grad:
            self._try_huge_tensors(trial, settings)
        trial.add(self.invalid_samples(settings))

    def invalid_samples(self, settings: Settings) -> list[Sample]:
        """The CPU decides what is invalid, so it cannot be tried on them itself."""
        if settings.level != "full" or self.grad or self.target.mode != "eager" or self.target.backend.name == "cpu":
            return []
        drawn = invalid_samples(self.op, self.target.precision, settings.seed)
        return [sample for sample in drawn if is_named(sample.name, settings.sample)]

    def _try_huge_tensors(self, trial: Trial, settings: Settings) -> None:
        sample = huge_tensors.sample(self.op, self.target.precision, settings.seed, settings.elements, trial.expect)
        if sample is None:
            trial.notes.append("--parity-elements does not apply, since it has no axis of independent slices")
        elif is_named(sample.name, settings.sample):
            trial.add([sample])

    def _truths(self, trial: Trial) -> AbstractContextManager[Expect]:
        """Gives truths from the store, if they depend only on the package's source and the quick level's recipes."""
        settings = trial.pool.settings
        quick = settings.level != "full" or self.target.mode != "eager"
        if quick and self.given is None and trial.pool.has_reference and self.op.truth and is_shipped(self.op):
            key = f"{self.op.name} {self.variant} {self.target.precision} {trial.arithmetic}"
            return stored_truths(trial.expect, key, settings.seed, are_few=settings.level == "smoke")
        return nullcontext(trial.expect)

    def _registered(self, pool: WorkerPool) -> bool:
        return self.target.precision in pool.facts(self.target.backend).kernels.get(self.kernels[0], ())

    def _traced_to_forward(self, trial: Trial) -> Evidence:
        """A gradient kernel is not to blame for a wrong result that it was handed."""
        forward, evidence = trial.one_order_lower(), trial.evidence()
        if faults := trial.faults()[:4]:
            forward.add([fault.sample.one_order_lower() for fault in faults])
        if not faults or (len(forward.faults()) < len(faults) and not all(fault.answer.in_forward for fault in faults)):
            return evidence
        note = "the forward result is wrong on these samples too, and the gradient may only have inherited that"
        return replace(evidence, kernel=forward.kernel, notes=[*evidence.notes, note])


@lru_cache(maxsize=16)
def _kept_samples(op: Op, dtype: str, level: str, seed: int, *which: Any) -> tuple[Sample, ...]:
    draw = partial(samples, op, dtype, level, seed, *which)
    key = f"samples {op.name} {dtype} {level} {which}"
    return tuple(stored_samples(draw, key, seed, are_few=level == "smoke") if is_shipped(op) else draw())


def batches(drawn: Iterable[Sample], most_elements: int = _BATCH_ELEMENTS, most: int = 0) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    elements = 0
    for sample in drawn:
        size = sum(array.data.size for array in sample.arrays)
        if batch and (elements + size > most_elements or len(batch) == most):
            yield batch
            batch, elements = [], 0
        batch.append(sample)
        elements += size
    if batch:
        yield batch
