"""The reference's own runs of a job, which checks in other modes and on other backends share."""

from __future__ import annotations

import hashlib
from dataclasses import asdict
from typing import Any

from parity import wire
from parity.judge.training.lockstep import Reference
from parity.judge.training.rounding import Rounding

_KEPT = 512
_runs: dict[bytes, dict[str, Any]] = {}


class FreeRuns:
    def __init__(self, reference: Reference, job: dict[str, Any], **course: Any) -> None:
        self._reference, self._course = reference, course
        # The reference is the same in every mode; of a precision it sees only the rounded numbers, and the noise.
        self._job = _digest({**job, "mode": None, "options": None, "scaler": None, "precision": None})

    def exact(self) -> dict[str, Any]:
        return self._run(None)

    def noisy(self, rounding: Rounding, bits: dict[str, int], probe: int) -> Any:
        return self._run({"rounding": asdict(rounding), "bits": bits, "probe": probe})["losses"]

    def _run(self, noisy: dict[str, Any] | None) -> dict[str, Any]:
        key = _digest([self._job, self._course, noisy])
        if key not in _runs:
            if len(_runs) == _KEPT:
                del _runs[next(iter(_runs))]
            _runs[key] = self._reference("run_freely", **self._course, noisy=noisy)
        return _runs[key]


def _digest(value: Any) -> bytes:
    digest = hashlib.sha256()
    for buffer in wire.encode(value):
        digest.update(buffer)
    return digest.digest()
