"""The reference's own runs of a job, which checks in other modes and on other backends share."""

from __future__ import annotations

import hashlib
from dataclasses import asdict
from typing import Any

from parity import wire
from parity.cases.training import is_shipped
from parity.checks import store
from parity.judge.training.lockstep import Reference
from parity.judge.training.rounding import Rounding
from parity.runner.lab import Facts

_KEPT = 512
_runs: dict[str, dict[str, Any]] = {}


class FreeRuns:
    """A shipped workload's are kept in the store. A user's code may change unseen, so its runs last for one process."""

    def __init__(self, reference: Reference, paddle: Facts, job: dict[str, Any], **course: Any) -> None:
        self._reference, self._course, self._seed = reference, course, job["seed"]
        self._shipped = all(is_shipped(job[part]) for part in ("model", "loss", "optimizer", "metrics") if job[part])
        # Of a mode and a precision the reference sees only the rounded numbers, its attributes' width, and the noise.
        wide = job["precision"] == "float64" and job["mode"] != "static"
        seen = {**job, "mode": wide, "options": None, "scaler": None, "precision": None}
        self._job = _digest([seen, {**vars(paddle), "kernels": None}])

    def exact(self) -> dict[str, Any]:
        return self._run(None)

    def noisy(self, rounding: Rounding, bits: dict[str, int], probe: int) -> Any:
        return self._run({"rounding": asdict(rounding), "bits": bits, "probe": probe})["losses"]

    def _run(self, noisy: dict[str, Any] | None) -> dict[str, Any]:
        key = _digest([self._job, self._course, noisy])
        if key not in _runs:
            if len(_runs) == _KEPT:
                del _runs[next(iter(_runs))]
            kept = store.read(key, self._seed) if self._shipped else None
            _runs[key] = kept or self._reference("run_freely", **self._course, noisy=noisy)
            if self._shipped and not kept:
                store.write(key, self._seed, _runs[key])
        return _runs[key]


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for buffer in wire.encode(value):
        digest.update(buffer)
    return digest.hexdigest()
