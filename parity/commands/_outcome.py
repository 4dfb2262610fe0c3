"""How a command that has results ends: the report, the summary, and the status that pytest would give."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from parity.backends.base import Backend
from parity.checks.base import Check, execute
from parity.diagnose.doctor import Doctor
from parity.errors import UsageError
from parity.report.document import Report
from parity.report.environment import describe
from parity.report.folder import Folder
from parity.report.terminal import errors, summary
from parity.runner.discovery import Discovery
from parity.runner.lab import Lab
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


def run_checks(checks: Iterable[Check], backends: Sequence[Backend], lab: Lab, folder: Folder | None) -> int:
    """Run and diagnose each, print it, and conclude."""
    named = [backend.label for backend in backends]
    report, doctor = Report(describe(lab, Discovery(list(backends))) | {"named": named}, []), Doctor(lab)
    for check in checks:
        result = doctor.diagnose(check, execute(check, lab))
        print(f"{result.title}\n{result.describe()}\n", flush=True)
        report.results.append(replace(result, id=check.id))
    return conclude(report, folder)


def conclude(report: Report, folder: Folder | None) -> int:
    if folder:
        folder.finish(report)
    status, reasons = exit_status(report.run)
    print(
        *summary(report.results, report.environment.get("absent", {}), folder.path if folder else None),
        *errors(reasons),
        sep="\n",
    )
    return status
