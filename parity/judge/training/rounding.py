"""The rounding that a run at some precision may suffer, and how budgets are made from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.judge.arithmetic import Arithmetic
from parity.judge.formats import FORMATS, Format
from parity.vocabulary import compute_dtype

# A probe is a reference run with GAIN times the noise of honest rounding. A tie (at a ReLU, a max) that a device may
# break either way is then broken both ways among the probes, and a budget of MARGIN times their largest move covers it.
GAIN = 4.0
MARGIN = 2.0
PROBES = 32  # so that an honest error in one number exceeds the budget about once in 10**9
ULPS = 4.0  # the roundings that any result may have had, whatever the probes show
_TRANSFORM = 16.0  # the roundings that a Winograd or FFT transform adds to a product


@dataclass(frozen=True)
class Rounding:
    """Unit roundoffs, as the reference's probes take them."""

    unit: float  # of each op's result
    wide: float  # inside an optimizer
    accumulator: float
    operand: float  # of a matrix product's inputs, where they are cut short
    underflow: float  # an absolute error
    largest: float
    loss_scale: float = 1.0
    gain: float = GAIN

    @classmethod
    def of(cls, precision: str, arithmetic: Arithmetic) -> Rounding:
        working = arithmetic.working(compute_dtype(precision))
        cut = working.operand.unit_roundoff if working.operand else 0.0
        return cls(
            unit=working.storage.unit_roundoff + arithmetic.ulps * working.wide.unit_roundoff,
            wide=working.wide.unit_roundoff,
            accumulator=working.partial.unit_roundoff,
            operand=max(cut, _TRANSFORM * working.wide.unit_roundoff * arithmetic.normwise),
            underflow=working.underflow(working.storage),
            largest=working.storage.max,
        )

    def underflow_of(self, stored: Format) -> float:
        """The same for a tensor that may be kept in a wider format, whose subnormals nothing depends on."""
        return self.underflow if stored.max == self.largest else stored.smallest_normal


@dataclass(frozen=True)
class Tolerance:
    """A user's fixed rule, which replaces every derived budget."""

    rtol: float
    atol: float

    def budget(self, truth: Any) -> np.ndarray:
        return self.atol + self.rtol * magnitude(truth)


def format_of(array: Any) -> Format | None:
    return FORMATS.get(np.asarray(array).dtype.name)


def magnitude(array: Any) -> np.ndarray:
    """Absolute values in float64, with zero for those that are not finite."""
    size = np.abs(np.asarray(array, np.float64))
    return size if np.isfinite(size).all() else np.where(np.isfinite(size), size, 0.0)


def peak(array: Any) -> float:
    return float(magnitude(array).max(initial=0.0))
