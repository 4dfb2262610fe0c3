"""Keep a file of known failures up to date from a run's report."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from parity.errors import ParityError, UsageError
from parity.known import stale
from parity.known.update import update
from parity.report.document import Report
from parity.result import Failure, Result, Verdict

_DEFAULT = "parity-known.toml"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["update"])
    parser.add_argument("report", type=Path, help="a report's folder, or its report.json")
    parser.add_argument("--file", "--parity-known", type=Path, help=f"default: the one the run used, else {_DEFAULT}")
    parser.add_argument("--accept", action="store_true", help="add new and grown failures to a file that has entries")
    parser.add_argument("--reason", help="for the added entries; default: what each failure says")
    parser.add_argument("--prune", action="store_true", help="remove the entries that now pass")
    parser.add_argument(
        "--narrow", action="store_true", help="cut entries of earlier versions down to what they covered"
    )


def run(args: argparse.Namespace) -> int:
    report = Report.load(args.report)
    settings = report.environment.get("settings", {})
    used, is_partial = settings.get("known"), stale.is_partial(settings)
    if is_partial and (args.prune or args.narrow):
        raise UsageError("--prune and --narrow need a run of every sample, without --parity-sample or the smoke level")
    file = args.file or Path(used if used and Path(used).is_file() else _DEFAULT)
    try:
        required = report.run.asked.checks
        results = [_with_gaps(result) if result.id in required else result for result in report.results]
        changes = update(file, results, args.accept, args.prune, args.reason, args.narrow)
    except OSError as error:
        raise ParityError(f"cannot write {file}: {error}") from None
    for result in changes.new:
        print(f"{'added' if changes.accepted else 'NEW, not added'}: {result.title}: {result.headline}")
    for entry in () if is_partial else changes.passing:
        print(f"{'removed' if args.prune else 'now passes (--prune removes it)'}: {entry.source}")
    for entry in changes.unmatched:
        print(f"matches nothing in this report, kept: {entry.source}")
    for entry in changes.wide:
        print(f"{'narrowed' if args.narrow else 'covers more than it lists (--narrow narrows it)'}: {entry.source}")
    if changes.new and not changes.accepted:
        print(f"{len(changes.new)} failure(s) are new or have grown. Fix them, or run again with --accept.")
        return 1
    print(f"{file}: {len(changes.new)} failure(s) added. Runs use it through --parity-known, or parity_known.")
    return 0


def _with_gaps(result: Result) -> Result:
    """Where a gap keeps a run from being green, it needs an entry as a failure does."""
    gaps = [gap for gap in result.gaps if gap.failure is Failure.INCONCLUSIVE]
    return replace(result, verdict=Verdict.FAIL, mismatches=[*gaps, *result.mismatches]) if gaps else result
