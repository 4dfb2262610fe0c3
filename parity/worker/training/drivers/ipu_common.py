"""What the IPU's two training drivers share."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import paddle

from parity.errors import Unsupported
from parity.protocol.training import StepRecord
from parity.worker.ipu.strategy import strategy
from parity.worker.training import tensors
from parity.worker.training.job import Job


def check_limits(job: Job, optimizers: Sequence) -> None:
    if len(optimizers) > 1:
        raise Unsupported("an IPU session has one optimizer, and this job has several")
    if len({tuple(array.shape for array in batch) for batch in job.batches}) > 1:
        raise Unsupported("an IPU program is compiled for one shape, and these batches have several")


def strategy_for(job: Job, *, training: bool, micro_batch: int = 1) -> Any:
    options = {**job.options["ipu"], "micro_batch": micro_batch, "accumulate": job.accumulate}
    if not training:
        options.update(accumulate=1, pipelining=False)
    return strategy(training=training, half=job.precision == "float16", seed=job.seed, **options)


def marked(losses: dict) -> dict:
    """Mark the loss for PopART, which differentiates whatever goes through `identity_loss`."""
    return {**losses, "loss": paddle.incubate.identity_loss(losses["loss"], "mean")}


def joined(batches: Sequence) -> list:
    """The micro-batches of an update, end to end, since one call takes them all."""
    return [np.concatenate([np.atleast_1d(array) for array in arrays]) for arrays in zip(*batches)]


def shown(job: Job, losses: dict, recorder: Any, drawn: list) -> StepRecord:
    """An update's fetches, which hold a row for each micro-batch when there are several. Gradients stay on the IPU."""
    rows = range(job.accumulate)
    micro = [tensors.each_leaf(lambda value, row=row: value[row], drawn) for row in rows] if rows[1:] else [drawn]
    means = {name: float(np.mean(value, dtype=np.float64)) for name, value in losses.items()}
    return StepRecord(means, None, [draw for batch in micro for draw in recorder.draws(batch)])


def visible(state: dict) -> dict:
    """The host's `beta1_pow_acc` receives a count of steps, and its `beta2_pow_acc` nothing."""
    return {key: value for key, value in state.items() if "_pow_acc/" not in key}
