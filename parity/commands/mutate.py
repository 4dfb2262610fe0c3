"""Put one-line slips into a plug-in's kernels, and show those that the op checks let through.

Each is built in a copy of the source, with your command. Exits with 1 if one survives.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from parity.commands._options import add_settings, count, named_backends, settings_from
from parity.errors import Unavailable, UsageError
from parity.mutation import scores
from parity.mutation.gate import Gate
from parity.mutation.scores import Fate, Row
from parity.runner.pool import WorkerPool
from parity.settings import Settings

if TYPE_CHECKING:
    from parity.mutation.mutants import Mutant


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, nargs="?", help="the plug-in's source folder")
    add("--build", metavar="COMMAND", help="a shell command that builds it, run in a copy of that folder")
    add("--library", type=Path, default=Path(), metavar="FOLDER", help="where in the copy it leaves the .so file")
    add("--files", default="*", metavar="PATTERN", help="change only these, such as 'kernels/softmax*'")
    add("--count", type=count, default=50, metavar="N", help="mutants to draw")
    add("--survivors", type=Path, metavar="FILE", help="try only those that survived in this earlier --json file")
    add("--equivalent", type=Path, metavar="FILE", help='set these aside: a line "ID" = "why" for each')
    add("--json", type=Path, metavar="FILE", help="write every mutant's fate there")
    add("--show", type=Path, nargs="+", metavar="FILE", help="try nothing, and sum up these files; later ones prevail")
    add_settings(parser, "devices", "level", "seed", "shard", "known", "arithmetic", "python", "timeout")


def run(args: argparse.Namespace) -> int:
    equivalent = scores.equivalents(args.equivalent) if args.equivalent else {}
    rows = list({row.id: row for file in args.show or () for row in scores.load(file)}.values())
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise UsageError(f"--json: {args.json} is not a file in a folder that exists")
    for row in () if args.show else _measure(args, _drawn(args, equivalent)):
        rows.append(row)
        print(f"{row.fate.value}: {row.id}", file=sys.stderr, flush=True)
        if args.json:  # what was measured before an interruption is kept
            scores.save(rows, args.json)
    print(*scores.summary(rows, equivalent), sep="\n")
    if not any(row.fate in (Fate.CAUGHT, Fate.SURVIVED) for row in rows):
        raise Unavailable("no mutant changed the library; does the command build the folder that it is run in?")
    return int(bool(scores.survivors(rows, equivalent)))


def _drawn(args: argparse.Namespace, equivalent: dict[str, str]) -> list[Mutant]:
    settings = settings_from(args)
    if not (args.source and args.build and len(settings.devices) == 1):
        raise UsageError("name the source folder, its --build command and one --device; or --show earlier results")
    if not args.source.is_dir():
        raise UsageError(f"{args.source} is not a folder")
    try:
        from parity.mutation import mutants, source
    except ModuleNotFoundError as error:
        raise Unavailable(f"it needs {error.name}: pip install 'paddle-parity[mutate]'") from None
    functions = [function for function in source.functions(args.source) if fnmatchcase(function.file, args.files)]
    if not functions:
        raise UsageError(f"no registered kernel has code in {args.source / args.files}")
    if args.survivors:
        ids = {row.id for row in scores.survivors(scores.load(args.survivors), equivalent)}
        drawn = [mutant for function in functions for mutant in mutants.mutants_of(function) if mutant.id in ids]
    else:
        drawn = mutants.draw(functions, settings.seed)[: args.count]
    return drawn[settings.shard[0] - 1 :: settings.shard[1]] if settings.shard else drawn


def _measure(args: argparse.Namespace, drawn: Sequence[Mutant]) -> Iterator[Row]:
    from parity.mutation.plugin import Plugin

    with WorkerPool(
        replace(settings_from(args), seed=Settings.seed)
    ) as pool:  # the seed draws the mutants, not the samples
        plugin = Plugin(args.source, args.build, args.library, pool.scratch)
        os.environ["CUSTOM_DEVICE_ROOT"] = str(plugin.library)
        mutated = {kernel for mutant in drawn for kernel in mutant.function.kernels}
        gate = Gate(pool, named_backends(pool)[0], mutated, plugin.original_library)
        print(f"as it is, the plug-in has {len(pool.known)} known failures", file=sys.stderr)
        for mutant in drawn:
            before, kernels = plugin.line(mutant), mutant.function.kernels
            with plugin.mutated(mutant) as compiles:
                described = mutant.id, before, plugin.line(mutant), kernels
                if not compiles or plugin.is_original:
                    yield Row(*described, Fate.SAME_CODE if compiles else Fate.BROKEN)
                elif catch := gate.catch(kernels):
                    yield Row(*described, Fate.CAUGHT, **vars(catch))
                else:
                    yield Row(*described, Fate.SURVIVED)
        for check in gate.unsteady:
            print(f"left out, since it fails without any change: {check}", file=sys.stderr)
