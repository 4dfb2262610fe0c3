"""Held-out results as tensors to judge, and as the metrics that people read."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import paddle

from parity.worker.code import load
from parity.worker.training import tensors
from parity.worker.training.reference.replica import Replica


def stacked(results: list) -> dict:
    """The (loss, output) of each held-out batch, as one flat array for each tensor."""
    batches = [{"held-out/loss": loss, **tensors.flatten(output, "held-out/output")} for loss, output in results]
    keys = [key for key, leaf in batches[0].items() if leaf is not None]
    return {key: np.concatenate([tensors.widen(np.ravel(batch[key])) for batch in batches]) for key in keys}


def measure(replica: Replica, results: list) -> dict:
    """The mean loss and the job's metrics. They are computed here for the device too, from its outputs."""
    job = replica.job
    sizes = [len(batch[0]) for batch in job.held_out]
    rows = [{"loss": loss} for loss, _ in results]
    metric: Any = load(job.metrics) if job.metrics else None
    metric = metric() if inspect.isclass(metric) else metric
    for row, (_, output), batch in zip(rows, results, job.held_out if metric else ()):
        arguments = tensors.each_leaf(_tensor, [output, *(replica.objective.labels_of(batch) or batch[-1:])])
        if isinstance(metric, paddle.metric.Metric):
            computed = tensors.flatten(metric.compute(*arguments), "")
            metric.update(*(np.asarray(value) for value in computed.values()))
        else:
            value = metric(*arguments)
            row.update(value if isinstance(value, dict) else {getattr(metric, "__name__", "metric"): value})
    means = {name: float(np.average([float(row[name]) for row in rows], weights=sizes)) for name in rows[0]}
    if isinstance(metric, paddle.metric.Metric):
        means.update(zip(np.atleast_1d(metric.name()).tolist(), np.atleast_1d(metric.accumulate()).tolist()))
    return means


def _tensor(leaf: Any) -> Any:
    return None if leaf is None else paddle.to_tensor(tensors.widen(leaf, "float32"))
