"""What changed between two runs."""

from __future__ import annotations

from collections.abc import Sequence

from parity.report.accuracy import shown, ulps_of
from parity.result import Result, Verdict

FIXED = "Fixed"
HEADINGS = ("Newly failing", "Less accurate", "Newly falling back", "No longer run", FIXED)
_GROWTH = 2.0
_TRIFLE = 0.25  # of a budget


def compare(old: Sequence[Result], new: Sequence[Result]) -> dict[str, list[tuple[Result, str]]]:
    """Under each heading, the results that belong there, each with what happened."""
    before, after = ({result.id: result for result in results} for results in (old, new))
    changes: dict[str, list[tuple[Result, str]]] = {heading: [] for heading in HEADINGS}
    for name, result in {**before, **after}.items():
        if change := _change(before.get(name), after.get(name)):
            changes[change[0]].append((result, change[1]))
    return {heading: entries for heading, entries in changes.items() if entries}


def _change(old: Result | None, new: Result | None) -> tuple[str, str] | None:
    if new is None:
        return ("No longer run", f"was {old.verdict}") if old and old.verdict.ran else None
    if new.verdict.failed and not (old and old.verdict.failed):
        was_known = old is not None and old.verdict is Verdict.KNOWN
        return "Newly failing", f"was known, and is now worse: {new.headline}" if was_known else new.headline
    if old is None:
        return None
    if fell := sorted(set(new.placement.fallback) - set(old.placement.fallback)):
        return "Newly falling back", ", ".join(fell)
    if old.verdict.ran and not new.verdict.ran:
        return "Newly falling back" if new.verdict is Verdict.FALLBACK else "No longer run", new.headline
    if new.simulated and not old.simulated:
        return "No longer run", "now only simulated"
    if old.verdict is Verdict.PASS and new.verdict is not Verdict.PASS:
        return "Newly failing" if new.verdict.excused else "No longer run", f"{new.verdict}: {new.headline}"
    if (old.verdict.failed or old.verdict.excused) and new.verdict is Verdict.PASS:
        return FIXED, f"was {old.verdict}"
    before, after = ulps_of(old), ulps_of(new)
    if (
        before
        and after
        and (_has_grown(before.worst, after.worst, 1) or _has_grown(before.typical, after.typical, 0.5))
    ):
        worst, typical = (f"{shown(a)} to {shown(b)}" for a, b in zip(before, after, strict=True))
        return "Less accurate", f"its worst error went from {worst} ULPs, and its typical one from {typical}"
    if old.ratio is not None and new.ratio is not None and _has_grown(old.ratio, new.ratio, _TRIFLE):
        return "Less accurate", f"from {old.ratio:.2g} to {new.ratio:.2g} of its budget"
    return None


def _has_grown(before: float, after: float, trifle: float) -> bool:
    """An error counts as grown when it has more than doubled, and is no longer a trifle."""
    return after > max(_GROWTH * before, trifle)
