"""pytest's `--parity-NAME` options, as the `--NAME` options of a command."""

from __future__ import annotations

import argparse

from parity.backends.base import Backend
from parity.errors import Unavailable
from parity.runner import discovery
from parity.runner.pool import WorkerPool
from parity.settings import Settings

GATE = ("known", "strict", "gate", "report", "arithmetic")  # every command that judges takes these
DEVICE = ("devices", "simulate", "python", "timeout")


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    """Offer these fields of `Settings`."""
    for name in names:
        option = Settings.options()[name]
        parser.add_argument(f"--{option.name}", option.flag, **option.for_parser)


def settings_from(args: argparse.Namespace) -> Settings:
    return Settings.parse({name: getattr(args, option.key, None) for name, option in Settings.options().items()})


def named_backends(pool: WorkerPool, default: str = "sim") -> list[Backend]:
    """The backends that `--device` names. One that is absent ends the command with status 5."""
    discovered = discovery.find(pool, pool.settings.devices or [default])
    for name, why in discovered.absent.items():
        raise Unavailable(f"nothing ran on {name}: {why}")
    return discovered.backends


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
