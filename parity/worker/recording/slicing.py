"""Cutting a large call down to a small one with some of the same results, which include the first and the last."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Any, Dict, Hashable, Sequence

import numpy as np

from parity.protocol import DTYPE, Array, Launch, Observation, Site, Slot
from parity.worker.recording.axes import Labels, Shape, labelled

WHOLE = 1 << 14  # a tensor of at most this many elements is not cut
LARGEST = 1 << 21  # elements of a slice; the judge takes many times their memory
# The fewest places to keep along an axis, and the size of slice above which that is done.
_STAGES = ((4, WHOLE), (2, 4 * WHOLE), (1, LARGEST // 4))
_GROUPS = {"conv2d": 6, "conv3d": 6, "depthwise_conv2d": 5, "conv2d_transpose": 7, "depthwise_conv2d_transpose": 7}
TOO_LARGE = "it is too large to judge whole, and its work does not divide"
_RESHAPES = re.compile(r"(reshape|flatten|(un)?squeeze|view_shape)_?")

Places = Dict[Hashable, np.ndarray]  # those that are kept along each label


def first_not_finite(array: np.ndarray) -> tuple | None:
    """The index of a NaN or an infinity. bfloat16 is uint16 here, and NumPy is slow on float16."""
    exponent = {"uint16": 0x7F80, "float16": 0x7C00}.get(array.dtype.name)
    if not exponent and array.dtype.kind not in "fc":
        return None
    wild = array.view(np.uint16) & exponent == exponent if exponent else ~np.isfinite(array)
    return np.unravel_index(wild.argmax(), array.shape) if wild.any() else None


@dataclass
class UncutCall:
    """A call with all of its arrays. A tensor is known by its index among the inputs and then the outputs."""

    name: str
    arguments: Any
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    launches: list[Launch]
    site: Site
    manners: Sequence[tuple[bool, str]] = (
        (False, "contiguous"),
    )  # whether each input wants a gradient, and its layout

    def __post_init__(self) -> None:
        if _RESHAPES.fullmatch(self.name) and self.inputs[0].size > WHOLE:  # its elements keep their order
            self.name, self.arguments = "reshape", ((self.arguments[0][0], [-1]), {})
            self.inputs, self.outputs = [self.inputs[0].ravel()], [each.ravel() for each in self.outputs]
            self.labels: list[Labels] = [(0,)] * (1 + len(self.outputs))
        else:
            shapes = [[each.shape for each in arrays] for arrays in (self.inputs, self.outputs)]
            self.labels = labelled(self.name, self.arguments, *shapes)
        self.shapes = [each.shape for each in (*self.inputs, *self.outputs)]
        self.wild = [first_not_finite(each) for each in (*self.inputs, *self.outputs)]

    def observed(self, judged: Sequence[int], dtypes: dict[int, str], whole: bool = False) -> Observation | None:
        """An observation of the call that has these of its outputs, or None if it is too large."""
        tensors = [len(self.inputs) + each for each in judged]
        places = {} if whole else self.places(tensors)
        if places is None:
            return None
        finite = bool(self.inputs) and all(each is None for each in self.wild[: len(self.inputs)])
        return replace(
            self.cut(places, dtypes),
            values=[sliced(self.outputs[i], self.labels[tensor], places) for i, tensor in zip(judged, tensors)],
            overflowed=finite and any(self.wild[each] is not None for each in tensors),
        )

    def places(self, tensors: Sequence[int]) -> Places | None:
        """The slice on which to judge these inputs and outputs. None if the smallest that would do is too large."""
        own = {label for i in tensors for label in self.labels[i] if label is not None}
        sizes = {label: size for each in zip(self.labels, self.shapes) for label, size in zip(*each) if label in own}
        counts = _counts(sizes, self.labels, self.shapes)
        if counts is None:
            return None
        random, places = np.random.default_rng(self.site.step), {}
        for label in (label for label in sizes if counts[label] < sizes[label]):
            ends = [sizes[label] - 1, 0][:: -1 if self.site.step % 2 else 1][: counts[label]]
            wild = [at[axes.index(label)] for axes, at in zip(self.labels, self.wild) if at and label in axes]
            places[label] = np.unique([*ends, *wild, *random.integers(sizes[label], size=counts[label] - len(ends))])
        return places

    def cut(self, places: Places, dtypes: dict[int, str]) -> Observation:
        """The smaller call, with no results yet."""
        args, kwargs = list(self.arguments[0]), self.arguments[1]
        if self.name in _GROUPS and "c" in places and args[_GROUPS[self.name]] > 1:  # it is depthwise
            args[_GROUPS[self.name]] = len(places["c"])
        elif self.name == "full" and places:
            args[0] = list(sliced(self.outputs[0], self.labels[-1], places).shape)
        inputs = zip(self.inputs, self.labels, self.manners)
        arrays = [Array(sliced(array, labels, places), *manner) for array, labels, manner in inputs]
        shapes = [list(each.shape) for each in self.inputs]
        return Observation(self.name, (tuple(args), kwargs), arrays, shapes, dtypes, self.launches, self.site)


def observed_cast(given: np.ndarray, made: np.ndarray, dtype: str, launches: list[Launch], site: Site) -> Observation:
    """An observation of a cast that AMP or type promotion has made."""
    seen = UncutCall("cast", ((Slot(0), DTYPE + dtype), {}), [given], [made], launches, site).observed([0], {0: dtype})
    assert seen is not None  # its work divides along every axis
    return seen


def sliced(array: np.ndarray, labels: Labels, places: Places) -> np.ndarray:
    for axis, label in enumerate(labels):
        array = array.take(places[label], axis) if label in places else array
    return array


def _counts(sizes: dict, labels: Sequence[Labels], shapes: Sequence[Shape]) -> dict | None:
    """How many places to keep along each label. The longest axis of a tensor that is too large is halved first."""
    counts = dict(sizes)

    def size(axes: Labels, shape: Shape) -> int:
        return math.prod(counts.get(label, whole) for label, whole in zip(axes, shape))

    for fewest, most in _STAGES:
        for axes, shape in zip(labels, shapes):
            while size(axes, shape) > most and (long := [each for each in axes if counts.get(each, 0) > fewest]):
                longest = max(long, key=counts.__getitem__)
                counts[longest] = max(counts[longest] // 2, fewest)
    return counts if max(map(size, labels, shapes), default=0) <= LARGEST else None
