"""Putting reports together: those of a run's shards, or those of one model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from parity.errors import UsageError
from parity.report.document import Report
from parity.report.environment import checksum_of, differences
from parity.report.sign_off import checksum_of_losses, is_of_a_model
from parity.result import Result


def merge(places: Sequence[Path]) -> Report:
    reports = [(place, Report.load(place)) for place in places]
    return _of_a_model(reports) if all(is_of_a_model(report) for _, report in reports) else _of_shards(reports)


def _of_a_model(reports: Sequence[tuple[Path, Report]]) -> Report:
    """Each becomes a part, under its folder's name. The whole is green only if each part is."""
    _require_one_port(reports)
    folders = [place.resolve() if place.is_dir() else place.resolve().parent for place, _ in reports]
    names = [
        folder.name if len({folder.name for folder in folders}) == len(folders) else str(folder) for folder in folders
    ]
    joined = Report({"started": max(report.environment.get("started", "") for _, report in reports), "parts": {}}, [])
    required, gates = [], set()
    for name, (place, report) in zip(names, reports, strict=True):
        if name in joined.environment["parts"] or "parts" in report.environment:
            raise UsageError(f"{place} is given twice, or is itself a merged report; name each part once")
        if not report.finished:
            raise UsageError(f"{place} is of a run that was cut short; run it again")
        joined.environment["parts"][name] = report.environment
        joined.results += [_in_part(result, name, len(joined.environment["parts"])) for result in report.results]
        joined.errors += [f"{name}: {error}" for error in report.errors]
        # A part in which nothing ran must not hide behind the others.
        is_idle = not any(result.verdict.ran for result in report.results)
        ids = [result.id for result in report.results] or ["the whole"] if is_idle else report.run.asked.checks
        required += [f"{name}/{id}" for id in ids]
        gates |= {report.run.gate} if any(result.verdict.failed for result in report.results) else set()
    joined.environment |= {"required": required, "settings": {"gate": gates.pop() if len(gates) == 1 else "all"}}
    return joined


def _require_one_port(reports: Sequence[tuple[Path, Report]]) -> None:
    """A part that is left over from another device, or from an earlier run, must not be signed with the rest."""
    backends = {place: {result.backend for result in report.results} - {""} for place, report in reports}
    if (named := [own for own in backends.values() if own]) and not set.intersection(*named):
        parts = "; ".join(f"{place} is of {', '.join(sorted(own))}" for place, own in backends.items() if own)
        raise UsageError(f"the parts are not of one device: {parts}")
    watched = [checksum_of_losses(report.environment) for _, report in reports if "watch" in report.environment]
    for place, report in reports:
        if watched and report.environment.get("curves", {}).get("checksum") not in (None, *watched):
            raise UsageError(f"{place} is the curve of another run than the watched ones here; run parity curves again")
        # The parts may have been brought to another machine, which does not have the export.
        for file, checksum in report.environment.get("export", {}).items():
            if Path(file).is_file() and checksum_of([Path(file)]) != checksum:
                raise UsageError(f"{file} has changed since {place} was made; run parity infer again")


def _in_part(result: Result, name: str, number: int) -> Result:
    """Two parts may each have a reproducer of one kernel."""

    def moved(repro: str | None) -> str | None:
        return repro and f"repro/{number}-{Path(repro).name}"

    blames, details = (
        [replace(blame, repro=moved(blame.repro)) for blame in result.blames],
        result.details | {"part": name},
    )
    return replace(result, id=f"{name}/{result.id}", repro=moved(result.repro), blames=blames, details=details)


def _of_shards(shards: Sequence[tuple[Path, Report]]) -> Report:
    """Every shard must be there, whole."""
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
