"""How a command that has results ends: the report, the summary, and the status that pytest would give."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from parity.errors import UsageError
from parity.report.document import Report
from parity.report.folder import Folder
from parity.report.terminal import errors, summary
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
