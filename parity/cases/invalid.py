"""Calls that a device must not answer as if nothing were wrong: each has one bad element in one tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.cases.op import Op, Tensor
from parity.cases.recipes import Recipe, is_included, realize, tensors_of, typical_sizes
from parity.cases.samples import INVALID, Array, Sample
from parity.vocabulary import FLOATS


def invalid_samples(op: Op, dtype: str, seed: int) -> Iterator[Sample]:
    """Yields candidates. One counts as invalid only if the CPU raises for it, or gives NaN."""
    form = next(iter(op.forms))
    recipe = Recipe("typical", form, typical_sizes(op, form))
    if (valid := realize(op, recipe, dtype, seed, grad=False)) is None:
        return
    for position, (declared, array) in enumerate(zip(tensors_of(op, recipe), valid.arrays, strict=True)):
        for label, value in _bad_values(op, declared, array, dtype):
            if array.data.size and is_included(op, name := f"invalid:{position}={label}"):
                yield _with_first_element(replace(valid, name=name, style=INVALID), array, value)


def _bad_values(op: Op, declared: Tensor, array: Array, dtype: str) -> Iterator[tuple[str, float]]:
    domain, is_float = declared.domain, array.data.dtype.name in FLOATS
    if not domain.zero and array.data.dtype.kind in "iu":  # a divisor
        yield "zero", 0
    if dtype != op.usual_dtype:  # each refusal may cost a real device its process
        return
    if domain.count is not None and not is_float:
        yield "past-end", domain.count
        yield "before-start", -domain.count - 1
    if op.holds and not op.random and domain.source and is_float:  # no style puts a NaN into such a tensor
        yield "nan", np.nan


def _with_first_element(sample: Sample, array: Array, value: float) -> Sample:
    data = array.data.copy()
    data.flat[0] = value
    return sample.with_arrays(lambda other: replace(other, data=data) if other is array else other)
