"""Lockstep: the reference redoes each step from the device's own state, so errors cannot build up or hide."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, Protocol

import numpy as np

from parity.judge.formats import FLOAT32
from parity.judge.training import update
from parity.judge.training.ledger import Ledger, distance, widened
from parity.judge.training.passes import Passes, Probes
from parity.judge.training.rounding import GAIN, MARGIN, PROBES, ULPS, Rounding, Tolerance, format_of, magnitude, peak
from parity.result import Mismatch

State = dict[str, Any]


class Reference(Protocol):
    """Calls a method of `parity.worker.training.reference.session.Session`."""

    def __call__(self, method: str, /, **arguments: Any) -> Any: ...


class Lockstep:
    """Judges steps until one is wrong, or honestly leaves the precision's range."""

    def __init__(
        self,
        reference: Reference,
        ledger: Ledger,
        rounding: Rounding,
        tolerance: Tolerance | None = None,
        scaler: Mapping[str, Any] | None = None,
        judge_updates: bool = True,
    ) -> None:
        self._reference, self._ledger, self._rounding, self._tolerance = reference, ledger, rounding, tolerance
        self._scaler, self._judge_updates = scaler, judge_updates
        self._training, self._held_out = Passes(ledger, tolerance), Passes(ledger, tolerance)
        self.state: State = {}
        self.judging = True
        self.out_of_range = ""
        self.inferred = False
        self.inherited: list[Mismatch] = []  # of the first step that had any
        self.skipped: dict[int, list[int]] = {}  # by step, the optimizers whose gradients overflowed

    def hold(self, state: State, afresh: bool = False) -> None:
        self.state = state
        self._reference("hold", state=state, afresh=afresh)

    def step(self, step: int, record: Mapping[str, Any]) -> None:
        if self.judging:
            self.judging = self._judge(step, record)
        self.hold(record["state"])

    def evaluation(self, step: int, results: list[Any]) -> dict[str, float]:
        """Judge the held-out results of the state now held, and return their metrics."""
        found = self._reference("evaluate", shown=results)
        if self.judging:
            right = self._held_out.judge(step, found["shown"], found["truth"], self._probes(step), self._rounding)
            self.judging = right or self._inherit(step, found["shown"])
        return found["metrics"]

    def _judge(self, step: int, record: Mapping[str, Any]) -> bool:
        after, rates = record["state"], record["rates"]
        if self._scaler:
            scale = np.sum(self.state.get("scaler/scale", self._scaler["init_loss_scaling"]))
            self._rounding = replace(self._rounding, loss_scale=float(scale))
        found = self._reference("backward", step=step, draws=record["draws"], loss=record["losses"]["loss"])
        truth, probes = found["truth"], self._probes(step)
        for key, rate in found["rates"].items():
            if not math.isclose(rates[key], rate, rel_tol=ULPS * FLOAT32.unit_roundoff):
                self._ledger.wrong(step, key, f"it is {rates[key]:.6g}, not {rate:.6g}", abs(rates[key] - rate))

        shown = {key: value for key, value in {**record["losses"], **after}.items() if key in truth}
        gradients = record["gradients"]
        slack: State = {}
        if gradients is None:
            gradients, truth, slack = self._infer(after, rates, truth, probes)
        seen = {f"grad/{name}": value for name, value in gradients.items()}
        for key in seen.keys() ^ {key for key in truth if key.startswith("grad/")}:  # no gradient is a zero gradient
            zeros = np.zeros(np.shape(seen.get(key, truth.get(key))))
            seen, truth = {key: zeros, **seen}, {key: zeros, **truth}
        if not self._in_range(step, shown, seen, truth, probes):
            return False
        if not (self._scaler and _overflowed(seen) and self._may_overflow(truth, probes)):
            shown |= {key: seen[key] for key in truth if key in seen and (key in slack or not self.inferred)}
        note = "gradients are inferred from the optimizer's state" if self.inferred else ""
        right = self._training.judge(step, shown, truth, probes, self._rounding, slack, note) or self._inherit(
            step, shown
        )
        if self._judge_updates:
            right &= self._update(step, after, gradients, rates, functools.partial(self._doubt, slack, probes))
        return right

    def _inherit(self, step: int, shown: State) -> bool:
        """Set aside this step's mismatches if Paddle's CPU kernels make each of them too."""
        found = [each for each in self._ledger.mismatches if each.step == step and each.tensor in shown]
        on_cpu = self._reference("in_float32")
        if not all(np.all(distance(shown[each.tensor], on_cpu.get(each.tensor, 0)) <= each.budget) for each in found):
            return False
        self._ledger.mismatches[:] = [each for each in self._ledger.mismatches if each not in found]
        self.inherited = self.inherited or found
        return True

    def _infer(self, after: State, rates: State, truth: State, probes: Probes) -> tuple[State, State, State]:
        """Gradients, the truth to hold them to, and how finely they show. One that cannot be inferred is assumed."""
        self.inferred = True
        gradients = {key[5:]: value for key, value in truth.items() if key.startswith("grad/")}
        truth, slack = dict(truth), {}
        for name, found in self._reference("infer", after=after, rates=rates).items():
            witness = found["witness"]
            gradients[name], truth[f"grad/{name}"] = found["gradient"], found["truth"]
            moved = update.resolution(self.state.get(witness, after[witness]), after[witness], self._rounding)
            slack[f"grad/{name}"] = moved.reshape(found["truth"].shape) / found["slope"]
        return gradients, truth, slack

    def _doubt(self, slack: State, probes: Probes, key: str, gradient: np.ndarray, clipped_by: float) -> Any:
        """How far the gradient that the device's optimizer used may be from the one that the reference is given."""
        if key in slack:
            return slack[key] + self._rounding.unit * magnitude(gradient) + self._rounding.underflow
        if self.inferred:
            return MARGIN * max(moved[key] for moved in probes.moves(2)) / GAIN
        stored = format_of(gradient) or FLOAT32  # clipping and weight decay round it again
        return stored.unit_roundoff * magnitude(gradient) + self._rounding.underflow_of(stored) * clipped_by

    def _update(self, step: int, after: State, gradients: State, rates: State, doubt: Callable[..., Any]) -> bool:
        found = self._reference("update", gradients=gradients, rates=rates)
        if any(found["skipped"]):
            self.skipped[step] = [index for index, skipped in enumerate(found["skipped"]) if skipped]
        truth = {key: found["truth"][_origin(key)] for key in after if _origin(key) in found["truth"]}

        def probes() -> Iterator[State]:
            doubts = {name: doubt(f"grad/{name}", value, found["clipped_by"]) for name, value in gradients.items()}
            slots = {key: format_of(after.get(key, np.float32(0))) for key in found["truth"] if key[:6] != "param/"}
            units = {key: stored.unit_roundoff for key, stored in slots.items() if stored}
            coarsest = max(((format_of(each) or FLOAT32).unit_roundoff for each in gradients.values()), default=0.0)
            units["norm"] = self._rounding.unit if self.inferred else coarsest
            for number in range(PROBES):
                noise = {"rounding": asdict(self._rounding), "probe": number, "seed": step}
                moved = self._reference("probe_update", doubt=doubts, units=units, **noise)
                yield {key: moved[_origin(key)] for key in truth}

        errors = {key: distance(after[key], value) for key, value in truth.items()}
        budgets: State
        if self._tolerance:
            budgets = {key: self._tolerance.budget(value) for key, value in truth.items()}
        else:
            parameters = sum(value.size for value in gradients.values())
            floors = {
                key: update.budget(self.state.get(key, value), after[key], value, self._rounding, parameters)
                for key, value in truth.items()
            }
            budgets = widened(errors, floors, probes())
        if self._scaler:
            # Paddle's scaler heeds only the last of its optimizers.
            scaler = update.scaler_after(self.state, found["skipped"][-1], self._scaler)
            errors |= {key: distance(after[key], value) for key, value in scaler.items() if key in after}
            budgets |= {key: ULPS * FLOAT32.unit_roundoff * value for key, value in scaler.items()}
        note = "the step overflowed, and had to be skipped" if step in self.skipped else "in the update"
        return self._ledger.compare(step, errors, budgets, note)

    def _in_range(self, step: int, shown: State, gradients: State, truth: State, probes: Probes) -> bool:
        """False once honest arithmetic can give an infinity or a NaN, after which nothing can be compared."""
        if _overflowed(truth):
            self.out_of_range = f"at step {step} the model's loss or gradients are not finite, even on the reference"
        elif _overflowed(shown) or (_overflowed(gradients) and not self._scaler):
            too_large = MARGIN * probes.get(0)["activation"] > self._rounding.largest
            too_large |= not _overflowed(shown) and self._may_overflow(truth, probes)
            if too_large or any(_overflowed(moved) for moved in probes.moves()):
                self.out_of_range = f"at step {step} the model's values leave the range of this precision"
        return not self.out_of_range

    def _may_overflow(self, truth: State, probes: Probes) -> bool:
        largest = max(probes.get(0)["gradient"], *(peak(truth[key]) for key in truth if key.startswith("grad/")))
        return ULPS * largest * self._rounding.loss_scale > self._rounding.largest

    def _probes(self, step: int) -> Probes:
        return Probes(lambda number: self._reference("probe", rounding=asdict(self._rounding), probe=number, seed=step))


def _origin(key: str) -> str:
    """The reference has no master weights: its own are finer still."""
    return f"param/{key[7:]}" if key.startswith("master/") else key


def _overflowed(tensors: Mapping[str, Any]) -> bool:
    """A buffer may hold infinities by design, as an attention mask does."""
    return not all(np.isfinite(value).all() for key, value in tensors.items() if not key.startswith("buffer/"))
