"""Tell whether a run's loss curve stays within the noise of some reference runs.

    parity curves npu.log --reference gpu-1.log --reference gpu-2.log

A RUN is the report of `parity watch`, a training log or a CSV file. The status is 0 within the references' noise, 1
outside it, and 5 if there is one reference and no --rtol.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from parity.checks.base import decided
from parity.commands._outcome import reporting
from parity.curves.curve import Curve
from parity.curves.reading import read
from parity.curves.verdict import evidence_of, watch_command
from parity.errors import UsageError
from parity.report.document import PAGE, Report
from parity.result import Result, Subject
from parity.settings import Settings, path
from parity.verdict.exit import exit_status


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=path, metavar="RUN")
    add("--reference", type=path, action="append", required=True, metavar="RUN", help="an honest run; repeatable")
    add("--series", metavar="NAME", help="compare this, and not the loss")
    add("--rtol", type=float, metavar="SHARE", help="allow this share of the loss, such as 0.01, at the least")
    add("--report", type=path, metavar="DIR", help="draw the curves and their band there")


def run(args: argparse.Namespace) -> int:
    _check_usage([args.run, *args.reference], args.rtol, args.report)
    own, *references = (read(place, args.series) for place in (args.run, *args.reference))
    subject = Subject(own.series, "curves", "", own.backend, "", "", "")
    result = replace(decided(subject, evidence_of(own, references, args.rtol), (), Settings()), id="curves")
    result.simulated = own.is_simulated
    if result.verdict.failed:
        result.cause = result.details["departure"]
        result.rerun = watch_command(own, result.mismatches[0].step or 0)
    compared = {"run": str(own), "references": list(map(str, references)), "checksum": own.checksum}
    started = datetime.now().astimezone().isoformat(timespec="seconds")
    report = Report({"started": started, "curves": compared}, [result])
    with reporting(args.report) as folder:
        if folder:
            folder.finish(report)
    print(*_lines(result, own, references), sep="\n")
    print(f"report: {args.report / PAGE}" if args.report else "--report DIR draws the curves with their band")
    return exit_status(report.run).status


def _check_usage(places: list[Path], rtol: float | None, report: Path | None) -> None:
    if rtol is not None and not 0 <= rtol < math.inf:
        raise UsageError(f"--rtol takes a share of the loss, such as 0.01, and not {rtol}")
    runs = [place.resolve().parent if place.name == "report.json" else place.resolve() for place in places]
    for place in (place for i, place in enumerate(runs) if place in runs[:i]):
        raise UsageError(f"{place} is given twice, and a run says nothing about itself")
    if report and report.resolve() in runs:
        raise UsageError(f"--report would overwrite {report}, which is one of the runs; name another folder")


def _lines(result: Result, own: Curve, references: list[Curve]) -> Iterator[str]:
    yield f"run: {own}"
    yield from (f"reference: {curve}" for curve in references)
    if result.verdict.failed:
        yield f"it leaves the references' noise at step {result.mismatches[0].step}: {result.cause}"
    else:
        yield "it stays within the references' noise" if result.verdict.ran else f"undecided: {result.message}"
    yield from (f"  {note}" for note in result.notes)
    if result.rerun:
        yield f"to judge the ops of that step: {result.rerun}"
