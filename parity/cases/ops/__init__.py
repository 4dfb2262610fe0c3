"""The catalogue of ops: a file for each family, found by being here."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from typing import Any

from parity.cases.op import Op

_DECLARED: dict[str, Op] = {}


def op(*args: Any, **kwargs: Any) -> Op:
    """Add an `Op` to the catalogue."""
    declared = Op(*args, **kwargs)
    if _DECLARED.setdefault(declared.name, declared) is not declared:
        raise ValueError(f"two ops are named {declared.name}; give one a name of its own")
    return declared


@cache
def catalogue() -> dict[str, Op]:
    for family in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{family.name}")
    return dict(sorted(_DECLARED.items()))
