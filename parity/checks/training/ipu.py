"""What a job's IPU options mean for the reference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backends.base import Target
from parity.errors import UsageError, unknown
from parity.protocol.training import Job

_DEFAULTS = {"micro_batch": 0, "num_ipus": 1, "pipelining": False, "half_partials": False, "stochastic_rounding": False}


def with_options(job: Job) -> Job:
    """The job with every IPU option filled in, and each batch cut into micro-batches whose gradients accumulate."""
    given = job.options.get("ipu", {})
    _check(given)
    options = {**_DEFAULTS, **given}
    job = replace(job, options={**job.options, "ipu": options})
    if size := options["micro_batch"]:
        rows = {len(array) if array.ndim else 1 for batch in job.batches for array in batch}
        if len(rows) > 1 or min(rows) % size:
            raise UsageError(f"micro_batch={size} must divide the one size that all batches have, not {sorted(rows)}")
        parts = rows.pop() // size
        pieces = [zip(*(np.split(array, parts) for array in batch), strict=True) for batch in job.batches]
        job = replace(job, batches=[micro for batch in pieces for micro in batch], accumulate=job.accumulate * parts)
    stages = 2 * options["num_ipus"] - 1  # each IPU has a forward and a backward stage, but the last joins them
    if options["pipelining"] and not 1 < stages <= job.accumulate:
        raise UsageError(
            "pipelining needs num_ipus of 2 or more, and 2 * num_ipus - 1 micro-batches in an update; "
            f"there are {options['num_ipus']} and {job.accumulate}"
        )
    return job


def has_half_partials(job: Job, target: Target) -> bool:
    return target.backend.driver == "ipu" and job.options["ipu"]["half_partials"]


def _check(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in _DEFAULTS:
            raise unknown("IPU option", name, _DEFAULTS)
        switch = isinstance(_DEFAULTS[name], bool)
        if type(value) is not type(_DEFAULTS[name]) or (not switch and value < 1):
            allowed = "True or False" if switch else "a whole number, at least 1"
            raise UsageError(f"the IPU option {name} must be {allowed}, not {value!r}")
