"""What a check is, and the one way from a check to its result."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from parity.backends.base import Target
from parity.errors import Unavailable, Unsupported
from parity.known.entries import Entry, paddle_bugs
from parity.known.excuse import excuse
from parity.result import Outcome, Result, Verdict
from parity.runner.lab import Lab
from parity.runner.process import RemoteError, WorkerLost, WorkerTimeout


@dataclass(frozen=True, kw_only=True)
class Check(ABC):
    kind: str
    name: str
    target: Target
    variant: str = ""
    result_id: str = ""  # for one of many checks in a test; by default a result is named as its test is

    @property
    def id(self) -> str:
        return "-".join(filter(None, [self.name, self.variant, self.target.id]))

    @abstractmethod
    def run(self, lab: Lab) -> Outcome: ...


def execute(check: Check, lab: Lab, known: Sequence[Entry] = ()) -> Result:
    """Run a check, then hold what it found against the known failures and `--parity-strict`."""
    backend = check.target.backend
    began = time.monotonic()
    paddle = ""
    with lab.case():
        try:
            paddle = lab.facts(backend).paddle_version
            outcome = check.run(lab)
        except WorkerLost as error:
            verdict = Verdict.TIMEOUT if isinstance(error, WorkerTimeout) else Verdict.CRASH
            outcome = Outcome(verdict, str(error), kernel=error.kernel)
        except Unavailable as error:
            outcome = Outcome(Verdict.CRASH, str(error))
        except RemoteError as error:
            outcome = Outcome(Verdict.FAIL, str(error), details={"traceback": error.traceback})
        except Unsupported as error:
            outcome = Outcome(Verdict.UNSUPPORTED, str(error))
    result = Result(
        **vars(outcome),
        id=f"{check.kind}:{check.id}",
        kind=check.kind,
        name=check.name,
        variant=check.variant,
        backend=backend.name,
        device=backend.device,
        mode=check.target.mode,
        precision=check.target.precision,
        simulated=backend.simulated,
        paddle=paddle,
        seconds=round(time.monotonic() - began, 4),
    )
    if lab.settings.strict:
        result = _strictly(result)
    return excuse(result, [*known, *paddle_bugs()]) if result.verdict.failed else result


def _strictly(result: Result) -> Result:
    # An op's helper kernels are not under test; every kernel of a layer or a training run is.
    in_part = result.verdict is Verdict.PASS and result.kind != "op" and result.placement.fallback
    if result.verdict.ran and not in_part:
        return result
    why = f"{', '.join(result.placement.fallback)} fell back to the CPU" if in_part else result.message
    details = {**result.details, "lenient_verdict": result.verdict.value}
    return replace(result, verdict=Verdict.FAIL, message=f"under --parity-strict: {why}", details=details)
