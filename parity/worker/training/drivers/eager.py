"""Eager mode, in a plain dtype or under AMP."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, ContextManager, Iterable, Iterator

import numpy as np
import paddle

from parity.errors import BadCheckpoint, Unsupported
from parity.protocol.training import StepRecord, name_of
from parity.vocabulary import amp_level, compute_dtype
from parity.worker.training import checkpoint, tensors
from parity.worker.training.drivers.base import Driver
from parity.worker.training.job import Job
from parity.worker.training.patching import patched
from parity.worker.training.randomness import Recorder


class Eager(Driver):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.level, self.dtype = amp_level(job.precision), compute_dtype(job.precision)
        paddle.set_default_dtype("float64" if self.dtype == "float64" else "float32")
        with paddle.utils.unique_name.guard():
            self.model = self._build_model()
            self.optimizers = job.build_optimizers(self.model)
            if self.level == "O2":
                paddle.amp.decorate(self.model, self.optimizers, level="O2", dtype=self.dtype, master_weight=True)
            elif job.precision in ("float16", "bfloat16"):  # as O2 casts a model: its norm layers stay float32
                paddle.amp.decorate(self.model, level="O2", dtype=self.dtype)
                paddle.set_default_dtype(self.dtype)
        self.scaler = paddle.amp.GradScaler(**job.scaler) if job.scaler else None
        if self.scaler and not self.scaler.is_enable():
            raise Unsupported("Paddle turns AMP off on this device, and would compute in float32")
        self.objective = job.objective(self.model)
        self._recorder = Recorder()
        self._has_accumulators = False
        self.model.train()

    def _build_model(self) -> Any:
        model = self.job.build_model()
        for key, tensor in tensors.model_tensors(model).items():
            tensors.assign(tensor, self.job.weights[name_of(key)])
        return model

    def read(self, batches: Iterable[tuple]) -> Iterator[Any]:
        if self.job.options.get("loader"):
            return iter(paddle.io.DataLoader(_Stream(batches), batch_size=None))
        return ([paddle.to_tensor(array) for array in batch] for batch in batches)

    def step(self, batches: list) -> StepRecord:
        if tensors.needs_closure(self.optimizers[0]):
            return self._search(batches)
        step = self._backward(batches)
        for optimizer in self.optimizers:
            if self.scaler:
                self.scaler.unscale_(optimizer)
            step.gradients.update(self._gradients(optimizer))  # before the optimizer clips them in place
            self.scaler.step(optimizer) if self.scaler else optimizer.step()
        if self.scaler:
            # To print a scale that shrinks, Paddle calls float() on an array of shape [1], which NumPy 2.4 refuses.
            with patched([(paddle.Tensor, "__float__", lambda tensor: float(tensor.item()))]):
                self.scaler.update()
        self.model.clear_gradients()
        return replace(step, gradients=None) if self.job.options.get("hide_gradients") else step

    def evaluate(self, batch: Any) -> tuple[float, Any]:
        self.model.eval()
        with paddle.no_grad(), self._autocast():
            losses, output = self.objective(batch, lambda *inputs: self._forward(inputs)[0])
        self.model.train()
        return float(losses["loss"]), tensors.each_leaf(tensors.plain, output)

    def state(self) -> dict:
        if not self._has_accumulators:
            self._create_accumulators()
        held = {**tensors.model_tensors(self.model), **tensors.optimizer_tensors(self.model, self.optimizers)}
        state = {key: tensors.to_numpy(tensor) for key, tensor in held.items()}
        if self.scaler:
            scaler = self.scaler.state_dict()
            names = {"scale": "scale", "good_steps": "incr_count", "bad_steps": "decr_count"}
            state.update({f"scaler/{key}": np.reshape(scaler[name], ()) for key, name in names.items()})
        return state

    def save(self, folder: str) -> None:
        checkpoint.save(folder, self.model, self.optimizers, self.scaler)

    def load(self, folder: str) -> None:
        self.lost = checkpoint.load(folder, self.model, self.optimizers, self.scaler)

    def close(self) -> None:
        paddle.set_default_dtype("float32")

    def _forward(self, inputs: tuple) -> tuple[Any, list]:
        """The model's output, and the tensors that show what it drew."""
        with self._recorder.recording() as drawn:
            return self.objective.apply(self.model, inputs), drawn

    def _backward(self, batches: list) -> Any:
        step = StepRecord({}, {}, [])

        def forward(*inputs: Any) -> Any:
            output, drawn = self._forward(inputs)
            step.draws += self._recorder.draws(drawn)
            return output

        for batch in batches:
            with self._autocast():
                losses, _ = self.objective(batch, forward)
            loss = losses["loss"] / len(batches) if len(batches) > 1 else losses["loss"]
            (self.scaler.scale(loss) if self.scaler else loss).backward()
            for name, value in losses.items():
                step.losses[name] = step.losses.get(name, 0.0) + float(value) / len(batches)
        return step

    def _search(self, batches: list) -> StepRecord:
        """A step of an optimizer that evaluates the loss as often as it likes. The first evaluation is reported."""
        seen = []

        def closure() -> Any:
            self.model.clear_gradients()
            step = self._backward(batches)
            seen.append(StepRecord(step.losses, self._gradients(self.optimizers[0]), step.draws))
            return paddle.to_tensor(step.losses["loss"])

        self.optimizers[0].step(closure)
        return seen[0]

    def _gradients(self, optimizer: Any) -> dict:
        if self.job.options.get("hide_gradients"):  # copying them to the host would count as step time
            return {}
        owned = {id(parameter) for parameter in tensors.parameters_of(optimizer)}
        gradients = {
            name: parameter.grad for name, parameter in self.model.named_parameters() if id(parameter) in owned
        }
        arrays = {name: tensors.to_numpy(gradient) for name, gradient in gradients.items() if gradient is not None}
        if self.scaler and self.scaler._found_inf:  # a device may zero the gradients in which it found an overflow
            return {name: np.full(gradient.shape, np.nan, np.float32) for name, gradient in arrays.items()}
        return arrays

    def _autocast(self) -> ContextManager[Any]:
        if not self.level:
            return contextlib.nullcontext()
        return paddle.amp.auto_cast(level=self.level, dtype=self.dtype, **self.job.options.get("auto_cast", {}))

    def _create_accumulators(self) -> None:
        try:
            tensors.create_accumulators(self.optimizers)
        except AssertionError as error:
            raise BadCheckpoint(f"the checkpoint does not match the optimizer: {error}") from error
        self._has_accumulators = True


class _Stream(paddle.io.IterableDataset):
    def __init__(self, batches: Iterable[tuple]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[tuple]:
        return iter(self.batches)
