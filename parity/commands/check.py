"""Check one model on a device, and diagnose what is wrong, without pytest.

MODEL is FILE.py:NAME, where NAME builds a Layer or a tuple (layer, batches[, loss[, optimizer]]); or it is the path
that was given to paddle.jit.save. It is trusted code, and runs in worker processes.
"""

from __future__ import annotations

import argparse

from parity.checks.selection import Selection
from parity.checks.training.check import TrainingCheck
from parity.checks.training.named_model import workload_of
from parity.commands._options import DEVICE, GATE, add_settings, named_backends, settings_from
from parity.commands._outcome import judging, run_checks
from parity.errors import UsageError
from parity.vocabulary import AMP, FLOATS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--input", action="append", default=[], metavar="SHAPE[:DTYPE]", help="a random input")
    parser.add_argument("--steps", type=int, default=5, help="training steps (default 5)")
    parser.add_argument("--reference", metavar="MODEL", help="for the CPU to run, if MODEL has an op that it lacks")
    add_settings(parser, "precisions", "modes", "seed", "tf32", "cinn", *DEVICE, *GATE)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    if args.steps < 1:
        raise UsageError("--steps must be at least 1")
    with judging(settings) as (session, folder):
        backends = named_backends(session.pool)
        workload = workload_of(session.pool, args.model, args.input, args.steps, args.reference)
        if ".py:" not in args.model:
            print("This trains the export. To run it as a deployment does, use `parity infer`.\n", flush=True)
        precisions = (*FLOATS, *AMP) if settings.precisions else ["float32"]
        targets = (
            target
            for backend in backends
            for target in Selection(settings, [backend]).targets(settings.modes or backend.modes[:1], precisions)
        )
        checks = [
            TrainingCheck(kind="train", name=workload.name, target=target, workload=workload) for target in targets
        ]
        return run_checks(checks, backends, session, folder)
