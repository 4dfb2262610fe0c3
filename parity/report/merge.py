"""Putting the reports of a run's shards together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from parity.errors import UsageError
from parity.report.document import Report
from parity.report.environment import differences


def merge(places: Sequence[Path]) -> Report:
    """Every shard must be there, whole."""
    shards = [(place, Report.load(place)) for place in places]
    first_place, first = shards[0]
    for place, report in shards:
        if not report.finished:
            why = f" ({report.errors[0]})" if report.errors else ""
            raise UsageError(f"{place} is of a run that was cut short{why}; finish it with --parity-continue")
        if not report.environment.get("settings", {}).get("shard"):
            raise UsageError(f"{place} is not the report of a shard: it was made without --parity-shard")
        if changed := differences(first.environment, report.environment, across_shards=True):
            raise UsageError(f"{first_place} and {place} are not shards of one run: {changed}")
    count = first.environment["settings"]["shard"][1]
    seen = Counter(report.environment["settings"]["shard"][0] for _, report in shards)
    for problem, indices in [
        ("missing", [index for index in range(1, count + 1) if not seen[index]]),
        ("given twice", [index for index in seen if seen[index] > 1]),
    ]:
        if indices:
            raise UsageError(f"shard {', '.join(f'{index}/{count}' for index in indices)} is {problem}")
    results = [result for _, report in shards for result in report.results]
    environment = {**first.environment, "settings": {**first.environment["settings"], "shard": None}}
    errors = dict.fromkeys(error for _, report in shards for error in report.errors)
    return Report(environment, sorted(results, key=lambda result: result.id), errors=list(errors))
