"""Putting the reports of a run's shards together."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from parity.errors import UsageError
from parity.report.document import Report
from parity.report.environment import differences
from parity.result import Result


def merge(places: Sequence[Path], folder: Path) -> Report:
    """One report for `folder`, into which the shards' reproducers are copied. Every shard must be there, whole."""
    shards = [(place, Report.load(place)) for place in places]
    first_place, first = shards[0]
    for place, report in shards:
        if not report.environment.get("settings", {}).get("shard"):
            raise UsageError(f"{place} is not the report of a shard: it was made without --parity-shard")
        if not report.finished:
            raise UsageError(f"{place} is of a run that was cut short; finish it with --parity-continue")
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
    results = [_moved(result, place, report, folder) for place, report in shards for result in report.results]
    environment = {**first.environment, "settings": {**first.environment["settings"], "shard": None}}
    return Report(environment, sorted(results, key=lambda result: result.id))


def _moved(result: Result, place: Path, report: Report, folder: Path) -> Result:
    if not result.repro:
        return result
    name = Path(result.repro).name  # a report is data: it may name no file outside its own repro/
    source = (place if place.is_dir() else place.parent) / "repro" / name
    if not source.is_file():
        return replace(result, repro=None)
    target = Path("repro", f"shard{report.environment['settings']['shard'][0]}_{name}")
    (folder / "repro").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, folder / target)
    return replace(result, repro=target.as_posix())
