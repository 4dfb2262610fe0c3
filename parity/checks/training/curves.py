"""The reference's own runs of a job, which checks in other modes and on other backends share."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Any

from parity import store, wire
from parity.cases.training import is_stock
from parity.judge.training.lockstep import Reference
from parity.judge.training.rounding import Rounding
from parity.protocol.devices import Facts
from parity.protocol.training import FreeRun, Job, Probe

_MOST_IN_MEMORY = 512
_runs: dict[str, FreeRun] = {}


class FreeRuns:
    """The free runs of one job.

    Those of our own models and of Paddle's are kept in the store. A user's code may change unnoticed, so its runs are
    kept only in this process.
    """

    def __init__(self, reference: Reference, paddle: Facts, job: Job, **conditions: Any) -> None:
        self._reference, self._conditions, self._seed = reference, conditions, job.seed
        self._is_stock = all(is_stock(part) for part in (job.model, job.loss, job.optimizer, job.metrics) if part)
        # Of a mode and a precision the reference sees only the rounded numbers, its attributes' width, and the noise.
        wide = job.precision == "float64" and job.mode != "static"
        seen = replace(job, mode="", precision="", options={}, scaler=None)
        self._job = _digest([seen, wide, replace(paddle, kernels={}, known_kernels=[])])

    def exact(self) -> FreeRun:
        return self._run(None, {})

    def noisy(self, rounding: Rounding, bits: dict[str, int], number: int) -> Any:
        return self._run(Probe(rounding, number, self._seed), bits).losses

    def _run(self, probe: Probe | None, bits: dict[str, int]) -> FreeRun:
        key = _digest([self._job, self._conditions, probe, bits])
        if key not in _runs:
            if len(_runs) == _MOST_IN_MEMORY:
                del _runs[next(iter(_runs))]
            stored = store.read(key, self._seed) if self._is_stock else None
            _runs[key] = stored or self._reference("run_freely", **self._conditions, probe=probe, bits=bits)
            if self._is_stock and not stored:
                store.write(key, self._seed, _runs[key])
        return _runs[key]


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for buffer in wire.encode(value):
        digest.update(buffer)
    return digest.hexdigest()
