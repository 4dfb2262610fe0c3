"""Values for a listed call's tensors: in the catalogue's domains, with indices and labels that are valid."""

from __future__ import annotations

import contextlib
from fnmatch import fnmatchcase

import numpy as np

from parity.cases.calls.matching import Usage
from parity.cases.calls.rules import constrained
from parity.cases.calls.syntax import Listed
from parity.cases.domains import Domain, Random, among, real
from parity.cases.op import Op, call
from parity.cases.samples import Array, Sample, leaves, replaced
from parity.errors import Unsupported
from parity.judge.formats import FORMATS, numpy_dtype
from parity.vocabulary import FLOATS

_LARGE = 1 << 14  # elements


def draw(name: str, made: call, usage: Usage, dtype: str, random: Random, grad: bool) -> Sample:
    named = {**usage.signature.defaults, **usage.signature.bind(made.args, made.kwargs)}
    arrays = {}
    try:
        special = constrained(usage.op.api, named)
        for parameter, value in named.items():
            for listed in leaves(value, Listed):
                declared = usage.tensor_for(parameter, listed)
                if listed in special:
                    data = special[listed].draw(random, listed.shape, listed.dtype)
                else:
                    data = _ordinary(listed, declared.domain if declared else None, random)
                    data = _without_near_ties(data, leaves((made.args, made.kwargs), float))
                if not listed.shape and listed.dtype in FLOATS and dtype in FLOATS:  # Paddle may round it to that first
                    data = np.asarray(FORMATS[dtype].round(data), data.dtype)
                wants = grad and listed.dtype in FLOATS and listed not in special and (not declared or declared.grad)
                arrays[listed] = Array(data, wants, listed.layout)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unsupported(f"no valid values go with these arguments ({error})") from None
    args, kwargs = replaced((made.args, made.kwargs), Listed, arrays.__getitem__)
    count = max((array.size for array in arrays), default=0) + 251
    upstream = Array(random.uniform(-1.75, 1.75, count).astype(numpy_dtype(dtype))) if grad else None
    return Sample(name, dtype, args, kwargs, upstream, not_on_cpu=_not_on_cpu(usage.op, list(arrays), dtype, grad))


def _not_on_cpu(op: Op, tensors: list[Listed], dtype: str, grad: bool) -> str:
    """The catalogue's reason for keeping a sample of this dtype, layout and size from Paddle's CPU, if it has one."""
    names = {tensor.layout for tensor in tensors} | {"large:0" for tensor in tensors if tensor.size > _LARGE}
    texts = [f"{prefix}/{name}" for name in names for prefix in (dtype, "grad" if grad else "")]
    return next(
        (why for pattern, why in op.not_on_cpu.items() if any(fnmatchcase(text, pattern) for text in texts)), ""
    )


def _ordinary(listed: Listed, declared: Domain | None, random: Random) -> np.ndarray:
    whole = listed.dtype.startswith(("int", "uint"))
    if declared and (declared.source is None or not whole):
        with contextlib.suppress(ValueError, IndexError, TypeError):  # a structure that needs the catalogue's sizes
            if (data := declared.draw(random, listed.shape, listed.dtype)).shape == listed.shape:
                return data
    return (among([1]) if whole else real).draw(random, listed.shape, listed.dtype)  # one is a valid size and count


def _without_near_ties(data: np.ndarray, numbers: list[float]) -> np.ndarray:
    """Whether the float16 nearest to 0.3 is greater than 0.3 depends on which of them a kernel converts."""
    for number in numbers if data.dtype.name in FLOATS else ():
        rounded = FORMATS[data.dtype.name].round(number)
        tied = data.astype(np.float64) == rounded
        if rounded != number and not tied.all():
            data = np.where(tied, data.flat[tied.argmin()], data)
    return data
