"""Finding the earlier call that spoilt a process, for a check that is right in a new one."""

from __future__ import annotations

from collections.abc import Sequence

from parity.backends.base import Backend, Target
from parity.checks.base import Check, Visit, execute
from parity.diagnose.locate import direct_checks
from parity.runner.lab import Lab
from parity.vocabulary import compute_dtype


class Hunter:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._found: dict[Backend, list[str]] = {}

    def poisoner(self, victim: Check, earlier: Sequence[Visit]) -> str | None:
        """A kernel of the last of the `earlier` checks without which the victim is right."""
        found = self._found.setdefault(victim.target.backend, [])
        launched = {kernel for visit in earlier for kernel in visit.kernels}
        if known := [kernel for kernel in found if kernel in launched]:
            return known[0]
        checks = [*(visit.check for visit in earlier), victim]
        if (start := self._latest_start(checks)) is None:
            return None
        found += self._among(earlier[start], checks[start + 1 :])
        return found[-1] if found and found[-1] in launched else None

    def _latest_start(self, checks: Sequence[Check]) -> int | None:
        """Ever further back until the failure recurs, and then by halves."""
        sound, step = len(checks) - 1, 1
        while not self._goes_wrong(checks[(spoilt := max(sound - step, 0)) :]):
            if spoilt == 0:
                return None
            sound, step = spoilt, 2 * step
        while sound - spoilt > 1:
            middle = (spoilt + sound) // 2
            spoilt, sound = (middle, sound) if self._goes_wrong(checks[middle:]) else (spoilt, middle)
        return spoilt

    def _among(self, visit: Visit, later: Sequence[Check]) -> list[str]:
        if len(visit.kernels) == 1:
            return visit.kernels
        backend, dtype = visit.check.target.backend, compute_dtype(visit.check.target.precision)
        target = Target(backend, backend.modes[0], dtype)
        alone = ((kernel, direct_checks(kernel, target)[:1]) for kernel in visit.kernels)
        return next(([kernel] for kernel, own in alone if own and self._goes_wrong([*own, *later, *later])), [])

    def _goes_wrong(self, checks: Sequence[Check]) -> bool:
        """Whether, in a new process, the last check fails or any loses the process. Alone, none of them does."""
        worker = self._lab.worker(checks[-1].target)
        worker.close()
        try:
            for check in checks:
                faults = execute(check, self._lab).faults
                if any(each.failure.lost_worker for each in faults) or (faults and check is checks[-1]):
                    return True
            return False
        finally:
            worker.close()
