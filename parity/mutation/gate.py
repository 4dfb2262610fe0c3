"""The suite's op checks as a gate for one plug-in, with what the plug-in fails today listed as known."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from parity.backends.base import Backend
from parity.cases.ops import most_direct
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import plan_ops
from parity.checks.selection import Selection
from parity.errors import DeviceLost, Unavailable
from parity.families import OF_VIEWS
from parity.known.entries import load
from parity.known.update import update
from parity.result import Action, Result
from parity.runner.pool import WorkerPool
from parity.session import Session
from parity.vocabulary import RAW

_CONTROLS = 6


@dataclass(frozen=True)
class Catch:
    check: str
    message: str
    blamed: list[str]  # kernels


class Gate:
    """`kernels` are those whose mutants it will be asked about. It runs their checks on the plug-in as it is now.

    Unless the settings name a file of known failures, whatever fails then becomes one, as with `parity known update`.
    A check that fails even so is `unsteady`, and is left out, since it would catch any mutant. `original` is a folder
    in which the plug-in's library stays as it is now.
    """

    def __init__(self, pool: WorkerPool, backend: Backend, kernels: Collection[str], original: Path) -> None:
        self._control = replace(backend, env={**backend.env, "CUSTOM_DEVICE_ROOT": str(original)})
        self._pool, self._backend, self._registered = pool, backend, pool.facts(backend).kernels
        planned = plan_ops(Selection(pool.settings, [backend], {backend: self._registered}))
        self._checks = [check for check in planned if {*check.kernels} & self._registered.keys()]
        check_ids = {check.id for kernel in kernels for check in self._checks_of([kernel])}
        self._checks = [check for check in self._checks if check.id in check_ids]
        if not pool.settings.known:
            pool.known = load(self._accept_failures())
        self.unsteady = [check.id for check in self._checks if execute(check, pool, pool.known).verdict.failed]
        self._checks = [check for check in self._checks if check.id not in self.unsteady]

    def _accept_failures(self) -> Path:
        session, file = Session(self._pool), self._pool.scratch / "known.toml"
        update(file, [session.run(check) for check in self._checks], accept=True, prune=False, reason=None)
        return file

    def catch(self, kernels: Collection[str]) -> Catch | None:
        """The first failure among the checks of these kernels, in a process that loads the plug-in anew."""
        self._pool.release(self._backend)
        session = Session(self._pool)
        for check in self._checks_of(kernels):
            try:
                result = session.run(check)
            except (DeviceLost, Unavailable) as error:
                return Catch(check.id, str(error).partition("\n")[0], [])
            if result.verdict.failed and not self._is_unsteady(check, result):
                return Catch(check.id, result.message.partition("\n")[0], list(_blamed(result)))
        return None

    def _is_unsteady(self, check: OpCheck, result: Result) -> bool:
        """A plug-in that damages memory as it is fails now and then. So where it may have, the original is retried."""
        if not any(mismatch.failure.lost_worker or not mismatch.repeatable for mismatch in result.mismatches):
            return False
        control = replace(check, target=replace(check.target, backend=self._control))
        if any(execute(control, self._pool, self._pool.known).verdict.failed for _ in range(_CONTROLS)):
            self.unsteady.append(check.id)
            self._checks.remove(check)
        return check.id in self.unsteady

    def _checks_of(self, kernels: Collection[str]) -> list[OpCheck]:
        """The most direct come first. Any op may use a kernel that makes or writes a view."""

        def rank(check: OpCheck) -> tuple[bool, ...]:
            is_direct = any(most_direct(kernel, check.target.precision) is check.op for kernel in check.kernels)
            is_own, in_graph = bool({*check.kernels} & {*kernels}), check.target.mode != "eager"
            return not is_own, in_graph, not check.leads, not is_direct, check.kernels[0].endswith(RAW)

        is_of_views = bool({*kernels} & {*OF_VIEWS})
        own = (check for check in self._checks if {*check.kernels} & {*kernels} or (is_of_views and check.leads))
        return sorted(own, key=rank)


def _blamed(result: Result) -> Iterator[str]:
    return (blame.subject for blame in result.blames if blame.action is Action.FIX and blame.subject)
