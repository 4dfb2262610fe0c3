"""The `parity` command."""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

import parity
from parity import commands
from parity.errors import ParityError, Unavailable, UsageError, unknown

_STATUS = {UsageError: 4, Unavailable: 5}  # for a command that ends before it has results


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle BLAS threads spin, on the cores that the workers need
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except ParityError as error:
        print(f"parity: {error}", file=sys.stderr)
        return next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 1)
    except KeyboardInterrupt:
        return 2


def _dispatch(argv: list[str]) -> int:
    names = [module.name for module in pkgutil.iter_modules(commands.__path__) if not module.name.startswith("_")]
    if argv and not argv[0].startswith("-"):
        if argv[0] not in names:
            raise unknown("command", argv[0], names)
        names = argv[:1]  # the others' imports would only slow this one down
    parser = _Parser(prog="parity", description=parity.__doc__)
    parser.add_argument("--version", action="version", version=f"paddle-parity {parity.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in names:
        command = importlib.import_module(f"{commands.__name__}.{name}")
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=command.__doc__)
        subparser.set_defaults(command=command)
        command.configure(subparser)
    if names == ["run"]:  # all its arguments are pytest's, --help included
        return command.run(argparse.Namespace(arguments=argv[1:]))
    args = parser.parse_args(argv)
    return args.command.run(args)
