"""Telling a device that has stopped working from a kernel that is broken."""

from __future__ import annotations

from collections import Counter

from parity.backends.base import Backend
from parity.errors import ParityError
from parity.result import Result
from parity.runner.pool import WorkerPool
from parity.runner.process import RemoteError, WorkerLost

_KERNELS = ("add", "multiply", "relu")  # a device on which any one of them works is alive
_FAILURES_IN_A_ROW = 20
_SECONDS = 60


class Health:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._failures: Counter[Backend] = Counter()

    def after(self, result: Result, backend: Backend) -> str | None:
        """Why the run should end, if this result casts doubt on the device and a fresh worker confirms it."""
        faults = [
            mismatch
            for mismatch in result.mismatches
            if mismatch.failure.of_device and (mismatch.known or result.verdict.failed)
        ]
        self._failures[backend] = self._failures[backend] + 1 if faults else 0
        if not faults:
            return None
        if not all(fault.failure.lost_worker for fault in faults):  # known or not, a lost worker may be a dead device
            if self._failures[backend] % _FAILURES_IN_A_ROW:
                return None
            self._pool.worker(backend).close()
        trouble = None
        for kernel in _KERNELS:
            if (trouble := self._trouble(backend, kernel)) is None:
                return None
        return f"{backend.label} failed a health check in a fresh worker, so the run ends here: {trouble}"

    def _trouble(self, backend: Backend, kernel: str) -> str | None:
        with self._pool.case(min(self._pool.settings.timeout, _SECONDS)):
            try:
                works = self._pool.worker(backend).call("parity.worker.health:computes", kernel=kernel)
            except (WorkerLost, RemoteError, ParityError) as error:
                return str(error)
        return None if works else f"{kernel} of three small numbers is wrong"
