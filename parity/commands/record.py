"""Store the op checks' inputs, truths and budgets in a bundle, for `--parity-bundle` and `parity judge`.

The options select as they do for a run. No device is needed; name one only if it is `ipu` or `cpu`.
"""

from __future__ import annotations

import argparse
import sys

from rich.console import Console
from rich.progress import track

from parity.backends.cpu import REFERENCE
from parity.bundles.folder import write
from parity.bundles.recording import planned, record
from parity.commands._options import add_settings, settings_from
from parity.errors import UsageError
from parity.runner.pool import WorkerPool
from parity.settings import path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=path, metavar="DIR", help="a new folder, or an earlier bundle to replace")
    add_settings(parser, "ops", "precisions", "modes", "level", "seed", "arithmetic", "tf32", "devices", "timeout")


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    if not (checks := planned(settings)):
        raise UsageError("these options select no op check")
    with WorkerPool(settings) as pool:
        shown = track(checks, "recording", console=Console(stderr=True), disable=not sys.stderr.isatty())
        paddle = pool.facts(REFERENCE).paddle_version
        bundle = write(args.folder, settings, paddle, ((check, record(check, pool)) for check in shown))
    size = sum(file.stat().st_size for file in bundle.folder.iterdir())
    print(f"{args.folder}: {len(checks)} op checks, {size / 1e6:.1f} MB, with Paddle {paddle} as the reference")
    return 0
