"""Entries that a run has outdated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from parity.known.entries import Entry, load
from parity.result import Result, Verdict

_MOST = 10


def sort_out(entries: Sequence[Entry], results: Sequence[Result]) -> tuple[list[Entry], list[Entry]]:
    """The entries whose checks now all pass, and those that match no check."""
    by_name: dict[str, list[Result]] = {}
    for result in results:
        by_name.setdefault(result.name, []).append(result)
    passing, unmatched = [], []
    for entry in entries:
        verdicts = {
            result.verdict
            for name in by_name
            if entry.names(name)
            for result in by_name[name]
            if entry.concerns(result)
        }
        if not verdicts:
            unmatched.append(entry)
        elif verdicts == {Verdict.PASS}:
            passing.append(entry)
    return passing, unmatched


def lines(file: Path, results: Sequence[Result]) -> Iterator[str]:
    for entries, state in zip(
        sort_out(load(file), results), ("now passes", "matches nothing in this run"), strict=True
    ):
        for entry in entries[:_MOST]:
            yield f"known failure {state}: {', '.join(entry.patterns['name'])} ({entry.source})"
        if len(entries) > _MOST:
            yield f"and {len(entries) - _MOST} more such entries"
