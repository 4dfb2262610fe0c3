"""From a Layer to an export, as its user would make one."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

import paddle

from parity import protocol
from parity.worker import programs
from parity.worker.training.drivers.eager import Eager
from parity.worker.training.job import Job, build_layer
from parity.worker.training.loop import take_step


def built(code: dict, seed: int) -> Any:
    paddle.seed(seed)
    with paddle.utils.unique_name.guard():
        return build_layer(code)


def trained(job: protocol.training.Job) -> tuple[Any, list]:
    """The model after the job's steps, and its inputs from the first batch."""
    spec = Job.from_message(job)
    paddle.seed(spec.seed)
    with contextlib.closing(Eager(spec)) as driver:
        feed = driver.read(batch for step in range(spec.steps) for batch in spec.batches_of(step))
        for step in range(spec.steps):
            take_step(driver, feed, step)
    return driver.model, driver.objective.inputs_of(spec.batches[0])


def export(layer: Any, inputs: Sequence, prefix: str) -> None:
    """Save the layer for inference, with any size allowed along each input's first axis."""
    layer.eval()
    specs = [paddle.static.InputSpec([None, *operand.shape[1:]][: operand.ndim], operand.dtype) for operand in inputs]
    with programs.tracing():
        paddle.jit.save(paddle.jit.to_static(layer, specs, full_graph=True), prefix)
    layer.forward.rollback()
