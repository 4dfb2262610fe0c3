"""What changed between two runs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import Enum

from parity.known.entries import HEADROOM
from parity.report.accuracy import shown, ulps_of
from parity.report.document import Report
from parity.result import Mismatch, Result, Severity, Verdict

_GROWTH = 2.0
_TRIFLE = 0.25  # of a budget
_BEST_TO_WORST = (
    *(Verdict.PASS, Verdict.INHERITED, Verdict.INCONCLUSIVE, Verdict.FALLBACK, Verdict.UNSUPPORTED),
    *(Verdict.KNOWN, Verdict.ERROR, Verdict.FAIL, Verdict.CRASH, Verdict.TIMEOUT),
)


class Heading(Enum):
    INCOMPLETE = "Incomplete"
    NEWLY_FAILING = "Newly failing"
    WORSE = "Failing worse"
    LESS_ACCURATE = "Less accurate"
    FALLING_BACK = "Newly falling back"
    NO_LONGER_RUN = "No longer run"
    NEW_GAP = "New, and not tested"
    FIXED = "Fixed"


def compare(old: Report, new: Report) -> dict[Heading, list[tuple[str, str]]]:
    """Under each heading, the title of everything that belongs there, and what happened to it."""
    before, after = ({result.id: result for result in report.results} for report in (old, new))
    changes: dict[Heading, list[tuple[str, str]]] = {heading: [] for heading in Heading}
    troubles = new.errors if new.finished else ["it was cut short", *new.errors]
    changes[Heading.INCOMPLETE] = [("the new run", trouble) for trouble in troubles]
    for name, result in {**before, **after}.items():
        if change := next(_changes(before.get(name), after.get(name)), None):
            changes[change[0]].append((result.title, change[1]))
    return {heading: entries for heading, entries in changes.items() if entries}


def _changes(old: Result | None, new: Result | None) -> Iterator[tuple[Heading, str]]:
    """Yields what happened to one check, the gravest first."""
    if old and new:
        yield from _verdict_changes(old, new)
        yield from ((Heading.LESS_ACCURATE, loss) for loss in _accuracy_losses(old, new))
    elif old and old.verdict.ran:
        yield Heading.NO_LONGER_RUN, f"was {old.verdict}"
    elif new and new.verdict is not Verdict.PASS:
        yield Heading.NEWLY_FAILING if _is_wrong(new) else Heading.NEW_GAP, f"{new.verdict}: {new.headline}"


def _verdict_changes(old: Result, new: Result) -> Iterator[tuple[Heading, str]]:
    is_worse = _BEST_TO_WORST.index(new.verdict) > _BEST_TO_WORST.index(old.verdict)
    transition = f"was {old.verdict}, now {new.verdict}: {new.headline}"
    if is_worse and _is_wrong(new):
        yield Heading.WORSE if old.verdict.failed and old.verdict.ran else Heading.NEWLY_FAILING, transition
    if fell := sorted(set(new.placement.fallback) - set(old.placement.fallback)):
        yield Heading.FALLING_BACK, ", ".join(fell)
    if not new.verdict.ran and (old.verdict.ran or is_worse):
        yield Heading.FALLING_BACK if new.verdict is Verdict.FALLBACK else Heading.NO_LONGER_RUN, transition
    if new.simulated and not old.simulated:
        yield Heading.NO_LONGER_RUN, "now only simulated"
    # A result lists what it inherits only if nothing else is wrong, so that may have been there all along.
    if new.verdict is not Verdict.INHERITED or old.verdict is Verdict.INHERITED:
        if (old.severity, new.severity) == (Severity.EDGE, Severity.ORDINARY) and old.verdict is new.verdict:
            yield Heading.WORSE, "ordinary inputs now go wrong too"
        if worse := [mismatch for mismatch in new.mismatches if not _was_as_bad(mismatch, old.mismatches)]:
            yield Heading.WORSE, f"{len(worse)} new or grown: {worse[0]}".partition("\n")[0]
    if _is_wrong(old) and new.verdict is Verdict.PASS:
        yield Heading.FIXED, f"was {old.verdict}"


def _is_wrong(result: Result) -> bool:
    return result.verdict.failed or result.verdict.excused


def _was_as_bad(new: Mismatch, earlier: Sequence[Mismatch]) -> bool:
    """Whether the same sample, by the same step, went wrong in this way and as much, or in a graver way."""

    def is_as_bad(old: Mismatch) -> bool:
        if _gravity(old) != _gravity(new):
            return _gravity(old) > _gravity(new)
        limit = HEADROOM * old.size if old.repeatable else math.inf
        same_kernel = new.failure.has_result or old.kernel in (None, new.kernel)
        return (old.failure, old.tensor) == (new.failure, new.tensor) and same_kernel and new.size <= limit

    sample = new.sample if new.repeatable else new.as_first_call().sample
    return any(is_as_bad(old) for old in earlier if old.sample == sample and (old.step or 0) <= (new.step or 0))


def _gravity(mismatch: Mismatch) -> tuple[bool, bool, bool]:
    """A lost process is graver than an exception, that than a wrong result, and that than a gap."""
    failure = mismatch.failure
    return failure.lost_worker, failure.of_device and not failure.has_result, failure.of_device


def _accuracy_losses(old: Result, new: Result) -> Iterator[str]:
    if not all(mismatch.repeatable for mismatch in old.mismatches):
        return
    before, after = ulps_of(old), ulps_of(new)
    if (
        before
        and after
        and (_has_grown(before.worst, after.worst, 1) or _has_grown(before.typical, after.typical, 0.5))
    ):
        worst, typical = (f"{shown(a)} to {shown(b)}" for a, b in zip(before, after, strict=True))
        yield f"its worst error went from {worst} ULPs, and its typical one from {typical}"
    if old.ratio is not None and new.ratio is not None and _has_grown(old.ratio, new.ratio, _TRIFLE):
        yield f"from {old.ratio:.2g} to {new.ratio:.2g} of its budget"


def _has_grown(before: float, after: float, trifle: float) -> bool:
    """An error counts as grown when it has more than doubled, and is no longer a trifle."""
    return after > max(_GROWTH * before, trifle)
