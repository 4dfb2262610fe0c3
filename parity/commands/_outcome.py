"""How a command that has results ends: the report, the summary, and the status that pytest would give."""

from __future__ import annotations

from pathlib import Path

from parity.errors import ParityError
from parity.report import page
from parity.report.document import Report
from parity.report.terminal import summary


def conclude(report: Report, folder: Path | None) -> int:
    if folder:
        try:
            report.save(folder)
            page.draw(report, folder)
        except OSError as error:
            raise ParityError(f"cannot write the report in {folder}: {error}") from None
    print("\n".join(summary(report.results, report.environment.get("absent", {}), folder)))
    if any(result.verdict.failed for result in report.results):
        return 1
    for name in report.idle():
        print(f"ERROR: nothing ran on {name}")
    return 5 if report.idle() or not report.results else 0
