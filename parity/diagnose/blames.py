"""Putting what a diagnosis has found into a result."""

from __future__ import annotations

from dataclasses import replace

from parity.backends.base import Backend
from parity.diagnose.examination import Examination
from parity.judge.causes import CAUSES, UNKNOWN
from parity.protocol.training import WrongStatement
from parity.result import Action, Blame, Failure, Result, Severity

BEYOND_THE_KERNELS = "the graph, a fusion or the state"
_PLAIN_CAUSES = {Failure.EXCEPTION: "raises", Failure.CRASH: "crashes", Failure.TIMEOUT: "hangs"}


def blamed(result: Result, examinations: list[Examination]) -> Result:
    """The result, with the first of these as its kernel and cause."""
    distinct: dict[tuple[str | None, str | None], Examination] = {}
    for examination in sorted(examinations, key=lambda examination: examination.blame.severity is Severity.EDGE):
        distinct.setdefault((examination.blame.subject, examination.blame.cause), examination)
    examinations = list(distinct.values())
    first, blames = (
        examinations[0],
        [replace(examination.blame, seen=examination.blame.seen or result.headline) for examination in examinations],
    )
    to_fix = [blame for blame in blames if blame.action is Action.FIX and blame.subject]
    diagnosis = {name: getattr(first.blame, name) for name in ("cause", "evidence", "smallest", "script")} | {
        "error_map": first.error_map,
        "kernels": list(dict.fromkeys(blame.subject for blame in to_fix)),
        "layer": first.layer or None,
        "step": next((fault.step for fault in result.faults if fault.step is not None), None),
    }
    notes = [f"first wrong in the layer {first.layer}"] if first.layer else []
    notes += [f"also wrong on its own: {blame.subject} ({blame.cause})" for blame in to_fix if blame is not blames[0]]
    notes += [
        f"it is right if {blame.subject} is declared"
        for blame in blames
        if blame.action is Action.DECLARE and not to_fix
    ]
    return replace(
        result,
        kernel=first.blame.subject if first.blame.action is Action.FIX else None,
        cause=first.blame.cause,
        repro=first.blame.repro,
        severity=first.blame.severity,
        blames=[*blames, *result.blames],
        notes=[*result.notes, *notes],
        details={**result.details, "diagnosis": diagnosis},
    )


def unfinished(result: Result, error: Exception) -> Result:
    why = f"{type(error).__name__}: {error}".partition("\n")[0]
    return replace(result, notes=[*result.notes, f"the diagnosis did not finish: {why}"])


def as_logged(result: Result) -> Blame:
    fault = result.faults[0]
    cause = CAUSES.get(_PLAIN_CAUSES.get(fault.failure, ""), UNKNOWN)
    kernel = fault.kernel or result.kernel
    own = None if kernel in result.placement.fallback and kernel not in result.placement.device else kernel
    return Blame(Action.FIX, own, cause, severity=result.severity or Severity.ORDINARY)


def of_statement(wrong: WrongStatement, part: str, how: str) -> Blame:
    """For a fault of this `part` of Paddle, which the model's owner can only avoid."""
    rewrite = f" To avoid it, {wrong.rewrite}." if wrong.rewrite else ""
    return Blame(Action.FIX, None, f"Paddle's {part} at {wrong.file}:{wrong.line}", f"{how} from there on.{rewrite}")


def no_culprit(backend: Backend, result: Result) -> Blame:
    if not backend.gradients:
        why = f"Each forward op is right alone. The fault lies in a gradient, the update, {BEYOND_THE_KERNELS}."
        return Blame(Action.FIX, None, UNKNOWN, why)
    why = f"Each of the {len(result.placement.device)} kernels that it launched is right alone."
    return Blame(Action.FIX, None, BEYOND_THE_KERNELS, why)
