"""Eager mode, where the scheduler is resumed by itself and not through its optimizer's state."""

from __future__ import annotations

import os

import paddle

from parity.worker.training import checkpoint
from parity.worker.training.drivers.eager import Eager
from parity.worker.training.models.small import scheduler

_FILE = "scheduler.pdstate"


class Rescheduled(Eager):
    """The option `scheduler` has the scheduler's name, its arguments, and the way to resume it."""

    def save(self, folder: str) -> None:
        super().save(folder)
        paddle.save(self.optimizers[0]._learning_rate.state_dict(), os.path.join(folder, _FILE))

    def load(self, folder: str) -> None:
        super().load(folder)
        kind, arguments, way = self.job.options["scheduler"]
        state = checkpoint.read(os.path.join(folder, _FILE))
        # A scheduler takes one step as it is built.
        resumed = scheduler(
            kind, {**arguments, "last_epoch": state["last_epoch"] - 1} if way == "last_epoch" else arguments
        )
        if way == "state_dict":
            resumed.set_state_dict(state)
        elif way == "step":
            resumed.step(state["last_epoch"])
        self.optimizers[0].set_lr_scheduler(resumed)
