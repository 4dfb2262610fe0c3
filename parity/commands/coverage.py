"""Show each kernel of a device by dtype: registered, checked, failing or falling back.

It runs the op checks in every dtype, or reads the results of an earlier run from its report.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import track

from parity.checks.base import execute
from parity.checks.ops.plan import plan_ops
from parity.checks.selection import Selection
from parity.commands._options import add_settings, named_backends, settings_from
from parity.errors import UsageError, unknown
from parity.report import coverage
from parity.report.document import Report
from parity.result import Result
from parity.runner.pool import WorkerPool
from parity.settings import Settings


class _Run(NamedTuple):
    label: str
    simulated: bool
    results: list[Result]
    registered: dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="REPORT", type=Path, nargs="?", help="a report's folder, or its report.json")
    add_settings(parser, "devices", "ops", "precisions", "modes", "level", "known", "arithmetic", "python", "simulate")


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    for label, simulated, results, registered in _read(args.source, settings) if args.source else _measure(settings):
        by_kernel = coverage.measure(results, registered)
        if settings.ops:  # the rest were not asked for
            by_kernel = {
                kernel: states for kernel, states in by_kernel.items() if set(states.values()) != {"registered"}
            }
        title = f"{label}{' (simulated)' * simulated}: {len(results)} checks"
        print(title, "", *coverage.table(by_kernel), "", *coverage.summary(by_kernel), "", sep="\n")
    return 0


def _measure(settings: Settings) -> Iterator[_Run]:
    console = Console(stderr=True)
    with WorkerPool(settings) as pool:
        for backend in named_backends(pool):
            wide = replace(settings, precisions=settings.precisions or backend.precisions)  # so that each is tried
            checks = list(plan_ops(Selection(wide, [backend])))
            shown = track(checks, backend.label, console=console, transient=True, disable=not console.is_terminal)
            results = [execute(check, pool, pool.known) for check in shown]
            yield _Run(backend.label, backend.simulated, results, pool.facts(backend).kernels)


def _read(source: Path, settings: Settings) -> Iterator[_Run]:
    if replace(settings, devices=()) != Settings():
        raise UsageError("a report is shown as it was run: only --device goes with it")
    report = Report.load(source)
    labels = list(dict.fromkeys(result.label for result in report.results))
    if not labels:
        raise UsageError(f"{source} holds no results")
    for name in settings.devices or labels:
        results = [
            result for result in report.results if name.lower() in (result.label.lower(), result.backend.lower())
        ]
        if not results:
            raise unknown("device in this report", name, labels)
        yield _Run(name, any(result.simulated for result in results), results, report.registered(results[0].label))
