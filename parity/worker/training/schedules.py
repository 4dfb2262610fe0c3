"""Learning rates, read and advanced in one way for every driver and for the reference."""

from __future__ import annotations

from typing import Sequence

from paddle.optimizer import lr

from parity.worker.training.job import Job


def rates(optimizers: Sequence) -> dict:
    held = [optimizer._learning_rate for optimizer in optimizers]
    return {f"rate/{index}": float(rate() if callable(rate) else rate) for index, rate in enumerate(held)}


def advance(job: Job, optimizers: Sequence, step: int, loss: float) -> None:
    """Step each scheduler that is due after `step`; one that optimizers share, once."""
    due = {
        id(optimizer._learning_rate): optimizer._learning_rate
        for index, optimizer in enumerate(optimizers)
        if index not in job.by_epoch or job.ends_epoch(step)
    }
    for schedule in due.values():
        if isinstance(schedule, lr.ReduceOnPlateau):
            schedule.step(loss)
        elif isinstance(schedule, lr.LRScheduler):
            schedule.step()
