"""The reference's side of one training check. The host calls these in turn, as the device's steps arrive."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any, Callable, Iterator

import numpy as np
import paddle

from parity import protocol
from parity.errors import ParityError, UsageError
from parity.protocol.training import (
    FreeRun,
    InferredGradient,
    Probe,
    ProbeShift,
    ReferenceInfo,
    State,
    TrueEvaluation,
    TrueStep,
    TrueUpdate,
    name_of,
)
from parity.worker.training import schedules, tensors
from parity.worker.training.job import Job
from parity.worker.training.patching import patched
from parity.worker.training.reference import free_run, inference
from parity.worker.training.reference.metrics import measure, stacked
from parity.worker.training.reference.noise import Noise
from parity.worker.training.reference.replica import Replica, default_dtype


def initial_weights(job: protocol.training.Job, from_numpy: bool) -> dict:
    spec = Job.from_message(job)
    paddle.seed(spec.seed)
    np.random.seed(spec.seed)  # for models that initialise themselves with it
    rng = np.random.default_rng(spec.seed)
    weights = {}
    with paddle.utils.unique_name.guard(), _users_fault("the model cannot be built"):
        held = tensors.model_tensors(spec.build_model())
    if not State.PARAMETER.named(held):
        raise UsageError("the model has no trainable parameter")
    for key, tensor in held.items():
        value = tensor.numpy()
        if from_numpy and tensor.persistable and hasattr(tensor, "trainable") and value.std() > 0:
            fan_in = math.prod(value.shape[1:]) if value.ndim > 2 else value.shape[0]
            value = rng.standard_normal(value.shape) / math.sqrt(fan_in)
        weights[name_of(key)] = value
    return weights


def begin(job: protocol.training.Job) -> ReferenceInfo:
    """Build the job's trainer. A model that cannot run in float64 is run in float32."""
    global _trainer
    spec, obstacle = Job.from_message(job), ""
    try:
        _trainer = ReferenceTrainer(spec, "float64")
    except ParityError:
        raise
    except Exception as error:
        obstacle = f"{type(error).__name__}: {str(error).strip()}"
        with _users_fault("the model cannot train even on the CPU"):
            _trainer = ReferenceTrainer(spec, "float32")
    replica = _trainer.replica
    optimizers = [type(optimizer).__name__ for optimizer in replica.optimizers]
    return ReferenceInfo(
        obstacle, tensors.needs_closure(replica.optimizers[0]), optimizers, replica.objective.description
    )


def call(method: str, arguments: dict) -> Any:
    with default_dtype(_trainer.replica.dtype), np.errstate(all="ignore"):
        return getattr(_trainer, method)(**arguments)


