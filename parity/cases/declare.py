"""Everything that a declaration of an op may need, in one place to import from."""

from parity.cases.domains import (
    among,
    between,
    booleans,
    drawn,
    indices,
    mostly,
    nonzero,
    positive,
    real,
)
from parity.cases.op import (
    COMPLEX,
    EVERY_DTYPE,
    INTEGERS,
    KILLS_THE_CPU,
    NUMBERS,
    SIGNED,
    Op,
    binary,
    call,
    given,
    tensor,
    tested_dtype,
    unary,
)
from parity.cases.ops import op
from parity.judge.distributions import follows
from parity.judge.tracked import (
    constant,
    detached,
    either,
    moved,
    normwise,
    opaque,
    or_backward,
    plain,
    roughly,
    stored,
)
from parity.judge.tracked.choices import picked
from parity.judge.tracked.functions import polygamma, special
from parity.judge.tracked.sums import scan, with_bias
from parity.vocabulary import FLOATS, HALVES

__all__ = [
    "COMPLEX", "EVERY_DTYPE", "FLOATS", "HALVES", "INTEGERS", "KILLS_THE_CPU", "NUMBERS", "SIGNED", "Op", "among",
    "between", "binary", "booleans", "call", "constant", "detached", "drawn", "either", "follows", "given", "indices",
    "mostly", "moved", "nonzero", "normwise", "op", "opaque", "or_backward", "picked", "plain", "polygamma", "positive",
    "real", "roughly", "scan", "special", "stored", "tensor", "tested_dtype", "unary", "with_bias",
]  # fmt: skip
