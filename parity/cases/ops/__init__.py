"""The catalogue of ops: a file for each family, found by being here."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import traceback
from collections.abc import Sequence
from functools import cache
from typing import Any

from parity.cases.op import Op
from parity.vocabulary import kernel_of, split_kernel

_DECLARED: dict[str, Op] = {}
_SHIPPED: set[Op] = set()


def op(*args: Any, **kwargs: Any) -> Op:
    """Add an `Op` to the catalogue."""
    declared = Op(*args, **kwargs)
    if _DECLARED.setdefault(declared.name, declared) is not declared:
        raise ValueError(f"two ops are named {declared.name}; give one a name of its own")
    if _importing().startswith(f"{__name__}."):
        _SHIPPED.add(declared)
    return declared


def _importing() -> str:
    """The name of the module whose top level is being run."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "<module>")
    return next((frame.f_globals.get("__name__", "") for frame in frames), "")


@cache
def catalogue() -> dict[str, Op]:
    for family in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{family.name}")
    return dict(sorted(_DECLARED.items()))


def is_shipped(declared: Op) -> bool:
    """Whether it is known to be declared in this folder, and not in a user's file."""
    return declared in _SHIPPED


@cache
def by_kernel() -> dict[str, list[Op]]:
    """The ops whose values test each kernel in eager mode, the most direct first. Random ops have no values to test."""
    index: dict[str, list[Op]] = {}
    for op in catalogue().values():
        for kernel in op.kernels if "eager" in op.modes and not op.random else ():
            for variant in op.variants:
                index.setdefault(kernel_of(kernel, variant), []).append(op)
    for name, ops in index.items():
        kernel = split_kernel(name)[0]
        ops.sort(key=lambda op: (op.name != kernel, op.kernels[0] != kernel, op.composite, bool(op.flags)))
    return index


def most_direct(kernel: str, dtype: str) -> Op | None:
    """The op that tests this kernel in this dtype with the fewest other kernels beside it."""
    return next((op for op in by_kernel().get(kernel, ()) if dtype in op.dtypes), None)


def naming_rank(op_name: str, names: Sequence[str]) -> int:
    """0 for an op that a user typed, 1 for its variants and aliases, and 2 for any other."""
    typed, name = {split_kernel(bare_name(name))[0] for name in names}, op_name.lower()
    return 0 if name in typed else 1 if typed & {name.partition(".")[0], name.rpartition(".")[2]} else 2


def is_named(op_name: str, names: Sequence[str]) -> bool:
    """Whether a user asked for this op itself, and not only for a kernel that it launches."""
    return naming_rank(op_name, names) < 2


def bare_name(typed: str) -> str:
    return typed.lower().removeprefix("paddle.").removeprefix("f.").removeprefix("nn.functional.")
