"""What to train, as the host sends it, and the Paddle objects that every driver builds from it."""

from __future__ import annotations

import inspect

import paddle

from parity import protocol
from parity.errors import UsageError
from parity.worker.code import load
from parity.worker.training.objective import Objective


def build_layer(code: dict) -> paddle.nn.Layer:
    """`code` stands for a Layer, or for a class or a function that builds one."""
    source = load(code)
    model = source if isinstance(source, paddle.nn.Layer) else source()
    if not isinstance(model, paddle.nn.Layer):
        raise UsageError(f"the model must be a paddle.nn.Layer or build one, but it gave a {type(model).__name__}")
    return model


class Job(protocol.training.Job):
    """A job, with what a worker does with it."""

    @classmethod
    def from_message(cls, sent: protocol.training.Job) -> Job:
        return cls(**vars(sent))

    def build_model(self) -> paddle.nn.Layer:
        """A new model, in either of Paddle's modes. Call it under `unique_name.guard()`: checkpoints embed names."""
        model = build_layer(self.model)
        if self.weights and (unmatched := [name for name, _ in model.named_parameters() if name not in self.weights]):
            raise UsageError(f"the reference model has no parameter {unmatched[0]}; both must name theirs alike")
        return model

    def build_optimizers(self, model: paddle.nn.Layer) -> list:
        build = load(self.optimizer)
        names = list(inspect.signature(build).parameters)
        if "parameters" in names:
            built = build(parameters=model.parameters())
        else:
            built = build(model.parameters() if names[:1] == ["params"] else model)
        optimizers = list(built) if isinstance(built, (list, tuple)) else [built]
        if not optimizers or not all(hasattr(optimizer, "_accumulators") for optimizer in optimizers):
            raise UsageError(f"`optimizer` must return a Paddle optimizer or a list of them, but it gave {built!r}")
        return optimizers

    def batches_of(self, step: int) -> list:
        """Epochs cycle through the data; one that is capped drops the rest."""
        first = step % self.steps_per_epoch * self.accumulate
        return [self.batches[number % len(self.batches)] for number in range(first, first + self.accumulate)]

    def ends_epoch(self, step: int) -> bool:
        return (step + 1) % self.steps_per_epoch == 0

    def evaluates(self, step: int) -> bool:
        return bool(self.held_out) and (self.ends_epoch(step) or step + 1 == self.steps)

    def objective(self, model: paddle.nn.Layer) -> Objective:
        return Objective(model, load(self.loss) if self.loss else None, len(self.batches[0]), self.keys)
