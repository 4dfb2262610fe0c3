"""How a command that has results ends: the report, the summary, and the status that pytest would give."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from parity.backends.base import Backend
from parity.checks.base import Check
from parity.errors import DeviceLost, UsageError
from parity.known import stale
from parity.report.document import Report
from parity.report.environment import checksum_of, describe
from parity.report.folder import Folder
from parity.report.terminal import errors, summary, unlaunched
from parity.runner.discovery import Discovery
from parity.runner.pool import WorkerPool
from parity.session import Session
from parity.settings import Settings
from parity.verdict.exit import exit_status


@contextlib.contextmanager
def reporting(path: Path | None) -> Iterator[Folder | None]:
    """Hold the report's folder from before the first check. Bad usage leaves it as it was."""
    if path is None:
        yield None
        return
    with contextlib.closing(Folder(path)) as folder:
        folder.clear()
        try:
            yield folder
        except UsageError:
            folder.restore()
            raise


@contextlib.contextmanager
def judging(settings: Settings) -> Iterator[tuple[Session, Folder | None]]:
    """The session of a command that judges, and its report's folder."""
    with reporting(settings.report) as folder, WorkerPool(settings) as pool:
        yield Session(pool), folder


def run_checks(
    checks: Iterable[Check],
    backends: Sequence[Backend],
    session: Session,
    folder: Folder | None,
    export: Sequence[Path] = (),
) -> int:
    """Run each check of a user's model, print its result, and conclude. Each must be put to the test.

    The report keeps the checksums of the `export`'s files, by which `parity merge` tells that one has changed.
    """
    planned = [replace(check, users_own=True) for check in checks]
    asked = {"named": [backend.label for backend in backends], "required": [check.id for check in planned]}
    files = {"export": {str(file): checksum_of([file]) for file in export}} if export else {}
    report = Report(describe(session.pool, Discovery(list(backends))) | asked | files, [])
    try:
        for check in planned:
            report.results.append(result := replace(session.run(check), id=check.id))
            print(f"{result.title}\n{result.describe()}\n", flush=True)
    except DeviceLost as error:
        report.errors, report.finished = [str(error)], False
    return conclude(report, folder, session.settings.known)


def conclude(report: Report, folder: Folder | None, known: Path | None = None, first: Iterable[str] = ()) -> int:
    """The report is written before anything is printed, since the terminal may have gone."""
    if folder:
        folder.finish(report)
    status, reasons = exit_status(report.run)
    outdated = stale.lines(known, report.results) if known else ()
    results = summary(report.results, report.environment.get("absent", {}), folder.path if folder else None)
    print(*first, *outdated, *unlaunched(report.unlaunched), *results, *errors(reasons), sep="\n")
    return status
