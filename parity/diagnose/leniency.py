"""Setting apart the failures that a trait of the device's arithmetic explains. None of them becomes a pass."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from parity.backends.base import Backend, Target
from parity.checks.ops.trial import Trial
from parity.checks.training.check import dtypes_of
from parity.judge.arithmetic import Arithmetic
from parity.result import Action, Blame, Severity
from parity.runner.pool import WorkerPool
from parity.traits.device import on_device
from parity.traits.measure import Trait, measure


class Leniency:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._declared = pool, pool.settings.arithmetic
        self._measured: dict[Backend, list[Trait]] = {}
        self._traits: list[Trait] = []

    @contextlib.contextmanager
    def towards(self, backend: Backend) -> Iterator[None]:
        """Inside it, checks are judged as if the device's traits were declared, so no kernel is blamed for one."""
        settings = self._pool.settings
        if backend not in self._measured:
            can_measure = backend.name != "cpu" and self._pool.has_reference
            traits = measure(on_device(self._pool, backend), backend.precisions).traits if can_measure else []
            self._measured[backend] = [trait for trait in traits if trait.declarations]
        self._declared, self._traits = settings.arithmetic, self._measured[backend]
        self._pool.settings = replace(settings, arithmetic=self._with(self._traits))
        try:
            yield
        finally:
            self._pool.settings = settings

    def explain(self, trial: Trial) -> tuple[list[Blame], Trial]:
        """The traits that some wrong samples are due to, and the trial of those that are still wrong."""
        lenient = self._rejudged(trial, self._traits)
        still = {record.sample for record in lenient.wrong}
        explained = replace(trial, wrong=[record for record in trial.wrong if record.sample not in still])
        if not explained.wrong:
            return [], lenient
        relevant = [trait for trait in self._traits if self._arithmetic(trial, [trait]) != trial.arithmetic]
        needed = [
            trait
            for trait in relevant
            if len(relevant) > 1 and self._rejudged(explained, set(relevant) - {trait}).wrong
        ]
        first = min(explained.wrong, key=lambda record: record.sample.is_edge)
        return [
            _blame(trait, first.sample.is_edge).showing(first.mismatches[0]) for trait in needed or relevant[:1]
        ], lenient

    def relevant(self, target: Target) -> list[Blame]:
        """The traits that would widen the budgets of a training run."""

        def budgets(traits: Sequence[Trait]) -> object:
            declarations, dtypes = target.backend.arithmetic + self._with(traits), dtypes_of(target)
            return Arithmetic.declared(declarations, dtypes=dtypes), Arithmetic.by_kernel(declarations, dtypes)

        matching = (trait for trait in self._traits if budgets([trait]) != budgets([]))
        return [replace(_blame(trait, edge=False), severity=Severity.ORDINARY) for trait in matching]

    def declaring(self, name: str) -> list[Blame]:
        """The measured trait that has this declaration, unless the user has made it already."""
        matching = (trait for trait in self._traits if name in trait.declarations and name not in self._declared)
        return [_blame(trait, edge=False) for trait in matching]

    def _with(self, traits: Collection[Trait]) -> tuple[str, ...]:
        return (*self._declared, *(declaration for trait in traits for declaration in trait.declarations))

    def _arithmetic(self, trial: Trial, traits: Collection[Trait]) -> Arithmetic:
        settings = replace(self._pool.settings, arithmetic=self._with(traits))
        return trial.declared(settings)

    def _rejudged(self, trial: Trial, traits: Collection[Trait]) -> Trial:
        arithmetic = self._arithmetic(trial, traits)
        if arithmetic == trial.arithmetic:
            return trial
        rejudged = replace(trial, arithmetic=arithmetic, wrong=[], inherited=[])
        rejudged.summary, rejudged.right_sizes = copy.deepcopy(trial.summary), list(trial.right_sizes)
        rejudged.take([record.sample for record in trial.wrong], [record.answer for record in trial.wrong])
        return replace(rejudged, wrong=rejudged.faults())


def _blame(trait: Trait, edge: bool) -> Blame:
    severity = Severity.from_edges([edge or trait.only_at_edges])
    return Blame(Action.DECLARE, " ".join(trait.declarations), trait.name, " ".join(trait.evidence), severity)
