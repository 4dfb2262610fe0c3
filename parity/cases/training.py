"""A training run, as data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.errors import UsageError

Batch = tuple[np.ndarray, ...]
Code = dict[str, Any]  # an object that a worker can load: see `shipped` and `parity.cases.training_code`

_MODELS = "parity.worker.training.models."
SCALER = {
    "init_loss_scaling": 1024.0,
    "incr_ratio": 2.0,
    "decr_ratio": 0.5,
    "incr_every_n_steps": 2000,
    "decr_every_n_nan_or_inf": 1,
    "use_dynamic_loss_scaling": True,
}


def shipped(name: str, /, **kwargs: Any) -> Code:
    """`"module:name"` under `parity.worker.training.models`, with keyword arguments bound."""
    module, _, attribute = name.partition(":")
    return {"module": _MODELS + module, "name": attribute, "kwargs": kwargs}


def is_shipped(code: Code) -> bool:
    """Whether it follows from the package's source alone, unlike the loaders of a user's file or saved model."""
    module = code.get("module", "")
    return module.startswith(_MODELS) and module.removeprefix(_MODELS) not in ("users", "saved")


def is_stock(code: Code) -> bool:
    """Whether it is shipped or Paddle's own, and so has none of a user's code."""
    return is_shipped(code) or code.get("module", "").startswith("paddle.")


def batched(size: int, *arrays: np.ndarray) -> list[Batch]:
    """Whole batches of `size` rows, or one smaller batch if there are not that many."""
    starts = range(0, max(len(arrays[0]) - size, 0) + 1, size)
    return [tuple(array[start : start + size] for array in arrays) for start in starts]


@dataclass(frozen=True)
class Data:
    batches: Sequence[Batch]
    held_out: Sequence[Batch] = ()  # evaluated after each epoch, and at the end
    keys: Sequence[str] = ()  # the names of a batch's arrays, if batches were given as dicts

    @classmethod
    def from_batches(cls, batches: Sequence[Any], held_out: Sequence[Any] = ()) -> Data:
        """Build it from batches that are each a tuple or a dict of arrays. Dicts may list their keys in any order."""
        keys = list(batches[0]) if batches and isinstance(batches[0], Mapping) else []

        def in_order(batch: Any) -> Batch:
            if not isinstance(batch, Mapping):
                return batch
            if keys and set(batch) != set(keys):
                raise UsageError(
                    f"one batch has the keys {', '.join(map(str, keys))}, and another {', '.join(map(str, batch))}"
                )
            return tuple(batch[key] for key in keys or batch)

        return cls(list(map(in_order, batches)), list(map(in_order, held_out)), list(map(str, keys)))


@dataclass(frozen=True)
class Workload:
    """A model, its data, and how to train it."""

    name: str
    model: Code  # () -> Layer. It takes a batch's first arrays
    loss: Code | None  # (output, *the batch's last arrays) -> tensor or dict; None where the model returns that
    optimizer: Code  # (model) or (parameters) -> optimizer or list of them, with any schedulers inside
    data: Callable[[np.random.Generator], Data]
    steps: int
    resume_at: int | None = None  # after this many steps, save and continue in a new process
    metrics: Code | None = None  # (output, *labels) -> number or dict of them, averaged over the held-out batches
    accumulate: int = 1  # batches to an update
    steps_per_epoch: int | None = None  # a cap; by default an epoch is all the batches
    by_epoch: Sequence[int] = ()  # the optimizers whose schedulers step after each epoch, not after each step
    scaler: Mapping[str, Any] = field(default_factory=dict)  # changes to SCALER, for float16 AMP
    numpy_weights: bool = True  # False keeps the model's own initialisation, as the reference draws it
    # For drivers: auto_cast (its arguments), loader (read through paddle.io.DataLoader), specs (give
    # to_static InputSpecs), build_strategy (its switches)
    options: Mapping[str, Any] = field(default_factory=dict)
    reference: Code | None = None  # what the CPU runs in place of a `model` that only the device can run
