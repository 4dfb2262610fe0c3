"""Turning a failure into `known`, where all of it is listed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from parity.known.entries import Entry
from parity.result import Mismatch, Result, Verdict


def excuse(result: Result, entries: Sequence[Entry]) -> Result:
    """`known` if every wrong tensor is listed and none is worse than listed; else what is new is put first."""
    entries = [entry for entry in entries if entry.concerns(result)]
    if not entries:
        return result
    reasons, new, notes = [], [], []
    for mismatch in result.mismatches or [Mismatch("")]:  # a crash or an exception names no tensor
        listing = [entry for entry in entries if entry.covers(result, mismatch)]
        allowing = next((entry for entry in listing if _size(mismatch) <= entry.limit(mismatch)), None)
        if allowing:
            reasons.append(allowing.reason)
            continue
        new.append(mismatch)
        notes += [f"worse than the error of {entry.limit(mismatch):.3g} known from {entry.source}" for entry in listing]
    if not new:
        details = {**result.details, "listed_verdict": result.verdict.value}
        return replace(result, verdict=Verdict.KNOWN, message="; ".join(dict.fromkeys(reasons)), details=details)
    ordered = sorted(result.mismatches, key=lambda mismatch: mismatch not in new)
    if reasons:
        notes.append(f"only the first {len(new)} of these are new; the rest are known")
    return replace(result, mismatches=ordered, notes=[*result.notes, *dict.fromkeys(notes)])


def _size(mismatch: Mismatch) -> float:
    return math.inf if math.isnan(mismatch.error) else mismatch.error
