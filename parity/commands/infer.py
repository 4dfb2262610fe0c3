"""Run an exported model through Paddle's predictor, and find the pass or the kernel that breaks it.

MODEL is the export's prefix or its folder, in Paddle 3's .json or Paddle 2's .pdmodel; or FILE.py:NAME, where NAME
builds a Layer to export. It is trusted code, and runs in worker processes.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from parity.cases.inference import Deployment
from parity.cases.training import shipped
from parity.checks.inference.check import InferenceCheck
from parity.checks.inference.files import export_at, inputs_named
from parity.checks.inference.plan import PRECISIONS
from parity.checks.selection import Selection
from parity.commands._options import DEVICE, GATE, add_settings, named_backends, settings_from
from parity.commands._outcome import judging, run_checks
from parity.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    inputs = "an .npy or .npz file, or SHAPE[:DTYPE] for random values; repeatable, in order or as NAME=..."
    parser.add_argument("--input", action="append", default=[], metavar="INPUT", help=inputs)
    passes = "an IR pass to run beside the predictor's own; repeatable"
    parser.add_argument("--pass", dest="passes", action="append", default=[], metavar="NAME", help=passes)
    add_settings(parser, "precisions", "seed", "tf32", *DEVICE, *GATE)


def run(args: argparse.Namespace) -> int:
    settings, path = settings_from(args), Path(args.model)
    for precision in set(settings.precisions) - set(PRECISIONS):
        raise UsageError(f"a predictor runs in {', '.join(PRECISIONS)}, not in {precision}")
    layer = shipped("users:part", source=str(path.absolute()), name="model") | {"call": True}
    inputs = [given for text in args.input for given in inputs_named(text)]
    export = None if ".py:" in path.name else export_at(path)
    deployment = Deployment(export or layer, inputs, args.passes)
    files = [Path(file) for file in (export.program, export.weights) if file] if export else []
    with judging(settings) as (session, folder):
        backends = named_backends(session.pool)
        targets = Selection(settings, backends).targets(["static"], settings.precisions or ["float32"])
        checks = [InferenceCheck(name=path.absolute().name, target=target, deployment=deployment) for target in targets]
        return run_checks(checks, backends, session, folder, files)
