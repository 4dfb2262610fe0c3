"""The shipped workloads. Each module here has `workloads(settings)`, which yields entries and builds no data."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from parity.cases.training import Workload
from parity.settings import Settings
from parity.vocabulary import AMP, FLOATS

Filter = Callable[[Any], bool]  # of a backend's Target


def only_targets(*pairs: str) -> Filter:
    """The targets named `mode-precision`."""
    return lambda target: f"{target.mode}-{target.precision}" in pairs


def always(target: Any) -> bool:
    return True


@dataclass(frozen=True)
class Entry:
    """A workload, and where the suite runs it."""

    workload: Workload
    variant: str = ""
    kind: Literal["train", "resume"] = "train"
    modes: tuple[str, ...] = ("eager", "to_static", "sot")
    precisions: tuple[str, ...] = (*FLOATS, *AMP)
    applies: Filter = always
    quick: Filter = always  # which of those the quick level runs
    smoke: bool = False  # whether the smoke level runs those too, in the backend's first mode
    on_cpu: Literal["before", "after"] | None = None  # the side of the reload that runs on the CPU instead


def catalogue(settings: Settings) -> Iterator[Entry]:
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            yield from importlib.import_module(f"{__name__}.{module.name}").workloads(settings)
