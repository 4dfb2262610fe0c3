"""What the training loop needs from a way of running Paddle.

Arrays cross this interface as NumPy, in the dtype that the device holds them in (bfloat16 as uint16): the judge
derives rounding from it. State is flat, and keyed by a tensor's name in the model, never by Paddle's generated one:

    param/conv.weight    buffer/norm._mean    master/conv.weight    scaler/scale, scaler/good_steps, scaler/bad_steps
    moment1/conv.weight  (likewise every accumulator, under its key in `optimizer._accumulators`)

A driver leaves out what it cannot show; the reference then carries its own value of that key from step to step.
"""

from __future__ import annotations

import abc
from typing import Any, Iterable, Iterator, Sequence

from parity.protocol.training import StepRecord
from parity.worker.training.job import Job


class Driver(abc.ABC):
    """Builds a job's model, with `job.weights`, and its optimizers. Raises `Unsupported` for what it cannot do."""

    restores_optimizer = True  # False: `load` brings back the weights alone, and the optimizer starts afresh
    optimizers: Sequence[Any] = ()  # the loop reads their rates and steps their schedulers
    lost: Sequence[str] = ()  # the checkpoint's keys that saving again, straight after `load`, would leave out

    def __init__(self, job: Job) -> None:
        self.job = job
        self.notes: list[str] = []  # sentences for the result

    def read(self, batches: Iterable[tuple]) -> Iterator[Any]:
        """Turn tuples of arrays into what `step` and `evaluate` take. This is what reader time measures."""
        return iter(batches)

    @abc.abstractmethod
    def step(self, batches: list) -> StepRecord:
        """One update from `job.accumulate` batches, each weighing 1 / accumulate."""

    @abc.abstractmethod
    def evaluate(self, batch: Any) -> tuple[float, Any]:
        """The loss and the model's output (arrays, nested as the model nests them) in evaluation mode."""

    @abc.abstractmethod
    def state(self) -> dict:
        """A copy of the state as it is now. It is called before the first step, and after every step."""

    @abc.abstractmethod
    def save(self, folder: str) -> None:
        """Write a checkpoint with Paddle's own functions."""

    @abc.abstractmethod
    def load(self, folder: str) -> None:
        """Read a checkpoint. It is called straight after building, in a new process."""

    def close(self) -> None:  # noqa: B027
        """Undo whatever is process-wide. It is called even after an error."""
