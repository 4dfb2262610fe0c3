"""The `parity` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType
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
    names = [name for group in commands.BY_READER.values() for name in group]
    if not argv or argv[0].startswith("-"):
        parser = _Parser(prog="parity", description=_overview(), formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("--version", action="version", version=f"paddle-parity {parity.__version__}")
        parser.add_argument("command", metavar="COMMAND", help="one of those above; `parity COMMAND --help` says more")
        name = parser.parse_args(argv).command
    else:
        name = argv[0]
    if name not in names:
        raise unknown("command", name, names)
    command, arguments = _command(name), argv[argv.index(name) + 1 :]
    if name == "run" and {"-h", "--help"}.isdisjoint(arguments):  # its arguments are pytest's
        return command.run(argparse.Namespace(arguments=arguments))
    parser = _Parser(prog=f"parity {name}", description=command.__doc__)
    command.configure(parser)
    return command.run(parser.parse_args(["--help"] if name == "run" else arguments))


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"{commands.__name__}.{name}")


def _overview() -> str:
    lines = [str(parity.__doc__)]
    for reader, names in commands.BY_READER.items():
        summaries = {name: str(_command(name).__doc__).partition("\n")[0] for name in names}
        lines += ["", f"{reader}:", *(f"  {name:<11} {summary}" for name, summary in summaries.items())]
    return "\n".join(lines)
