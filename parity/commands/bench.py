"""Time a workload's training on a device, beside the reference CPU.

Nothing is judged. The first five steps are left out, and the reference runs on one thread in float32.
"""

from __future__ import annotations

import argparse
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parity.backends.base import Backend, Target
from parity.backends.cpu import REFERENCE
from parity.cases.training import Workload
from parity.cases.workloads import Entry, catalogue
from parity.checks.training import ranks
from parity.checks.training.history import WARM_UP, History
from parity.checks.training.job import prepare, samples_per_step
from parity.commands._options import add_settings, named_backends, settings_from
from parity.errors import ParityError, UsageError, unknown
from parity.judge.training.ledger import Ledger
from parity.protocol.devices import Placement
from parity.result import Failure
from parity.runner.pool import WorkerPool
from parity.runner.process import RemoteError, WorkerLost
from parity.settings import Settings
from parity.verdict import proof
from parity.verdict.evidence import OfModel

_TIMING = "parity.worker.training.timing:train"
_TRACES = {"paddle": "trace.json", "cprofile": "trace.prof"}


@dataclass(frozen=True)
class Row:
    label: str
    timing: dict[str, float]
    remark: str


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workload", help="such as lenet, or with a variant, losses-mixup")
    add_settings(parser, "devices", "modes", "precisions", "level", "seed", "simulate", "python", "timeout", "tf32")
    parser.add_argument("--steps", type=int, default=50, metavar="N", help="timed steps (default 50)")
    parser.add_argument("--profile", choices=_TRACES, help="trace the device with paddle.profiler or cProfile")
    parser.add_argument("--output", type=Path, metavar="FILE", help="the trace (default trace.json or trace.prof)")


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    entry = _entry(args.workload, settings)
    if args.steps < 1:
        raise UsageError(f"--steps must be at least 1, not {args.steps}")
    trace = _trace_file(args)
    workload = replace(entry.workload, steps=WARM_UP + args.steps)
    with WorkerPool(settings) as pool:
        pool.warm(REFERENCE)
        targets = [target for backend in named_backends(pool) for target in _targets(entry, backend, settings)]
        if trace and len(targets) > 1:
            raise UsageError("--profile takes one device, one mode and one dtype")
        rows = [_measure(pool, workload, target, target.id, args.profile, trace) for target in targets]
        plain = {
            name: value
            for name, value in workload.options.items()
            if name not in ("ranks", "parallel", "build_strategy")
        }
        baseline = Target(REFERENCE, targets[0].mode, "float32")
        rows.append(_measure(pool, replace(workload, options=plain), baseline, f"reference-{baseline.mode}-float32"))
    print(f"{args.workload}: the mean of {args.steps} steps, after {WARM_UP} to warm up")
    _print(rows)
    if trace:
        print(f"The trace is in {trace}; profiling slowed the device's steps.")
    return 0


def _entry(name: str, settings: Settings) -> Entry:
    """The bare name of a workload that has only variants is its first."""
    trained = [entry for entry in catalogue(settings) if entry.kind == "train"]
    entries = {entry.workload.name: entry for entry in reversed(trained)}
    entries |= {"-".join(filter(None, [entry.workload.name, entry.variant])): entry for entry in trained}
    if name not in entries:
        raise unknown("workload", name, entries)
    return entries[name]


def _trace_file(args: argparse.Namespace) -> Path | None:
    if not args.profile:
        if args.output:
            raise UsageError("--output needs --profile")
        return None
    path = args.output or Path(_TRACES[args.profile])
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"--output must be a file in a folder that exists, not {path}")
    return path


def _targets(entry: Entry, backend: Backend, settings: Settings) -> list[Target]:
    modes = [mode for mode in entry.modes if mode in backend.modes]
    precisions = [name for name in entry.precisions if name in backend.precisions]
    usual = ["float32"] if "float32" in precisions else precisions[:1]
    targets = [
        Target(backend, mode, name) for mode in settings.modes or modes[:1] for name in settings.precisions or usual
    ]
    for target in targets:
        if target.mode not in modes or target.precision not in precisions:
            choices = f"modes {', '.join(modes)}; dtypes {', '.join(precisions)}"
            raise UsageError(f"this workload does not run as {target.id}. There it has {choices}")
    if not targets or not all(map(entry.applies, targets)):
        raise UsageError(f"this workload does not run on {backend.name}")
    return targets


def _measure(
    pool: WorkerPool,
    workload: Workload,
    target: Target,
    label: str,
    profiler: str | None = None,
    trace: Path | None = None,
) -> Row:
    tracing = {"profiler": profiler, "output": str(trace and trace.resolve())}
    try:
        with pool.case():
            job = prepare(workload, target, pool)
            history, placement, progress = History(samples_per_step(job)), Placement(), Progress(label, workload.steps)
            span: dict[str, Any] = {"start": 0, "stop": workload.steps, "warm_up": WARM_UP, **tracing}
            with ranks.training(pool, target.backend, job, Ledger(), loop=_TIMING, **span) as records:
                for step, record in enumerate(records):
                    placement |= record.placement
                    history.add(record, timed=step >= WARM_UP)
                    progress.reach(step + 1)
    except (RemoteError, WorkerLost) as error:
        raise ParityError(f"{label} did not train: {error}") from None
    gaps = list(proof.gaps(OfModel(), placement, target.precision, strict=False))
    remarks = [
        "simulated, so not a device's speed" if target.backend.simulated else "",
        *(gap.note for gap in gaps if gap.failure is not Failure.FALLBACK),
        f"on the CPU: {', '.join(placement.fallback)}" if placement.fallback else "",
    ]
    return Row(label, history.timing(), "; ".join(filter(None, remarks)))


class Progress:
    """One line that is rewritten on a terminal; elsewhere, a line every few seconds. The first step compiles."""

    def __init__(self, label: str, steps: int) -> None:
        self._label, self._steps, self._terminal = label, steps, sys.stderr.isatty()
        self._first = self._shown = 0.0

    def reach(self, step: int) -> None:
        now = time.monotonic()
        self._first = self._first or now
        if step > 1 and (step == self._steps or not self._shown or now - self._shown > (0.1 if self._terminal else 5)):
            left = (now - self._first) / (step - 1) * (self._steps - step)
            line = f"{self._label}: step {step} of {self._steps}, {left:.0f} s left"
            ending = "\033[K\r" if self._terminal and step < self._steps else "\033[K\n" if self._terminal else "\n"
            print(line, end=ending, file=sys.stderr, flush=True)
            self._shown = now


def _print(rows: list[Row]) -> None:
    width, reference = max(len(row.label) for row in rows), rows[-1].timing["samples_per_second"]
    print(f"{'':<{width}}  reader ms    step ms  samples/s  speed")
    for row in rows:
        reader, step, speed = (row.timing[key] for key in ("reader_seconds", "step_seconds", "samples_per_second"))
        figures = f"{reader * 1e3:9.3f}  {step * 1e3:9.3f}  {speed:9.0f}  {speed / reference:4.2f}x"
        print(f"{row.label:<{width}}  {figures}  {row.remark}".rstrip())
