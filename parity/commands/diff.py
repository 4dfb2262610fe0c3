"""Compare two reports. The exit status is 1 if anything got worse."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from parity.report.compare import Heading, compare
from parity.report.document import Report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, help="a report's folder, or its report.json")
    parser.add_argument("new", type=Path)
    parser.add_argument("--markdown", action="store_true", help="for a pull request or a job summary")


def run(args: argparse.Namespace) -> int:
    changes = compare(Report.load(args.old), Report.load(args.new))
    for heading, changed in changes.items():
        print(f"### {heading.value} ({len(changed)})\n" if args.markdown else f"{heading.value} ({len(changed)})")
        for title, what in changed:
            print(f"- {_code(title)}: {_code(what)}" if args.markdown else f"  {title}: {what}")
        print()
    if not changes:
        print("No change.")
    return int(any(heading is not Heading.FIXED for heading in changes))


def _code(text: str) -> str:
    """The text as a Markdown code span, in which nothing is markup."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {' '.join(text.split())} {fence}"
