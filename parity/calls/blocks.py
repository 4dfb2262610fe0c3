"""The truth of a large sample, a block at a time, since tracking errors takes many times an array's own memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from parity.cases.op import Op
from parity.cases.samples import Array, Sample
from parity.judge.compare import Expected

BLOCK = 1 << 19  # elements of the first tensor


class Division(NamedTuple):
    """A sample's blocks along one axis of its results, which have `length` slices in all."""

    blocks: Iterator[Sample]
    axis: int
    length: int
    shape: tuple[int, ...] | None = None  # of the results, where the blocks have another rank


def divide(op: Op, sample: Sample) -> Division | None:
    """How to judge a large sample in blocks. None if it is small, or the op does not treat slices separately."""
    if not sample.arrays or (first := sample.arrays[0].data).size <= BLOCK:
        return None
    if all(array.data.shape == first.shape for array in sample.arrays):
        if op.rowwise and len(sample.args) == 1 and sample.kwargs.get("axis", -1) == -1:
            return _into_rows(sample, first.shape[-1])
        if op.pointwise:
            return _into_rows(sample, 1)
    if op.independent_axis and sample.upstream is None and sample.args:  # a weight's gradient sums over the slices
        args, kwargs = sample.arguments(lambda array: array.data)
        if (axis := op.independent_axis(*args, **kwargs)) is not None:
            return _along(sample, axis % first.ndim)
    return None


def joined(division: Division, truth_of: Callable[[Sample], Any]) -> Any:
    """The blocks' truths as one; or the first that is no list of tensors."""
    whole, start, axis = list[Expected](), 0, division.axis

    def blank(part: Expected) -> Expected:
        shape = (*part.value.shape[:axis], division.length, *part.value.shape[axis + 1 :])
        return replace(part, value=np.empty(shape, part.value.dtype), budget=np.zeros(shape))

    for parts in map(truth_of, division.blocks):
        if not isinstance(parts, list):
            return parts
        whole, stop = whole or list(map(blank, parts)), start + parts[0].value.shape[axis]
        place, start = (*[slice(None)] * axis, slice(start, stop)), stop
        for part, want in zip(parts, whole, strict=True):
            want.value[place] = part.value
            if part.budget is not None and want.budget is not None:
                want.budget[place] = part.budget
    if shape := division.shape:
        return [
            replace(want, value=want.value.reshape(shape), budget=np.reshape(np.asarray(want.budget), shape))
            for want in whole
        ]
    return whole


def _spans(length: int, elements_each: int) -> Iterator[slice]:
    step = max(BLOCK // elements_each, 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _into_rows(sample: Sample, width: int) -> Division:
    shape = sample.arrays[0].data.shape
    count = math.prod(shape) // width

    def block(rows: slice) -> Sample:
        upstream = sample.upstream
        if upstream is not None:
            upstream = Array(upstream.data[np.arange(rows.start * width, rows.stop * width) % upstream.data.size])
        return sample.with_arrays(lambda x: replace(x, data=x.data.reshape(-1, width)[rows]), upstream=upstream)

    return Division(map(block, _spans(count, width)), 0, count, shape)


def _along(sample: Sample, axis: int) -> Division:
    """Any axis but the first is that of the channels, and each vector then has a number for each channel."""
    first = sample.arrays[0]
    length = first.data.shape[axis]

    def block(span: slice) -> Sample:
        def cut(array: Array) -> Array:
            if array is first:
                return replace(array, data=array.data[(*[slice(None)] * axis, span)])
            return replace(array, data=array.data[span]) if axis and array.data.ndim == 1 else array

        return sample.with_arrays(cut)

    return Division(map(block, _spans(length, first.data.size // length)), axis, length)
