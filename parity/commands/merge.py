"""Merge the reports of all the shards of a run. The exit status is that of the whole run."""

from __future__ import annotations

import argparse
from pathlib import Path

from parity.commands._outcome import conclude, reporting
from parity.report.merge import merge


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT", help="each shard's folder")
    parser.add_argument("-o", "--output", "--report", type=Path, default=Path("parity-report"), metavar="DIR")


def run(args: argparse.Namespace) -> int:
    report = merge(args.reports)
    with reporting(args.output) as folder:
        return conclude(report, folder)
