"""The job's model and optimizers on the CPU, as functions from one state to the next."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import numpy as np
import paddle
from paddle import _C_ops

from parity.errors import Unsupported
from parity.protocol.training import State, kind_of, master_of, name_of
from parity.worker.training import tensors
from parity.worker.training.job import Job
from parity.worker.training.patching import patched
from parity.worker.training.randomness import replaying
from parity.worker.training.reference.noise import Noise

_HYPERPARAMETERS = ("beta1", "beta2", "rho", "momentum", "epsilon")  # 1 - beta magnifies the rounding of beta


@contextlib.contextmanager
def default_dtype(dtype: str) -> Iterator[None]:
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype("float32")


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Inside it, a function that is decorated with `to_static` runs as it is written. A graph is never the truth."""
    paddle.jit.enable_to_static(False)
    try:
        yield
    finally:
        paddle.jit.enable_to_static(True)


class Replica:
    """The reference's copy of a job's model and optimizers. Use it under `default_dtype(dtype)`."""

    def __init__(self, job: Job, dtype: str) -> None:
        self.job, self.dtype = job, dtype
        with paddle.utils.unique_name.guard():
            self.model = job.build_model()
            for key, tensor in tensors.model_tensors(self.model).items():
                tensors.assign(tensor, self._widen(job.weights.get(name_of(key), tensor.numpy())))
            self.optimizers = job.build_optimizers(self.model)
        for layer in self.model.sublayers(include_self=True):
            if isinstance(layer, paddle.nn.Embedding):
                layer._sparse = False  # the same numbers, in a tensor that can be assigned
        if any(getattr(optimizer, "_lazy_mode", False) for optimizer in self.optimizers):
            raise Unsupported("the reference cannot repeat the updates of an optimizer with lazy_mode=True")
        tensors.create_accumulators(self.optimizers)
        self.objective = job.objective(self.model)
        self._names = {id(parameter): name for name, parameter in tensors.trainable(self.model).items()}
        self.owned = [
            {self._names[id(parameter)]: parameter for parameter in tensors.parameters_of(one)}
            for one in self.optimizers
        ]
        self._slots = tensors.optimizer_tensors(self.model, self.optimizers)
        self._weights = tensors.model_tensors(self.model)
        self.initial = _values({**self._weights, **self._slots})
        exact = job.precision == "float64" and job.mode != "static"  # a program's attributes are float32
        self._hyperparameters = [
            (holder, key, value if exact else float(np.float32(value)))  # as kernels take them
            for optimizer in self.optimizers
            for holder in (vars(optimizer), getattr(optimizer, "_default_dict", None), *(optimizer._param_groups or ()))
            if isinstance(holder, dict)
            for key, value in holder.items()
            if key.lstrip("_") in _HYPERPARAMETERS and isinstance(value, float)
        ]

    def backward(self, state: dict, step: int, noise: Noise | None = None, draws: list | None = None) -> dict:
        """The losses, gradients and buffers after a step's forward and backward passes."""
        self._set_weights(state, noise)
        self.model.train()
        self._drop_gradients()
        results: dict = {}
        batches = self.job.batches_of(step)
        with eagerly(), _active(noise), replaying(draws or [], noise.rng if noise else None), self._as_declared():
            for batch in batches:
                losses, _ = self.objective(self.tensors_of(batch))
                losses["loss"].backward()
                for name, loss in losses.items():
                    results[name] = results.get(name, 0.0) + loss.numpy().reshape(()) / len(batches)
        for owned in self.owned:
            for name, parameter in owned.items():
                if parameter.grad is not None:
                    results[State.GRADIENT.key(name)] = tensors.to_numpy(parameter.grad) / len(batches)
        self._weights = tensors.model_tensors(self.model)  # a model may replace a buffer rather than write to it
        return {
            **results,
            **_values({key: weight for key, weight in self._weights.items() if kind_of(key) is State.BUFFER}),
        }

    def evaluate(self, state: dict, noise: Noise | None = None) -> list:
        self._set_weights(state, noise)
        self.model.eval()
        with eagerly(), _active(noise), paddle.no_grad():
            results = [self.objective(self.tensors_of(batch)) for batch in self.job.held_out]
        return [(float(losses["loss"]), tensors.each_leaf(tensors.plain, output)) for losses, output in results]

    def update(self, state: dict, gradients: dict, rates: dict | None = None, noise: Noise | None = None) -> dict:
        """The parameters and accumulators after an update. An optimizer with no gradients skips its step."""
        held = {
            **self._slots,
            **{key: weight for key, weight in self._weights.items() if kind_of(key) is State.PARAMETER},
        }
        for key, tensor in held.items():
            tensors.assign(tensor, self._widen(state.get(master_of(key), state[key])))
        changes = [
            (optimizer, "_learning_rate", rate) for optimizer, rate in zip(self.optimizers, (rates or {}).values())
        ]
        for holder, key, value in self._hyperparameters:
            holder[key] = float(noise.rounded(np.array(value), noise.roundoffs.wide)) if noise else value
        self._drop_gradients()
        with patched(changes):
            for optimizer, owned in zip(self.optimizers, self.owned):
                for name in owned.keys() & gradients.keys():
                    owned[name].grad = paddle.Tensor(self._widen(gradients[name]), paddle.CPUPlace())
                if owned.keys() & gradients.keys():
                    _set_rate(optimizer)
                    optimizer.step()
        return _values(held)

    def search(self, state: dict, step: int, noise: Noise | None) -> tuple[dict, dict]:
        """A whole step of an optimizer that calls for the loss itself: its first evaluation, and the new weights."""
        seen = []

        def closure() -> Any:
            weights = _values(self._weights)
            seen.append(self.backward(weights, step, noise))
            self._set_weights(weights, None)
            return paddle.to_tensor(seen[-1]["loss"])

        self._set_weights(state, None)
        self.optimizers[0].step(closure)
        return seen[0], _values(self._weights)

    def _as_declared(self) -> Any:
        return patched([(_C_ops, "batch_norm", _unbiased(_C_ops.batch_norm))] if self.job.unbiased_variance else [])

    def _drop_gradients(self) -> None:
        """Paddle 2.6's `clear_gradients` can only set them to zero."""
        for parameter in tensors.trainable(self.model).values():
            parameter.clear_gradient(False)

    def _set_weights(self, state: dict, noise: Noise | None) -> None:
        for key, tensor in self._weights.items():
            value = self._widen(state[key])
            if noise:  # AMP rounds a float32 weight on its way into a kernel; running statistics stay float32
                unit = noise.roundoffs.unit if kind_of(key) is State.PARAMETER else noise.roundoffs.wide
                value = self._widen(noise.rounded(value, unit))
            tensors.assign(tensor, value)

    def tensors_of(self, batch: tuple) -> list:
        return [paddle.Tensor(self._widen(array), paddle.CPUPlace()) for array in batch]

    def _widen(self, array: np.ndarray) -> np.ndarray:
        return tensors.widen(np.asarray(array), self.dtype)


def _unbiased(batch_norm: Callable) -> Callable:
    """The CPU's kernel, with what it adds to the running variance scaled by n / (n - 1)."""

    def unbiased(x: Any, mean: Any, variance: Any, *others: Any) -> Any:
        before, momentum = variance.numpy(), others[3]
        results = batch_norm(x, mean, variance, *others)
        after, count = variance.numpy(), int(x.size) // before.size
        if count > 1 and not np.array_equal(before, after):
            tensors.assign(variance, after + (after - momentum * before) / (count - 1))
        return results

    return unbiased


def _set_rate(optimizer: Any) -> None:
    """Paddle copies a constant rate into a tensor once, and would not notice the change."""
    rate = optimizer._global_learning_rate()
    if rate is not None and isinstance(optimizer._learning_rate, float):
        tensors.assign(rate, np.full(rate.shape, optimizer._learning_rate, rate.numpy().dtype))


def _active(noise: Noise | None) -> Any:
    return noise.active() if noise else contextlib.nullcontext()


def _values(held: dict) -> dict:
    return {key: tensor.numpy() for key, tensor in held.items()}