class ReferenceTrainer:
    """Redoes the device's steps on the CPU. The host calls its methods by name, through `call`."""

    def __init__(self, job: Job, dtype: str) -> None:
        self.job = job
        with default_dtype(dtype):
            self.replica = Replica(job, dtype)
            self.state = dict(self.replica.initial)  # the device's, and the reference's own for what it hides
            self.replica.backward(self.state, 0)
        paddle.seed(job.seed)
        self._truth: dict = {}
        self._repeat: Callable[..., dict]

    def keep_variance(self, unbiased: bool) -> None:
        """A checkpoint may pass between devices that keep a batch norm's running variance in different ways."""
        self.job = self.replica.job = replace(self.job, unbiased_variance=unbiased)

    def hold(self, state: dict, reset_optimizers: bool = False) -> None:
        """Take the device's state. `reset_optimizers` first forgets the optimizers' history."""
        self.state = {**(self.replica.initial if reset_optimizers else self.state), **state}

    def backward(self, step: int, draws: list | None, loss: float) -> TrueStep:
        """A step's true losses, gradients and buffers, and the rates of schedulers that never stopped."""
        rates = schedules.rates(self.replica.optimizers)
        schedules.advance(self.job, self.replica.optimizers, step, loss)
        self._repeat = lambda noise, replica=self.replica: replica.backward(self.state, step, noise, draws)
        self._truth = self.replica.backward(self.state, step, None, draws)
        return TrueStep(self._truth, rates)

    def evaluate(self, shown: list) -> TrueEvaluation:
        """The device's held-out results beside the true ones, and the metrics of the device's."""
        self._repeat = lambda noise, replica=self.replica: stacked(replica.evaluate(self.state, noise))
        self._truth = stacked(self.replica.evaluate(self.state))
        return TrueEvaluation(self._truth, stacked(shown), measure(self.replica, shown))

    def probe(self, probe: Probe) -> ProbeShift:
        """How far one noisy repetition of the latest `backward` or `evaluate` moves each tensor."""
        noise = Noise(probe)
        noisy = self._repeat(noise)
        moved = {key: _distance(noisy.get(key, 0.0), truth) for key, truth in self._truth.items()}
        return ProbeShift(moved, noise.largest_activation, noise.largest_gradient)

    def in_float32(self) -> dict:
        """What Paddle's own float32 kernels make of the latest `backward` or `evaluate`."""
        with default_dtype("float32"):
            return self._repeat(None, Replica(self.job, "float32"))

    def infer(self, after: dict, rates: dict) -> dict[str, InferredGradient]:
        return inference.infer(self.replica, self.state, after, State.GRADIENT.named(self._truth), rates)

    def update(self, gradients: dict, rates: dict) -> TrueUpdate:
        """The true update from the device's own gradients. Under a loss scaler, one that overflowed is skipped."""
        gradients = {name: tensors.widen(value) for name, value in gradients.items()}
        skipped = [
            bool(self.job.scaler) and not all(np.isfinite(gradients.get(name, 0.0)).all() for name in owned)
            for owned in self.replica.owned
        ]
        dropped = {name for owned, skip in zip(self.replica.owned, skipped) if skip for name in owned}
        self._update = self.state, {name: value for name, value in gradients.items() if name not in dropped}, rates
        self._truth = self.replica.update(*self._update)
        self.state = {**self.state, **self._truth}
        norm = math.sqrt(sum(np.square(value).sum() for value in self._update[1].values()))
        limit = min(getattr(optimizer._grad_clip, "clip_norm", math.inf) for optimizer in self.replica.optimizers)
        return TrueUpdate(self._truth, skipped, max(norm / limit, 1.0))

    def probe_update(self, probe: Probe, doubt: dict, units: dict) -> dict:
        """How far each element of the latest update moves, with gradients off by `doubt` and state by its `units`."""
        noise = Noise(probe)
        state, gradients, rates = self._update
        slots = {key: noise.rounded(tensors.widen(state[key]), unit) for key, unit in units.items() if key in state}
        gradients = {name: value + doubt[name] * noise.like(value) for name, value in gradients.items()}
        clips = {
            optimizer._grad_clip for optimizer in self.replica.optimizers if hasattr(optimizer._grad_clip, "clip_norm")
        }
        limits = [(clip, "clip_norm", float(noise.rounded(np.array(clip.clip_norm), units["norm"]))) for clip in clips]
        with patched(limits):  # an error in the norm acts as one in its limit
            noisy = self.replica.update({**state, **slots}, gradients, rates, noise)
        return {key: np.abs(noisy[key] - truth) for key, truth in self._truth.items()}

    def run_freely(self, **arguments: Any) -> FreeRun:
        return free_run.run(Replica(self.job, self.replica.dtype), **arguments)


_trainer: ReferenceTrainer


@contextlib.contextmanager
def _users_fault(what: str) -> Iterator[None]:
    """An error that no device had a part in."""
    try:
        yield
    except ParityError:
        raise
    except Exception as error:
        raise UsageError(f"{what}: {type(error).__name__}: {error}") from error


def _distance(noisy: Any, truth: np.ndarray) -> float:
    apart = np.where(np.isfinite(truth), np.abs(np.subtract(noisy, truth, dtype=np.float64)), 0.0)
    return float(np.nan_to_num(apart, nan=np.inf, posinf=np.inf).max(initial=0.0))
