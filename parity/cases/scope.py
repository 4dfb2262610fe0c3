"""What the catalogue aims to cover, and the parts of that which it leaves out."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Unchecked:
    """One `[[unchecked]]` table of a file in `unchecked/`."""

    reason: str
    apis: tuple[str, ...] = ()  # paths under `paddle`
    kernels: tuple[str, ...] = ()


def unchecked() -> list[Unchecked]:
    tables = [table for file in sorted(_HERE.glob("unchecked/*.toml")) for table in _read(file).get("unchecked", [])]
    return [Unchecked(table.pop("reason"), **{key: tuple(names) for key, names in table.items()}) for table in tables]


def vendor_kernels() -> set[str]:
    """The kernels that hardware vendors have written for their own devices."""
    return set(_read(_HERE / "vendor_kernels.toml")["kernels"].split())


def _read(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text(encoding="utf-8"))
