"""A call with billions of elements, of which the judge holds only a few hundred.

Most ops treat the slices of some leading axis apart, as a batch. If their inputs repeat along that axis, so do their
outputs, and one period of the truth serves for all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.calls.truth import Expect
from parity.cases.op import Op
from parity.cases.recipes import Recipe, attrs_label, is_included, realize, tensors_of, typical_sizes
from parity.cases.samples import Sample
from parity.protocol.ops import Stretch

NAME = "elements"
_PERIOD = 3  # slices; an index that wraps at a power of two then lands on another value


def sample(op: Op, dtype: str, seed: int, elements: int, expect: Expect) -> Sample | None:
    """A sample whose largest tensor has more than `elements`. None if the definition has no axis to stretch."""
    if op.random or op.holds or op.mutates or not is_included(op, NAME):
        return None
    for once, twice, positions in _doubled(op, dtype, seed):
        short, long = expect(once), expect(twice)
        if not (isinstance(short, list) and isinstance(long, list)) or len(short) != len(long):
            continue
        if all(_is_doubled(a.value, b.value) for a, b in zip(short, long, strict=True)):
            period = max(*(once.arrays[i].data.size for i in positions), *(want.value.size for want in short))
            return replace(twice, stretch=Stretch(positions, max(math.ceil(elements / period), 1) + 1))
    return None


def _doubled(op: Op, dtype: str, seed: int) -> Iterator[tuple[Sample, Sample, list[int]]]:
    """Samples, each also with the tensors repeated whose first axis follows the first size; and their positions."""
    form = next(iter(op.forms))
    sizes = typical_sizes(op, form)
    for attrs in ({}, *op.settings) if sizes else ():
        name = "/".join(filter(None, [NAME, attrs_label(attrs)]))
        short, long = (Recipe(name, form, (size, *sizes[1:]), attrs) for size in (_PERIOD, 2 * _PERIOD))
        once, other = (realize(op, sized, dtype, seed, grad=False) for sized in (short, long))
        if not (once and other and once.size) or _attributes(once) != _attributes(other):
            continue
        shapes = [(a.shape, b.shape) for a, b in zip(tensors_of(op, short), tensors_of(op, long), strict=True)]
        positions = [i for i, (a, b) in enumerate(shapes) if a != b]
        if positions and all(a == b or (2 * a[0], *a[1:]) == b for a, b in shapes):
            yield once, _repeated(once, positions), positions


def _attributes(drawn: Sample) -> str:
    return repr(drawn.arguments(lambda array: array.data.ndim))


def _repeated(drawn: Sample, positions: list[int]) -> Sample:
    chosen = [drawn.arrays[i] for i in positions]
    return drawn.with_arrays(lambda x: replace(x, data=np.concatenate([x.data] * 2)) if x in chosen else x)


def _is_doubled(short: np.ndarray, long: np.ndarray) -> bool:
    if not (short.ndim and short.size) or long.shape != (2 * len(short), *short.shape[1:]):
        return False
    return np.allclose(long, np.concatenate([short] * 2), rtol=1e-12, atol=1e-12, equal_nan=True)
