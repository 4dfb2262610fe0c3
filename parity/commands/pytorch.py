"""Hold PyTorch's kernels to the suite's budgets, and measure their arithmetic. It needs no Paddle.

On a CUDA card this tries the budgets on cuBLAS and cuDNN. Exits with 1 if any result is over its budget.
"""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict

from rich.console import Console
from rich.table import Table

from parity.commands._options import add_settings, settings_from
from parity.commands.arithmetic import show
from parity.errors import Unavailable
from parity.selftest.pytorch.audit import Row, audit, plan, traits
from parity.selftest.pytorch.host import pytorch


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="as PyTorch names it: cpu (the default), cuda or cuda:1")
    parser.add_argument("--torch", default=sys.executable, metavar="PYTHON", help="an interpreter that has PyTorch")
    add_settings(parser, "ops", "precisions", "level", "seed", "timeout")


def run(args: argparse.Namespace) -> int:
    settings, rows = settings_from(args), defaultdict[tuple[str, str], Row](Row)
    with pytorch(args.torch, settings.timeout, args.device) as torch:
        print(f"PyTorch {torch.version} on {torch.card}, seed {settings.seed}")
        measurements = {tf32: traits(torch, tf32) for tf32 in (False, True)}
        for tf32, measurement in measurements.items():
            print(f"\nIts arithmetic, with TF32 {'allowed' if tf32 else 'off'}\n")
            show(measurement)
        for format, check in plan(torch, settings):
            audit(torch, settings, format, check, rows[format, "backward" if check.grad else "forward"])
    if not any(row.samples for row in rows.values()):
        raise Unavailable(f"nothing ran on {args.device}: PyTorch has none of the selected ops")
    alarms = [alarm for row in rows.values() for alarm in row.alarms]
    print("", *alarms, sep="\n")
    table = Table("Format", "Pass", "Checks", "Samples", "Alarms", "Worst share of a budget")
    for key, row in rows.items():
        table.add_row(*key, f"{row.checks:,}", f"{row.samples:,}", str(len(row.alarms)), f"{row.worst:.2f}")
    Console(markup=False, highlight=False, width=120).print(table)
    return int(bool(alarms) or any(measurement.cannot_compute for measurement in measurements.values()))
