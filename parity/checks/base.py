"""What a check is, and the one way from a check to its result."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from parity.backends.base import Target
from parity.errors import Unavailable, Unsupported
from parity.known.entries import Entry, Known, paddle_bugs
from parity.known.excuse import Excuses
from parity.protocol.requests import gist
from parity.result import Failure, Mismatch, Result, Subject, Verdict
from parity.runner.pool import WorkerPool
from parity.runner.process import RemoteError, WorkerError, WorkerTimeout
from parity.settings import Settings
from parity.verdict.decide import decide
from parity.verdict.evidence import Evidence

INTERRUPTIONS = (WorkerError, Unavailable, Unsupported)


@dataclass(frozen=True, kw_only=True)
class Check(ABC):
    kind: str
    name: str
    target: Target
    variant: str = ""
    result_id: str = ""  # for one of many checks in a test; by default a result is named as its test is
    users_own: bool = False  # see `Evidence`

    @property
    def id(self) -> str:
        return "-".join(filter(None, [self.name, self.variant, self.target.id]))

    @abstractmethod
    def run(self, pool: WorkerPool) -> Evidence:
        """Gather evidence. To keep what it has after one of the `INTERRUPTIONS`, a check calls `interrupted`."""


class Visit(NamedTuple):
    """A check that a process has run."""

    check: Check
    kernels: list[str]


def execute(check: Check, pool: WorkerPool, known: Known | None = None) -> Result:
    """Run a check, and have its evidence decided."""
    target, backend = check.target, check.target.backend
    began = time.monotonic()
    paddle, worker = "", pool.worker(target)
    earlier = list(worker.history) if worker.alive else []
    with pool.case():
        try:
            paddle = pool.facts(backend).paddle_version
            evidence = Evidence(not_run=[f"{backend.label} has no {target.lacks}"]) if target.lacks else check.run(pool)
        except INTERRUPTIONS as error:
            evidence = interrupted(Evidence(), error)
    if on_host := [kernel for kernel in backend.on_host if kernel in evidence.placement.device]:
        evidence.notes.append(f"by the plug-in's source, {', '.join(on_host)} may compute on the host")
    worker.history.append(Visit(check, list(evidence.placement.device)))
    subject = Subject(check.name, check.kind, check.variant, backend.name, target.mode, target.precision, paddle)
    entries = [*(known.about(subject) if known else ()), *paddle_bugs().about(subject)]
    result = decided(subject, replace(evidence, users_own=check.users_own), entries, pool.settings)
    return replace(
        result,
        id=f"{check.kind}:{check.id}",
        device=backend.device,
        simulated=backend.simulated,
        seconds=round(time.monotonic() - began, 4),
        preceded_by=earlier if result.verdict.failed else [],
    )


def decided(subject: Subject, evidence: Evidence, known: Sequence[Entry], settings: Settings) -> Result:
    """The result of some evidence, as yet with no id."""
    outcome = decide(subject, evidence, known, settings.strict)
    if outcome.verdict is Verdict.INHERITED:
        outcome.details["cpu_bugs"] = _listed_for_cpu(subject, outcome.mismatches)
    return Result(**vars(outcome), **subject._asdict(), id="")


def _listed_for_cpu(subject: Subject, mismatches: Sequence[Mismatch]) -> list[str]:
    """The reasons that the list of Paddle's bugs gives for these mismatches on the CPU."""
    on_cpu = subject.on_cpu()
    return Excuses(on_cpu, paddle_bugs().about(on_cpu)).triage(mismatches).reasons


def interrupted(evidence: Evidence, error: Exception, step: int | None = None) -> Evidence:
    """The evidence so far, and what kept the check from gathering more."""
    if isinstance(error, Unsupported):
        return replace(evidence, not_run=[*evidence.not_run, str(error)])
    if not isinstance(error, WorkerError):  # its worker would not start again
        return replace(
            evidence, wrong=[*evidence.wrong, Mismatch("", step=step, note=str(error), failure=Failure.CRASH)]
        )
    failure, note, details = Failure.TIMEOUT if isinstance(error, WorkerTimeout) else Failure.CRASH, str(error), {}
    if isinstance(error, RemoteError):
        failure, note = Failure.EXCEPTION, f"raised {gist(error.raised.type, error.raised.message)}"
        details = {"traceback": error.raised.traceback}
    mismatch = Mismatch("", step=step, note=note, failure=failure, kernel=error.kernel)
    if error.in_reference or (isinstance(error, RemoteError) and error.raised.in_suite):
        where = "the reference" if error.in_reference else "paddle-parity"
        mismatch = Mismatch(
            "", step=step, note=f"an error in {where}, not in the device: {note}", failure=Failure.ERROR
        )
    return replace(evidence, wrong=[*evidence.wrong, mismatch], details={**evidence.details, **details})
