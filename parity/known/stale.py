"""Entries that a run has outdated."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from parity.known.entries import Entry, Known, load
from parity.result import Result, Verdict

_MOST_SHOWN = 10


def stale_entries(known: Known, results: Sequence[Result]) -> tuple[list[Entry], list[Entry]]:
    """The entries whose checks now all pass, and those that match no check."""
    verdicts: dict[Entry, set[Verdict]] = {entry: set() for entry in known}
    for result in results:
        for entry in known.about(result.subject):
            verdicts[entry].add(result.verdict)
    return [entry for entry in known if verdicts[entry] == {Verdict.PASS}], [
        entry for entry in known if not verdicts[entry]
    ]


def lines(file: Path, results: Sequence[Result]) -> Iterator[str]:
    passing, unmatched = stale_entries(load(file), results)
    for entries, state in ((passing, "now passes"), (unmatched, "matches nothing in this run")):
        for entry in entries[:_MOST_SHOWN]:
            yield f"known failure {state}: {', '.join(entry.patterns['name'])} ({entry.source})"
        if len(entries) > _MOST_SHOWN:
            yield f"and {len(entries) - _MOST_SHOWN} more such entries"


def is_partial(settings: Mapping[str, Any]) -> bool:
    """Whether a run left out samples that an entry may list, so that a pass says nothing of the entry."""
    return bool(settings.get("sample")) or settings.get("level") == "smoke"
