"""Error and slope of the maths functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from parity.judge.arithmetic import working
from parity.judge.tracked.array import RULES, Tracked, plain, stored
from parity.judge.tracked.elementwise import carried, computed, operands, step


class _Special:
    """`scipy.special`, imported on first use because that takes longer than most checks."""

    def __getattr__(self, name: str) -> Any:
        import scipy.special

        return getattr(scipy.special, name)

    def gammaincc(self, a: Any, x: Any) -> Any:
        """SciPy's is 350 ULPs off near a = 0.5 and x = 1, where Kummer's series is good to a few."""
        own = self.__getattr__("gammaincc")(a, x)
        if isinstance(own, Tracked):
            return own
        lower = x**a * np.exp(-x) / self.gamma(a + 1) * self.hyp1f1(1, a + 1, np.minimum(x, 2))
        return np.where((own > 0.05) & (x < 2) & (a < 20), 1 - lower, own)


special = _Special()
_LN2, _LN10, _ROOT_PI = np.log(2), np.log(10), np.sqrt(np.pi)


def polygamma(n: int, x: Any) -> Any:
    """The `n`th derivative of the digamma function at `x`."""
    if not isinstance(x, Tracked):
        return special.polygamma(n, x)
    return _function(partial(polygamma, n), 8, [lambda x, y: polygamma(n + 1, x)], [x])


def _over(top: Any, x: Any, at_zero: float) -> Any:
    zero = plain(x) == 0
    return np.where(zero, at_zero, top / np.where(zero, 1, x))


# name: (ULPs, a slope for each operand given the operands and the result). The ULPs are those of the single-precision
# table in CUDA's programming guide; functions that it lacks get those of the nearest formula. Slopes are written as
# gradient kernels compute them, from the saved result where that is usual, because their rounding counts too.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "exp": (2, lambda x, y: y),
    "exp2": (2, lambda x, y: y * _LN2),
    "expm1": (1, lambda x, y: y + 1),
    "log": (1, lambda x, y: 1 / x),
    "log2": (1, lambda x, y: 1 / (x * _LN2)),
    "log10": (2, lambda x, y: 1 / (x * _LN10)),
    "log1p": (1, lambda x, y: 1 / (1 + x)),
    "sqrt": (1, lambda x, y: 0.5 / y),
    "cbrt": (1, lambda x, y: 1 / (3 * y * y)),
    "sin": (2, lambda x, y: np.cos(x)),
    "cos": (2, lambda x, y: -np.sin(x)),
    "tan": (4, lambda x, y: 1 + y * y),
    "arcsin": (2, lambda x, y: 1 / np.sqrt(1 - x * x)),
    "arccos": (2, lambda x, y: -1 / np.sqrt(1 - x * x)),
    "arctan": (2, lambda x, y: 1 / (1 + x * x)),
    "sinh": (3, lambda x, y: np.cosh(x)),
    "cosh": (2, lambda x, y: np.sinh(x)),
    "tanh": (2, lambda x, y: 1 - y * y),
    "arcsinh": (3, lambda x, y: 1 / np.sqrt(x * x + 1)),
    "arccosh": (4, lambda x, y: 1 / np.sqrt(x * x - 1)),
    "arctanh": (3, lambda x, y: 1 / (1 - x * x)),
    "erf": (2, lambda x, y: 2 / _ROOT_PI * np.exp(-x * x)),
    "erfc": (4, lambda x, y: -2 / _ROOT_PI * np.exp(-x * x)),
    "erfinv": (2, lambda x, y: _ROOT_PI / 2 * np.exp(y * y)),
    "expit": (4, lambda x, y: y * (1 - y)),
    "gammaln": (6, lambda x, y: special.psi(x)),
    "psi": (8, lambda x, y: polygamma(1, x)),
    "i0": (6, lambda x, y: special.i1(x)),
    "i1": (6, lambda x, y: special.i0(x) - _over(y, x, 0.5)),
    "i0e": (6, lambda x, y: special.i1e(x) - np.sign(x) * y),
    "i1e": (6, lambda x, y: special.i0e(x) - np.sign(x) * y - _over(y, x, 0.5)),
    "arctan2": (3, lambda a, b, y: b / (a * a + b * b), lambda a, b, y: -a / (a * a + b * b)),
    "gammaincc": (
        64,  # the truth is itself some tens of ULPs off
        lambda a, x, y: y * (np.log(x) - special.psi(a)),  # its leading term: no kernel has this gradient
        lambda a, x, y: -np.exp((a - 1) * np.log(x) - x - special.gammaln(a)),
    ),
    "hypot": (3, lambda a, b, y: a / y, lambda a, b, y: b / y),
    "power": (4, lambda a, b, y: np.where(plain(b) == 0, 0, b * a ** (b - 1)), lambda a, b, y: y * np.log(a)),
    "logaddexp": (3, lambda a, b, y: np.exp(a - y), lambda a, b, y: np.exp(b - y)),
}
# These have roots away from zero, near which only an absolute error can be asked for.
_ABSOLUTE = ("gammaln", "psi")
_LIKE_IDENTITY = ("sin", "tan", "tanh", "sinh", "arcsin", "arctan", "arcsinh", "arctanh", "expm1", "log1p")  # near zero
# From slope × error and the operand's error, where the slope alone can be far off.
_BEYOND_FIRST_ORDER: dict[Any, Callable[[Any, Any], Any]] = {
    np.sqrt: lambda moved, error: np.fmin(moved * (1 + 4 * moved * moved / error), np.sqrt(error)),
    np.exp: lambda moved, error: moved * np.exp(np.minimum(error, 20) / 2),
    np.sin: lambda moved, error: moved + error * error / 2,
    np.cos: lambda moved, error: moved + error * error / 2,
}


def _function(
    function: Callable[..., Any], ulps: float, slopes: Sequence[Any], args: Sequence[Any], least: float = 0
) -> Tracked:
    """A maths function: good to some ULPs, at an argument that may itself be off by a rounding."""
    formats, inputs = working(), operands(*args)
    values = [operand.value for operand in inputs]
    value = function(*values)
    unit = formats.wide.unit_roundoff
    allowed = 2 * max(ulps * unit, formats.declared.ulps * formats.storage.unit_roundoff)
    error = step(value) + allowed * np.abs(value) + (allowed * least + _underflow(function, ulps))
    for operand, slope in zip(inputs, slopes, strict=True):
        steepness = np.abs(slope(*values, value))
        conditioning = steepness * np.abs(operand.value) * unit
        error += np.where(conditioning < np.inf, conditioning, 0.0)
        if operand.error is not None:
            moved = np.where(operand.error == 0, 0.0, carried(operand, steepness))
            error += _BEYOND_FIRST_ORDER.get(function, lambda moved, error: moved)(moved, carried(operand))

    if function is np.power and inputs[0].error is not None:  # a base that may have become zero is at a pole
        error = np.where((values[1] < 0) & (inputs[0].error > np.abs(values[0])), np.inf, error)

    def pull(slope: Any, g: Tracked) -> Tracked:
        return g * slope(*inputs, stored(saved))

    result = computed(value, error, inputs, [partial(pull, slope) for slope in slopes], 2)
    saved = Tracked(result.value, result.error, result.depth)
    return result


def _underflow(function: Callable[..., Any], ulps: float) -> float:
    """Vectorised libraries commonly flush a result that has shrunk to subnormal, but hand a tiny argument through."""
    formats = working()
    if getattr(function, "__name__", "") in _LIKE_IDENTITY and not formats.declared:
        return 2 * ulps * formats.wide.smallest_subnormal
    return formats.wide.smallest_normal


def _named(name: str, *args: Any) -> Tracked:
    if name == "power" and type(args[1]) is int and args[1] in (1, 2):
        return args[0] * args[0] if args[1] == 2 else args[0]
    ulps, *slopes = FUNCTIONS[name]
    library = np if isinstance(getattr(np, name, None), np.ufunc) else special
    return _function(getattr(library, name), ulps, slopes, args, least=name in _ABSOLUTE)


RULES.update({name: partial(_named, name) for name in FUNCTIONS})
