"""From a workload to the job that workers take."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parity.backends.base import Target
from parity.cases.training import SCALER, Batch, Workload
from parity.checks.training import ipu
from parity.judge.arithmetic import Arithmetic
from parity.judge.formats import FORMATS, numpy_dtype
from parity.protocol.training import Job
from parity.runner.pool import WorkerPool
from parity.vocabulary import amp_level, compute_dtype

TRAINER = "parity.worker.training.reference.trainer"


def prepare(workload: Workload, target: Target, pool: WorkerPool) -> Job:
    """Data and weights are rounded here, so that the device and the reference start from the very same numbers.

    Its model is the one that the reference runs.
    """
    dtype = compute_dtype(target.precision)
    master = "float64" if dtype == "float64" else "float32"
    held = master if amp_level(target.precision) else dtype

    def rounded(array: np.ndarray, name: str) -> np.ndarray:
        if array.dtype.name not in FORMATS:
            return array
        near = FORMATS[dtype].round(array)
        with np.errstate(over="ignore"):  # under AMP, what is too large for half precision may never be cast to it
            return np.where(np.isfinite(near), near, array.astype(np.float64)).astype(numpy_dtype(name))

    def batch_of(arrays: Batch) -> Batch:
        return tuple(rounded(array, held) for array in arrays)

    data = workload.data(np.random.default_rng(pool.settings.seed))
    job = Job(
        **{name: getattr(workload, name) for name in ("loss", "optimizer", "metrics", "steps", "accumulate")},
        model=workload.reference or workload.model,
        batches=[batch_of(batch) for batch in data.batches],
        held_out=[batch_of(batch) for batch in data.held_out],
        keys=list(data.keys),
        steps_per_epoch=workload.steps_per_epoch or max(len(data.batches) // workload.accumulate, 1),
        by_epoch=list(workload.by_epoch),
        scaler={**SCALER, **workload.scaler} if target.precision in ("O1", "O2") else None,
        options=dict(workload.options),
        mode=target.mode,
        precision=target.precision,
        seed=pool.settings.seed,
        unbiased_variance=Arithmetic.declared(
            target.backend.declarations(pool.settings), ["batch_norm"]
        ).unbiased_variance,
    )
    weights = pool.reference().call(f"{TRAINER}:initial_weights", job=job, from_numpy=workload.numpy_weights)
    return replace(ipu.with_options(job), weights={name: rounded(value, master) for name, value in weights.items()})


def samples_per_step(job: Job) -> int:
    return len(np.atleast_1d(job.batches[0][0])) * job.accumulate
