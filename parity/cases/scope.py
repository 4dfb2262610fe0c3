"""What the catalogue aims to cover, and the parts of that which it leaves out."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.cases.op import Op
from parity.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_HERE = Path(__file__).parent
# Their functions share names with others: `add` is not `sparse.add`, and `uniform` is not `distribution.Uniform`.
_NAMED_IN_FULL = ("sparse.", "distribution.")


@dataclass(frozen=True)
class Unchecked:
    """One `[[unchecked]]` table of a file in `unchecked/`."""

    reason: str
    apis: tuple[str, ...] = ()  # paths under `paddle`
    kernels: tuple[str, ...] = ()


def unchecked() -> list[Unchecked]:
    tables = [table for file in sorted(_HERE.glob("unchecked/*.toml")) for table in _read(file).get("unchecked", [])]
    return [Unchecked(table.pop("reason"), **{key: tuple(names) for key, names in table.items()}) for table in tables]


def names_of(op: Op) -> set[str]:
    """All that `--parity-op` takes for it."""
    return {*_spellings(op.name), *_spellings(op.api), *op.kernels}


def left_out(name: str, key: str) -> UsageError | None:
    """The error that gives the reason, if `name` is a listed function or kernel. `key` is its path in lower case."""
    for entry in unchecked():
        spellings = {spelling.lower() for path in (*entry.apis, *entry.kernels) for spelling in _spellings(path)}
        if spellings & {key, key.removesuffix("_")}:
            return UsageError(f"{name!r} has no op check. {entry.reason}")
    return None


def _spellings(path: str) -> set[str]:
    if path.startswith(_NAMED_IN_FULL):
        return {path, path.replace(".nn.functional.", ".")}
    return {path, path.rpartition(".")[2]}


def vendor_kernels() -> set[str]:
    """The kernels that hardware vendors have written for their own devices."""
    return set(_read(_HERE / "vendor_kernels.toml")["kernels"].split())


def _read(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text(encoding="utf-8"))
