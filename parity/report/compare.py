"""What changed between two runs."""

from __future__ import annotations

from collections.abc import Sequence

from parity.result import Result, Verdict

FIXED = "Fixed"
HEADINGS = ("Newly failing", "Less accurate", "Newly falling back", "No longer run", FIXED)
# An error counts as grown when it has doubled and is no longer a trifle beside its budget.
_GROWTH = 2.0
_TRIFLE = 0.25


def compare(old: Sequence[Result], new: Sequence[Result]) -> dict[str, list[tuple[Result, str]]]:
    """Under each heading, the results that belong there, each with what happened."""
    before, after = ({result.id: result for result in results} for results in (old, new))
    changes: dict[str, list[tuple[Result, str]]] = {heading: [] for heading in HEADINGS}
    for name, result in {**before, **after}.items():
        if change := _change(before.get(name), after.get(name)):
            changes[change[0]].append((result, change[1]))
    return {heading: found for heading, found in changes.items() if found}


def _change(old: Result | None, new: Result | None) -> tuple[str, str] | None:
    if new is None:
        return ("No longer run", f"was {old.verdict}") if old and old.verdict.ran else None
    if new.verdict.failed and not (old and old.verdict.failed):
        return "Newly failing", new.headline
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
    if old.ratio is not None and new.ratio is not None and new.ratio > max(_GROWTH * old.ratio, _TRIFLE):
        return "Less accurate", f"from {old.ratio:.2g} to {new.ratio:.2g} of its budget"
    return None
