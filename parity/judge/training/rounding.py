"""The rounding that a run at some precision may suffer, and how budgets are made from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.judge.arithmetic import Arithmetic
from parity.judge.formats import FORMATS, Format
from parity.protocol.training import Roundoffs
from parity.vocabulary import compute_dtype

# A probe is a reference run with GAIN times the noise of honest rounding. A tie (at a ReLU, a max) that a device may
# break either way is then broken both ways among the probes, and a budget of MARGIN times their largest move covers it.
GAIN = 4.0
MARGIN = 2.0
PROBES = 32  # so that an honest error in one number exceeds the budget about once in 10**9
ULPS = 4.0  # the roundings that any result may have had, whatever the probes show
_TRANSFORM = 16.0  # the roundings that a Winograd or FFT transform adds to a product


class Rounding(Roundoffs):
    """Unit roundoffs, as the reference's probes take them."""

    @classmethod
    def for_precision(
        cls, precision: str, arithmetic: Arithmetic, by_kernel: Mapping[str, Arithmetic] | None = None
    ) -> Rounding:
        """`arithmetic` holds for the whole device, and each of `by_kernel` for the kernels that match its key."""
        working = arithmetic.working(compute_dtype(precision))
        cut = working.operand.unit_roundoff if working.operand else 0.0
        rounding = working.storage.unit_roundoff * (2 if arithmetic.round_to_zero else 1)
        return cls(
            unit=rounding + arithmetic.ulps * working.wide.unit_roundoff,
            wide=working.wide.unit_roundoff,
            accumulator=working.partial.unit_roundoff,
            operand=max(cut, _TRANSFORM * working.wide.unit_roundoff * arithmetic.normwise),
            underflow=working.underflow(working.storage),
            largest=working.storage.max,
            gain=GAIN,
            declared=[(pattern, cls.for_precision(precision, own)) for pattern, own in (by_kernel or {}).items()],
        )

    @property
    def any_underflow(self) -> float:
        """The largest of any kernel's, for a tensor of which it is not known which kernel wrote it."""
        return max([self.underflow, *(own.underflow for _, own in self.declared)])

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
