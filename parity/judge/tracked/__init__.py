"""Running error analysis: a NumPy function evaluated on `Tracked` arrays gives its value, error bound and gradient.

A definition needs no more than NumPy. The names here are for what NumPy cannot say.
"""

from parity.judge.tracked import choices, elementwise, functions, movement, sums  # noqa: F401 (they register their rules)
from parity.judge.tracked.array import (
    Tracked,
    constant,
    detached,
    either,
    gradients,
    or_backward,
    plain,
    roughly,
    stored,
)
from parity.judge.tracked.movement import moved
from parity.judge.tracked.opaque import normwise, opaque

__all__ = [
    "Tracked",
    "constant",
    "detached",
    "either",
    "gradients",
    "moved",
    "normwise",
    "opaque",
    "or_backward",
    "plain",
    "roughly",
    "stored",
]
