"""What to train, as the host sends it, and the Paddle objects that every driver builds from it."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

import paddle

from parity.errors import UsageError
from parity.worker.training.code import load


@dataclass(frozen=True)
class Job:
    """The worker's side of `parity.cases.training.Workload`, which documents the fields."""

    model: dict
    loss: dict | None
    optimizer: dict
    batches: list
    mode: str
    precision: str
    seed: int
    steps: int
    steps_per_epoch: int
    weights: dict = field(default_factory=dict)  # initial parameters and buffers, by their names in the model
    held_out: list = field(default_factory=list)
    metrics: dict | None = None
    accumulate: int = 1
    by_epoch: Sequence[int] = ()
    scaler: dict | None = None  # GradScaler's arguments; None where the loss is not scaled
    options: dict = field(default_factory=dict)

    def build_model(self) -> paddle.nn.Layer:
        """A new model, in either of Paddle's modes. Call it under `unique_name.guard()`: checkpoints embed names."""
        source = load(self.model)
        model = source if isinstance(source, paddle.nn.Layer) else source()
        if not isinstance(model, paddle.nn.Layer):
            raise UsageError(f"the model must be a paddle.nn.Layer or build one, but it gave a {type(model).__name__}")
        return model

    def build_optimizers(self, model: paddle.nn.Layer) -> list:
        build = load(self.optimizer)
        names = list(inspect.signature(build).parameters)
        if "parameters" in names:
            built = build(parameters=model.parameters())
        else:
            built = build(model.parameters() if names[:1] == ["params"] else model)
        optimizers = list(built) if isinstance(built, (list, tuple)) else [built]
        if not optimizers or not all(hasattr(each, "_accumulators") for each in optimizers):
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
        return Objective(model, load(self.loss) if self.loss else None, len(self.batches[0]))


class Objective:
    """Splits a batch between a model and its loss, by what their signatures ask for."""

    def __init__(self, model: paddle.nn.Layer, loss: Callable | None, width: int) -> None:
        self.model = model
        self.loss: Any = loss() if inspect.isclass(loss) else loss
        wanted = 0 if self.loss is None else _required(self.loss, default=min(width, 2)) - 1
        self.labels = min(wanted, width)
        self.inputs = max(width - self.labels, _required(model, default=1))
        if self.inputs > width or wanted > width:
            raise UsageError(f"a batch has {width} arrays, but the model takes {self.inputs} and the loss {wanted}")

    def __call__(self, batch: Sequence, forward: Callable | None = None) -> tuple[dict, Any]:
        """The scalar losses, with their total under "loss", and the model's output."""
        output = (forward or self.model)(*batch[: self.inputs])
        value = output if self.loss is None else self.loss(output, *self.labels_of(batch))
        parts = value if isinstance(value, dict) else {"loss": value}
        if not parts or not all(hasattr(part, "stop_gradient") for part in parts.values()):
            raise UsageError(f"a loss must be a tensor or a dict of tensors, not {type(value).__name__}; pass `loss=`")
        losses = {name if name == "loss" else f"loss/{name}": _scalar(part) for name, part in parts.items()}
        if "loss" not in losses:
            first, *rest = losses.values()
            losses["loss"] = sum(rest, first)
        return losses, output

    def labels_of(self, batch: Sequence) -> Sequence:
        return batch[len(batch) - self.labels :]


def _required(function: Any, default: int) -> int:
    """How many positional arguments a function or Layer needs."""
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):
        return default
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return default
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)


def _scalar(loss: Any) -> Any:
    if "16" in str(loss.dtype):  # a scaled half-precision loss would overflow
        loss = paddle.cast(loss, "float32")
    return loss.mean() if len(loss.shape) else loss
