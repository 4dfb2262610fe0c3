"""Write the calls that a model makes as a list for `--parity-cases`.

MODEL is FILE.py:NAME, as for `parity check`. It is trusted code, and runs in a worker process, on the CPU.
Under AMP, which the CPU does not have, it runs on a device, and each tensor gets the dtype that the kernel got.
"""

from __future__ import annotations

import argparse
import sys

import numpy as np

from parity.backends.cpu import REFERENCE
from parity.cases.calls.apis import callable_apis
from parity.checks.training.named_model import workload_of
from parity.commands._options import add_settings, named_backends, settings_from
from parity.errors import ParityError, UsageError
from parity.runner.pool import WorkerPool
from parity.runner.process import RemoteError, WorkerLost
from parity.settings import path
from parity.vocabulary import AMP, precision_named


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", type=path, metavar="FILE", help="by default, standard output")
    parser.add_argument("--input", action="append", default=[], metavar="SHAPE[:DTYPE]", help="a random input")
    parser.add_argument("--steps", type=int, default=5, help="the most batches to run (default 5)")
    parser.add_argument("--eval", action="store_true", help="put the model in eval mode, not train mode")
    parser.add_argument("--amp", type=precision_named, metavar="LEVEL", help=f"one of {', '.join(AMP)}")
    add_settings(parser, "devices", "simulate", "python", "timeout")


def run(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise UsageError("--steps must be at least 1")
    if args.amp and args.amp not in AMP:
        raise UsageError(f"--amp takes one of {', '.join(AMP)}, not {args.amp}")
    with WorkerPool(settings_from(args)) as pool:
        backend = named_backends(pool)[0] if args.amp or pool.settings.devices else REFERENCE
        if args.amp and args.amp not in backend.precisions:
            raise UsageError(f"{backend.label} has no {args.amp}; leave out --device, and sim will stand in")
        try:
            data = workload_of(pool, args.model, args.input, args.steps).data(np.random.default_rng(0))
            request = {
                "source": str(path(args.model)),
                "batches": data.batches,
                "keys": data.keys,
                "train": not args.eval,
                "precision": args.amp or "float32",
            }
            captured = pool.worker(backend).call("parity.worker.capture:calls", apis=callable_apis(), **request)
        except (RemoteError, WorkerLost) as error:
            raise UsageError(
                f"{args.model} did not run on {'the CPU' if backend == REFERENCE else backend.label}: {error}"
            ) from None
    for api in captured["unspelt"]:
        print(f"left out: a call of paddle.{api} with an argument that a list cannot hold", file=sys.stderr)
    if not captured["lines"]:
        raise UsageError(f"{args.model} called none of the catalogue's APIs; a saved or compiled model shows no calls")
    text = "".join(line + "\n" for line in captured["lines"])
    if args.output is None:
        print(text, end="")
        return 0
    try:
        args.output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ParityError(f"cannot write {args.output}: {error.strerror}") from None
    print(f"{args.output}: {len(captured['lines'])} distinct calls")
    return 0
