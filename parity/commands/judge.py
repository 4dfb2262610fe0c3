"""Score arrays that were computed anywhere, against a bundle or for inputs of your own. It needs no Paddle.

Files are .safetensors, .npz or .npy. The exit status is 1 if a result is wrong, and 5 if one is missing or
could not have been wrong.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from parity import arrays
from parity.bundles import foreign
from parity.bundles.folder import Bundle
from parity.calls.record import Record
from parity.calls.summary import Summary
from parity.commands._options import GATE, add_settings, settings_from
from parity.commands._outcome import conclude, judging
from parity.errors import UsageError
from parity.report.document import Report
from parity.report.environment import describe
from parity.result import Result, Subject
from parity.runner.discovery import Discovery
from parity.session import Session
from parity.settings import path
from parity.vocabulary import abridged, precision_named

_MOST_SHOWN = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", type=path, metavar="RESULT", help="a file; with --bundle, also a folder")
    against = parser.add_mutually_exclusive_group(required=True)
    against.add_argument("--bundle", type=path, metavar="DIR", help="the results are for this bundle's inputs")
    against.add_argument("--op", metavar="NAME|CALL", help="such as softmax, or 'matmul(a, b, transpose_y=True)'")
    recorded = parser.add_argument_group("with --bundle")
    recorded.add_argument("--check", metavar="NAME", help="by default, each file is named as its check is")
    recorded.add_argument("--sample", metavar="NAME", help="by default, each array is named SAMPLE/TENSOR")
    own = parser.add_argument_group("with --op")
    own.add_argument("--input", action="append", default=[], type=path, metavar="FILE", help="repeatable")
    own.add_argument("--upstream", type=path, metavar="FILE", help="the results are then the inputs' gradients")
    own.add_argument("--dtype", type=precision_named, help="what the float32 inputs and results stand for")
    add_settings(parser, *GATE)


def run(args: argparse.Namespace) -> int:
    others = ("input", "upstream", "dtype", "parity_arithmetic") if args.bundle else ("check", "sample")
    for name in (name for name in others if getattr(args, name)):
        raise UsageError(f"--{name.removeprefix('parity_')} does not go with {'--bundle' if args.bundle else '--op'}")
    with judging(settings_from(args)) as (session, folder):
        results = list(_against_bundle(args, session)) if args.bundle else [_against_definition(args, session)]
        environment = describe(session.pool, Discovery([])) | {"required": [result.id for result in results]}
        return conclude(Report(environment, results), folder, session.settings.known)


def _against_bundle(args: argparse.Namespace, session: Session) -> Iterator[Result]:
    bundle, by_check = Bundle.open(args.bundle), dict[str, list[Path]]()
    for named in args.results:
        files = (
            [file for file in sorted(named.iterdir()) if file.suffix.lower() in arrays.SUFFIXES]
            if named.is_dir()
            else [named]
        )
        if not files:
            raise UsageError(f"{named} holds no {', '.join(arrays.SUFFIXES)} file")
        for file in files:
            by_check.setdefault(args.check or file.stem, []).append(file)
    for key, files in by_check.items():
        yield _concluded(session, key, *foreign.against_bundle(bundle, key, _read(files), args.sample))


def _against_definition(args: argparse.Namespace, session: Session) -> Result:
    inputs, results = _read(args.input, args.dtype), _read(args.results, args.dtype)
    upstream = list(_read([args.upstream], args.dtype).values()) if args.upstream else []
    if args.upstream and len(upstream) != 1:
        raise UsageError(f"{args.upstream} must hold one array")
    if args.dtype and args.dtype not in (operand.dtype.name for operand in inputs.values()):
        raise UsageError(f"no input holds only numbers of {args.dtype}")
    declared = session.settings.arithmetic
    record = foreign.against_definition(args.op, inputs, results, upstream[0] if upstream else None, declared)
    return _concluded(session, f"{record.sample.name}{record.sample}", [record], [])


def _read(files: Sequence[Path], dtype: str | None = None) -> dict[str, np.ndarray]:
    by_name: dict[str, np.ndarray] = {}
    for file in files:
        for name, array in arrays.read(file).items():
            name = name if name not in by_name else f"{name}_{len(by_name)}"
            by_name[name] = foreign.as_stored(array, dtype) if dtype else array
    return by_name


def _concluded(session: Session, title: str, records: Sequence[Record], missing: Sequence[str]) -> Result:
    """Decide on one check's records and print the result. `missing` has the samples that came with no results."""
    if not records:
        raise UsageError(f"the results for {title} hold no sample that has a defined answer")
    (op, sample, *_), planned = records[0].call, len(records) + len(missing)
    evidence = Summary(records).evidence(planned)
    evidence.undecided += [] if any(record.conclusive for record in records) else ["there is no number to judge"]
    subject = Subject(op.name, "op", sample.variant, backend="arrays", mode="eager", precision=sample.dtype, paddle="")
    result = session.conclude(title, subject, evidence)
    extent = f", on {len(records)} of {planned} samples" * (planned > 1)
    print(f"{result.verdict}: {title}{extent}; the worst error is {result.ratio:.3g} of its budget")
    for mismatch in result.mismatches[:_MOST_SHOWN]:
        print(f"  {mismatch}")
    if len(result.mismatches) > _MOST_SHOWN:
        print(f"  and {len(result.mismatches) - _MOST_SHOWN} more")
    if missing:
        print(f"  no results for {abridged(missing, _MOST_SHOWN)}")
    return result
