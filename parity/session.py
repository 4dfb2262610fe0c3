"""The one way from a check to its finished result, for pytest and for every command."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from parity.backends.base import Backend
from parity.checks.base import Check, decided, execute
from parity.checks.health import Health
from parity.checks.ops.check import OpCheck
from parity.errors import DeviceLost
from parity.result import Result, Subject
from parity.runner.pool import WorkerPool
from parity.verdict.evidence import Evidence
from parity.vocabulary import COLLECTIVE

if TYPE_CHECKING:
    from parity.diagnose.doctor import Doctor


class Session:
    """Applies the known failures, has each verdict decided, watches the device's health, and diagnoses failures."""

    def __init__(self, pool: WorkerPool) -> None:
        self.pool, self.settings, self.known = pool, pool.settings, pool.known
        self._health = Health(pool)

    def run(self, check: Check) -> Result:
        """Raises `DeviceLost` if the device has stopped working, since no later result could then be believed."""
        self.pool.turn_to(check.target.backend, keeps_ranks=check.kind == COLLECTIVE)
        result, settings = execute(check, self.pool, self.known), self.settings
        if trouble := self._health.after(result, check.target.backend):
            raise DeviceLost(f"{trouble}\n{result.title}: {result.describe()}")
        if result.verdict.failed:
            return self._doctor.diagnose(check, result)
        if result.blames:
            result = self._doctor.confirm_missing_kernels(check, result)
        wants_reproducer = settings.sample and settings.report and (settings.ops or result.verdict.excused)
        if wants_reproducer and isinstance(check, OpCheck) and result.verdict.ran:
            from parity.diagnose.requested import with_reproducer

            return with_reproducer(check, result, self.pool)
        return result

    def conclude(self, id: str, subject: Subject, evidence: Evidence, device: Backend | None = None) -> Result:
        """The result for evidence that no check gathered. A failure is retried on the `device`, if that is at hand."""
        result = self.decide(id, subject, evidence)
        return self._doctor.diagnose_observed(result, device) if result.verdict.failed else result

    def decide(self, id: str, subject: Subject, evidence: Evidence) -> Result:
        """The same result, with no diagnosis."""
        return replace(decided(subject, evidence, self.known.about(subject), self.settings), id=id)

    @cached_property
    def _doctor(self) -> Doctor:
        from parity.diagnose.doctor import Doctor  # a green run does not pay for its imports

        return Doctor(self.pool)
