"""Measure how many faults planted in sim the suite catches, beside other suites' rules.

Also counts each rule's false alarms on honest implementations. Exits with 1 if the suite raised one.
"""

from __future__ import annotations

import argparse
import contextlib
import json
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from parity.commands._options import add_settings, count, settings_from
from parity.errors import UsageError
from parity.runner.pool import WorkerPool
from parity.selftest.measure import Extent, prepare
from parity.selftest.pytorch.host import pytorch
from parity.selftest.scores import Job, Scores, merged
from parity.selftest.tables import findings, tables


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--torch", metavar="PYTHON", help="an interpreter that has PyTorch, whose kernels are then tried as honest")
    add("--per-kind", type=count, default=Extent.per_kind, metavar="N", help="faulty kernels to draw of each kind")
    add("--runs", type=count, default=Extent.runs, metavar="N", help="honest training runs; none with --op")
    add("--kind", action="extend", type=lambda text: text.split(","), metavar="KIND[,KIND]", help="plant only these")
    add("--tuning", action="store_true", help="leave out the held-out kernels and kinds")
    add("--training", action="store_true", help="measure the training runs alone")
    add("--json", type=Path, metavar="FILE", help="write every row there")
    add("--show", type=Path, nargs="+", metavar="FILE", help="measure nothing, and print the tables of these files")
    add_settings(parser, "ops", "precisions", "level", "seed", "shard", "python", "timeout")


def run(args: argparse.Namespace) -> int:
    scores = merged(args.show) if args.show else _measure(args)
    console = Console(markup=False, highlight=False, emoji=False, width=140)
    for line in findings(scores):
        console.print(line, soft_wrap=True)
    console.print(f"\nSimulated: Paddle {scores.setting['paddle']} on sim, seed {scores.setting['seed']}.\n")
    for part in tables(scores):
        console.print(part)
    return int(any(row.false_alarm for row in scores.honest))


def _measure(args: argparse.Namespace) -> Scores:
    settings = settings_from(args)
    extent = Extent(args.per_kind, args.runs, tuple(args.kind or ()), args.tuning, args.training)
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise UsageError(f"--json: {args.json} is not a file in a folder that exists")
    with contextlib.ExitStack() as stack:
        torch = stack.enter_context(pytorch(args.torch, settings.timeout)) if args.torch else None
        scores, jobs = prepare(stack.enter_context(WorkerPool(settings)), extent, torch)
        if not jobs:
            raise UsageError("there is nothing to plant in what is selected")
        try:
            _work(jobs, scores)
        finally:  # what was measured before an interruption is kept
            if args.json:
                args.json.write_text(json.dumps(scores.document(), indent=1), encoding="utf-8")
    return scores


def _work(jobs: list[Job], scores: Scores) -> None:
    columns = *Progress.get_default_columns()[1:], MofNCompleteColumn()
    with Progress(*columns, "{task.description}", console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=len(jobs))
        for job in jobs:
            progress.update(task, description=job.label)
            scores.add(job)
            progress.advance(task)
