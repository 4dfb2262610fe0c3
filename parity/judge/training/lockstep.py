"""Lockstep: the reference redoes each step from the device's own state, so errors cannot build up or hide."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from parity.judge.compare import last_digits
from parity.judge.formats import FLOAT32
from parity.judge.training import update
from parity.judge.training.ledger import Ledger, distance, widened
from parity.judge.training.passes import Passes, Probes
from parity.judge.training.rounding import GAIN, MARGIN, PROBES, ULPS, Rounding, Tolerance, format_of, magnitude, peak
from parity.protocol.training import (
    LOSS_SCALE,
    Probe,
    State,
    StepRecord,
    TrueEvaluation,
    TrueStep,
    TrueUpdate,
    kind_of,
    name_of,
)
from parity.result import Mismatch

Tensors = dict[str, Any]


class Reference(Protocol):
    """Calls a method of `parity.worker.training.reference.trainer.ReferenceTrainer`."""

    def __call__(self, method: str, /, **arguments: Any) -> Any: ...


class Lockstep:
    """Judges every step, past wrong ones too, until the values leave the precision's range.

    `update_kernels` are those that the optimizers may launch. With none, updates are not judged.
    """

    def __init__(
        self,
        reference: Reference,
        ledger: Ledger,
        rounding: Rounding,
        tolerance: Tolerance | None,
        scaler: Mapping[str, Any] | None,
        update_kernels: Sequence[str],
        is_the_cpu: bool,
    ) -> None:
        self._reference, self._ledger, self._rounding, self._tolerance = reference, ledger, rounding, tolerance
        self._scaler, self._update_kernels, self._is_the_cpu = scaler, update_kernels, is_the_cpu
        self._training, self._held_out = Passes(ledger, tolerance), Passes(ledger, tolerance)
        self.state: Tensors = {}
        self.judged = 0  # the number of steps
        self.out_of_range = ""  # why no further step can be judged
        self.inferred = False  # whether gradients were inferred from the optimizer's state
        self.inherited: list[Mismatch] = []
        self.wrong_updates: list[Mismatch] = []
        self.skipped: dict[int, list[int]] = {}  # by step, the optimizers whose gradients overflowed

    def hold(self, state: Tensors, reset_optimizers: bool = False) -> None:
        """Have the reference take over the device's state. With `reset_optimizers` it first forgets their history."""
        self.state = state
        self._reference("hold", state=state, reset_optimizers=reset_optimizers)

    def step(self, step: int, record: StepRecord) -> None:
        if not self.out_of_range:
            self._judge(step, record)
        self.hold(record.state)

    def evaluation(self, step: int, results: list[Any]) -> dict[str, float]:
        """Judge the held-out results of the state now held, and return their metrics."""
        true: TrueEvaluation = self._reference("evaluate", shown=results)
        if not (
            self.out_of_range or self._held_out.judge(step, true.shown, true.truth, self._probes(step), self._rounding)
        ):
            self._inherit(step, true.shown, true.truth)
        return true.metrics

    def _judge(self, step: int, record: StepRecord) -> None:
        after, rates, gradients = record.state, record.rates, record.gradients
        if self._scaler:
            scale = np.sum(self.state.get(LOSS_SCALE, self._scaler["init_loss_scaling"]))
            self._rounding = replace(self._rounding, loss_scale=float(scale))
        true: TrueStep = self._reference("backward", step=step, draws=record.draws, loss=record.losses["loss"])
        truth, probes = true.truth, self._probes(step)
        for key, rate in true.rates.items():
            if not math.isclose(rates[key], rate, rel_tol=ULPS * FLOAT32.unit_roundoff):
                self._ledger.wrong(step, key, f"it is {rates[key]:.6g}, not {rate:.6g}", abs(rates[key] - rate))

        shown = {key: value for key, value in {**record.losses, **after}.items() if key in truth}
        slack: Tensors = {}
        if gradients is None:
            gradients, truth, slack = self._infer(after, rates, truth)
        seen = {State.GRADIENT.key(name): value for name, value in gradients.items()}
        for key in seen.keys() ^ {key for key in truth if kind_of(key) is State.GRADIENT}:
            zeros = np.zeros(np.shape(seen[key] if key in seen else truth[key]))  # no gradient is a zero gradient
            seen, truth = {key: zeros, **seen}, {key: zeros, **truth}
        if not self._in_range(step, shown, seen, truth, probes):
            return
        self.judged += 1
        if not (self._scaler and _overflowed(seen) and self._may_overflow(truth, probes)):
            shown |= {key: seen[key] for key in truth if key in seen and (key in slack or not self.inferred)}
        note = "gradients are inferred from the optimizer's state" if self.inferred else ""
        if not self._training.judge(step, shown, truth, probes, self._rounding, slack, note):
            self._inherit(step, shown, truth)
        if self._update_kernels:
            self._update(step, after, gradients, rates, functools.partial(self._gradient_uncertainty, slack, probes))

    def _inherit(self, step: int, shown: Tensors, truth: Tensors) -> None:
        """Set aside those of this step's mismatches that Paddle's CPU kernels make too."""
        if self._is_the_cpu:
            return
        on_cpu = self._reference("in_float32")

        def is_shared(mismatch: Mismatch) -> bool:
            cpu = on_cpu.get(mismatch.tensor, np.zeros(np.shape(truth[mismatch.tensor])))
            cpu_is_wrong = np.any(distance(cpu, truth[mismatch.tensor]) > mismatch.budget)
            return bool(cpu_is_wrong and np.all(distance(shown[mismatch.tensor], cpu) <= mismatch.budget))

        shared = [
            mismatch
            for mismatch in self._ledger.mismatches
            if mismatch.step == step and mismatch.tensor in shown and is_shared(mismatch)
        ]
        self._ledger.mismatches[:] = [mismatch for mismatch in self._ledger.mismatches if mismatch not in shared]
        for mismatch in shared:
            slight = bool(mismatch.error <= last_digits(mismatch.budget, peak(truth[mismatch.tensor])))
            self.inherited.append(replace(mismatch, slight=slight))

    def _infer(self, after: Tensors, rates: Tensors, truth: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        """Returns the inferred gradients, their truth and their resolution. Any other gradient is taken as right."""
        self.inferred = True
        gradients, truth, slack = State.GRADIENT.named(truth), dict(truth), {}
        for name, inferred in self._reference("infer", after=after, rates=rates).items():
            key, witness = State.GRADIENT.key(name), inferred.witness
            gradients[name], truth[key] = inferred.gradient, inferred.truth
            moved = update.resolution(self.state.get(witness, after[witness]), after[witness], self._rounding)
            slack[key] = moved.reshape(inferred.truth.shape) / inferred.slope
        return gradients, truth, slack

    def _gradient_uncertainty(
        self, slack: Tensors, probes: Probes, name: str, gradient: np.ndarray, clipped_by: float
    ) -> Any:
        """How far the gradient that the device's optimizer used may be from the one that the reference is given."""
        key = State.GRADIENT.key(name)
        if key in slack:
            return slack[key] + self._rounding.unit * magnitude(gradient) + self._rounding.any_underflow
        if self.inferred:
            return MARGIN * max(moved[key] for moved in probes.moves(2)) / GAIN
        stored = format_of(gradient) or FLOAT32  # clipping and weight decay round it again
        underflow = self._rounding.for_kernels(self._update_kernels).underflow_of(stored)
        return stored.unit_roundoff * magnitude(gradient) + underflow * clipped_by

    def _update(self, step: int, after: Tensors, gradients: Tensors, rates: Tensors, doubt: Callable[..., Any]) -> None:
        true: TrueUpdate = self._reference("update", gradients=gradients, rates=rates)
        rounding = self._rounding.for_kernels(self._update_kernels)
        if any(true.skipped):
            self.skipped[step] = [index for index, skipped in enumerate(true.skipped) if skipped]
        truth = {key: true.truth[_reference_key(key)] for key in after if _reference_key(key) in true.truth}

        def probes() -> Iterator[Tensors]:
            doubts = {name: doubt(name, value, true.clipped_by) for name, value in gradients.items()}
            slots = [key for key in true.truth if kind_of(key) is not State.PARAMETER]
            units = {key: stored.unit_roundoff for key in slots if (stored := format_of(after.get(key, np.float32(0))))}
            coarsest = max(
                ((format_of(gradient) or FLOAT32).unit_roundoff for gradient in gradients.values()), default=0.0
            )
            units["norm"] = rounding.unit if self.inferred else coarsest
            for number in range(PROBES):
                moved = self._reference("probe_update", probe=Probe(rounding, number, step), doubt=doubts, units=units)
                yield {key: moved[_reference_key(key)] for key in truth}

        errors = self._ledger.without_repeats({key: distance(after[key], value) for key, value in truth.items()})
        budgets: Tensors
        if self._tolerance:
            budgets = {key: self._tolerance.budget(value) for key, value in truth.items()}
        else:
            parameters = sum(value.size for value in gradients.values())
            floors = {
                key: update.budget(self.state.get(key, value), after[key], value, rounding, parameters)
                for key, value in truth.items()
            }
            budgets = widened(errors, floors, probes())
        if self._scaler:
            # Paddle's scaler heeds only the last of its optimizers.
            scaler = update.scaler_after(self.state, true.skipped[-1], self._scaler)
            errors |= {key: distance(after[key], value) for key, value in scaler.items() if key in after}
            budgets |= {key: ULPS * FLOAT32.unit_roundoff * value for key, value in scaler.items()}
        note = "the step overflowed, and had to be skipped" if step in self.skipped else "in the update"
        before = len(self._ledger.mismatches)
        self._ledger.compare(step, errors, budgets, note)
        self.wrong_updates += self._ledger.mismatches[before:]

    def _in_range(self, step: int, shown: Tensors, gradients: Tensors, truth: Tensors, probes: Probes) -> bool:
        """False once honest arithmetic can give an infinity or a NaN, after which nothing can be compared."""
        if _overflowed(truth):
            self.out_of_range = f"at step {step} the model's loss or gradients are not finite, even on the reference"
        elif _overflowed(shown) or (_overflowed(gradients) and not self._scaler):
            too_large = MARGIN * probes.get(0).largest_activation > self._rounding.largest
            too_large |= not _overflowed(shown) and self._may_overflow(truth, probes)
            if too_large or any(_overflowed(moved) for moved in probes.moves()):
                self.out_of_range = f"at step {step} the model's values leave the range of this precision"
        return not self.out_of_range

    def _may_overflow(self, truth: Tensors, probes: Probes) -> bool:
        largest = max([probes.get(0).largest_gradient, *map(peak, State.GRADIENT.named(truth).values())])
        return ULPS * largest * self._rounding.loss_scale > self._rounding.largest

    def _probes(self, step: int) -> Probes:
        return Probes(lambda number: self._reference("probe", probe=Probe(self._rounding, number, step)))


def _reference_key(key: str) -> str:
    """The reference has no master weights, since its parameters are more precise than those already."""
    return State.PARAMETER.key(name_of(key)) if kind_of(key) is State.MASTER else key


def _overflowed(tensors: Mapping[str, Any]) -> bool:
    """A buffer may hold infinities by design, as an attention mask does."""
    return not all(np.isfinite(value).all() for key, value in tensors.items() if kind_of(key) is not State.BUFFER)
