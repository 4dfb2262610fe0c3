"""Finding the earlier call that spoilt a process, for a check that is right in a new one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from parity.backends.base import Backend, Target
from parity.checks.base import Check, Visit, execute
from parity.checks.ops.check import OpCheck
from parity.checks.ops.trial import Trial
from parity.diagnose.locate import direct_checks
from parity.judge.causes import CAUSES
from parity.result import Action, Blame
from parity.runner.pool import WorkerPool
from parity.vocabulary import compute_dtype

_MANY_CALLS = 300


class Hunter:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._poisoners: dict[Backend, list[str]] = {}
        self._harmless: set[tuple[Target, str]] = set()

    def poisoner(self, victim: Check, earlier: Sequence[Visit]) -> str | None:
        """A kernel of the last of the `earlier` checks without which the victim is right."""
        poisoners = self._poisoners.setdefault(victim.target.backend, [])
        launched = {kernel for visit in earlier for kernel in visit.kernels}
        if known := [kernel for kernel in poisoners if kernel in launched]:
            return known[0]
        checks = [*(visit.check for visit in earlier), victim]
        if (start := self._latest_start(checks)) is None:
            return next(iter(poisoners), None)
        kernel = self._in_visit(earlier[start], checks[start + 1 :])
        poisoners += [kernel] if kernel and kernel not in poisoners else []
        return kernel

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

    def damaging(self, target: Target, kernels: Iterable[str]) -> list[Blame]:
        kernel = self._among(target, kernels)
        why = f"The process dies some time after {kernel} has run, in whichever kernel is running then."
        return [Blame(Action.FIX, kernel, CAUSES["damages_process"], why)] if kernel else []

    def blames_for_late_crash(self, trial: Trial) -> list[Blame]:
        """Blames the cause of a crash that comes only after other calls. The log then names an innocent kernel."""
        has_rival = len(trial.placement.device) > 1 or self._poisoners.get(trial.target.backend)
        if not (trial.wrong[0].answer.crashed and has_rival) or not self._pool.has_reference:
            return []
        self._pool.worker(trial.target).close()
        once = trial.alone(trial.wrong[0].sample)
        return [] if once.answers[0].crashed else self.damaging(trial.target, trial.placement.device)

    def _among(self, target: Target, kernels: Iterable[str]) -> str | None:
        """The one that a process does not survive; or else one known for it, since no log shows every launch."""
        poisoners, alone = self._poisoners.setdefault(target.backend, []), _for_one_kernel(target)
        kernels = dict.fromkeys(name for kernel in kernels for name in (kernel.removesuffix("_grad"), kernel))
        registered = self._pool.facts(target.backend).kernels
        untried = (kernel for kernel in kernels if kernel in registered and (alone, kernel) not in self._harmless)
        for kernel in sorted(untried, key=lambda candidate: candidate not in poisoners):
            if kernel in poisoners or any(map(self._spoils, direct_checks(kernel, alone)[:1])):
                poisoners += [] if kernel in poisoners else [kernel]
                return kernel
            self._harmless.add((alone, kernel))
        return next(iter(poisoners), None)

    def _in_visit(self, visit: Visit, later: Sequence[Check]) -> str | None:
        if kernel := self._among(visit.check.target, visit.kernels):
            return kernel
        if len(visit.kernels) == 1:
            return visit.kernels[0]
        if self._goes_wrong([*later, *later]):  # then it would seem to, whichever kernel had run before
            return None
        alone = ((kernel, direct_checks(kernel, _for_one_kernel(visit.check.target))[:1]) for kernel in visit.kernels)
        return next((kernel for kernel, own in alone if own and self._goes_wrong([*own, *later, *later])), None)

    def _spoils(self, check: OpCheck) -> bool:
        """Damage to memory shows only when that memory is used again. So one call works, and many do not."""
        typical = tuple(check.typical(self._pool.settings))
        once, often = (replace(check, given=typical * count, repeats=1) for count in (1, _MANY_CALLS))
        return bool(typical) and not self._loses_process(once) and self._loses_process(often)

    def _loses_process(self, check: Check) -> bool:
        worker = self._pool.worker(check.target)
        worker.close()
        try:
            return any(fault.failure.lost_worker for fault in execute(check, self._pool).faults)
        finally:
            worker.close()

    def _goes_wrong(self, checks: Sequence[Check]) -> bool:
        """Whether, in a new process, the last check fails or any loses the process. Alone, none of them does."""
        worker = self._pool.worker(checks[-1].target)
        worker.close()
        try:
            for check in checks:
                faults = execute(check, self._pool).faults
                if any(fault.failure.lost_worker for fault in faults) or (faults and check is checks[-1]):
                    return True
            return False
        finally:
            worker.close()


def _for_one_kernel(target: Target) -> Target:
    return Target(target.backend, target.backend.modes[0], compute_dtype(target.precision))
