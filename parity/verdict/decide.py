"""The one function that gives a verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.known.entries import Entry
from parity.known.excuse import Excuses
from parity.result import Action, Blame, Failure, Mismatch, Outcome, Severity, Subject, Verdict
from parity.verdict import proof
from parity.verdict.evidence import Evidence

_AS_ON_CPU = "Paddle's CPU is wrong in the same way"
# Where a check went wrong in several ways, the first of these gives the verdict.
_FAILED = {
    **dict.fromkeys([Failure.VALUE, Failure.SHAPE, Failure.DTYPE, Failure.EXCEPTION, Failure.BAD_LINE], Verdict.FAIL),
    Failure.CRASH: Verdict.CRASH,
    Failure.TIMEOUT: Verdict.TIMEOUT,
    Failure.ERROR: Verdict.ERROR,
}
_UNTESTED = {
    Failure.FALLBACK: Verdict.FALLBACK,
    Failure.UNSUPPORTED: Verdict.UNSUPPORTED,
    Failure.INCONCLUSIVE: Verdict.INCONCLUSIVE,
}


def decide(subject: Subject, evidence: Evidence, known: Sequence[Entry] = (), strict: bool = False) -> Outcome:
    """The verdict on one check, from its evidence, the known failures and the policy alone.

    From worst to best: a mismatch that no entry covers fails the check; a gap in the test leaves it untested;
    then come `known`, `inherited` and `pass`. Under `strict`, each gap is a mismatch. In a user's own model or op, so
    is an error that the CPU shares, unless it is only in the last digits.
    """
    excuses, wrong, inherited = Excuses(subject, known), list(evidence.wrong), evidence.inherited
    if evidence.users_own:
        wrong += [_as_shared(mismatch) for mismatch in inherited if not mismatch.slight]
    gaps = [*_gaps(subject, evidence, strict), *map(_unaudited, filter(excuses.needs_audit, evidence.wrong))]
    gaps.sort(key=lambda gap: list(_UNTESTED).index(gap.failure))
    if strict:
        wrong, gaps = wrong + [replace(gap, note=f"under --parity-strict: {gap.note}") for gap in gaps], []
    accepted = [gap for gap in gaps if excuses.accepts(gap)]
    gaps, triage = [gap for gap in gaps if gap not in accepted], excuses.triage(wrong + accepted)

    def outcome(verdict: Verdict, message: str, mismatches: list[Mismatch], kernel: str | None = None) -> Outcome:
        fields = {name: getattr(evidence, name) for name in ("ratio", "placement", "left_out", "details")}
        notes, trial = [*evidence.notes, *triage.notes], evidence.trial if verdict.failed else None
        deciding = [mismatch for mismatch in mismatches if not mismatch.known] or mismatches
        fields["severity"] = Severity.from_edges(mismatch.edge for mismatch in deciding) if deciding else None
        fields |= {"blames": _kernels_to_register(evidence), "gaps": gaps}
        return Outcome(
            verdict, message, mismatches, kernel=kernel or evidence.kernel, notes=notes, trial=trial, **fields
        )

    if triage.new:
        new = sorted(triage.new, key=_precedence)
        verdict = _FAILED.get(new[0].failure, Verdict.FAIL)
        suspect = None if evidence.kernel and new[0].failure.of_device else new[0].kernel
        failed = outcome(verdict, _described_with_call(new[0], evidence), new + triage.excused, suspect)
        return replace(failed, kernel=None) if verdict is Verdict.ERROR else failed
    if gaps:
        reasons = [gap.note for gap in gaps if gap.failure is gaps[0].failure]
        return outcome(_UNTESTED[gaps[0].failure], "; ".join(dict.fromkeys(reasons)), triage.excused, gaps[0].kernel)
    if triage.excused:
        return outcome(Verdict.KNOWN, "; ".join(triage.reasons), triage.excused)
    if inherited:
        message = f"{_AS_ON_CPU}: {_described_with_call(inherited[0], evidence)}"
        return outcome(Verdict.INHERITED, message, inherited)
    return outcome(Verdict.PASS, "", [])


def _gaps(subject: Subject, evidence: Evidence, strict: bool) -> Iterator[Mismatch]:
    """Yields each way in which the check fell short of a test of the device."""
    yield from (_without_kernel(mismatch) for mismatch in evidence.missing_kernel)
    yield from (Mismatch("", note=why, failure=Failure.UNSUPPORTED) for why in evidence.not_run)
    yield from (Mismatch("", note=why, failure=Failure.INCONCLUSIVE) for why in evidence.undecided)
    if evidence.right or any(mismatch.failure.has_result for mismatch in (*evidence.wrong, *evidence.inherited)):
        yield from proof.gaps(evidence.under_test, evidence.placement, subject.precision, strict)
    elif not (evidence.wrong or evidence.missing_kernel or evidence.not_run or evidence.undecided):
        refusals = [f"refused, as on the CPU: {mismatch.note}" for mismatch in evidence.inherited]
        yield Mismatch("", note=[*refusals, "no sample has a defined answer"][0], failure=Failure.UNSUPPORTED)


def _as_shared(mismatch: Mismatch) -> Mismatch:
    return replace(mismatch, shared=True, note="; ".join(filter(None, [mismatch.note, _AS_ON_CPU])))


def _unaudited(mismatch: Mismatch) -> Mismatch:
    note = f"Paddle's Python has a listed bug on {mismatch.sample}, and the device's kernels could not be judged apart"
    return Mismatch("", note=note, failure=Failure.INCONCLUSIVE, edge=mismatch.edge)


def _without_kernel(mismatch: Mismatch) -> Mismatch:
    note = f"it goes wrong only because the device has no {mismatch.kernel}"
    return Mismatch("", note=note, failure=Failure.FALLBACK, kernel=mismatch.kernel, edge=mismatch.edge)


def _kernels_to_register(evidence: Evidence) -> list[Blame]:
    examples = {
        mismatch.kernel: mismatch
        for mismatch in sorted(reversed(evidence.missing_kernel), key=lambda mismatch: not mismatch.edge)
    }
    return [
        Blame(Action.REGISTER, kernel, "a missing kernel", severity=Severity.from_edges([example.edge])).showing(
            example
        )
        for kernel, example in examples.items()
    ]


def _precedence(mismatch: Mismatch) -> int:
    """Mismatches that lead to one verdict keep their order, and a gap comes after all that went wrong."""
    verdicts = list(dict.fromkeys(_FAILED.values()))
    return verdicts.index(_FAILED[mismatch.failure]) if mismatch.failure in _FAILED else len(verdicts)


def _described_with_call(mismatch: Mismatch, evidence: Evidence) -> str:
    return ": ".join(filter(None, [evidence.calls.get(mismatch.sample or ""), str(mismatch)]))
