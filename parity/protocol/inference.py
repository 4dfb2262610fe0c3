"""An exported model, and what a predictor makes of it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parity.protocol.devices import Placement
from parity.wire import message


@message
@dataclass(frozen=True)
class Export:
    """The files of an exported model."""

    program: str  # a `.json` or a `.pdmodel`
    weights: str | None


@message
@dataclass(frozen=True)
class Optimised:
    """What a predictor made of a graph."""

    passes: list[tuple[str, int]]  # in order, each with the number of places that it matched
    placement: Placement

    @property
    def ran(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.passes))

    @property
    def fired(self) -> list[str]:
        return list(dict.fromkeys(name for name, matches in self.passes if matches))


@message
@dataclass(frozen=True)
class Predicted:
    outputs: list[np.ndarray]
    placement: Placement
