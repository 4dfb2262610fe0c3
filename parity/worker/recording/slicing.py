"""Cutting a large call down to a small one with some of the same results, which include the first and the last."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, Dict, Hashable, Sequence

import numpy as np

from parity.worker.recording.axes import Labels, Shape, labelled

WHOLE = 1 << 14  # a tensor of at most this many elements is not cut
LARGEST = 1 << 21  # elements of a slice; the judge takes many times their memory
# The fewest places to keep along an axis, and the size of slice above which that is done.
_STAGES = ((4, WHOLE), (2, 4 * WHOLE), (1, LARGEST // 4))
_GROUPS = {"conv2d": 6, "conv3d": 6, "depthwise_conv2d": 5, "conv2d_transpose": 7, "depthwise_conv2d_transpose": 7}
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
class Whole:
    """A call with all of its arrays, on the host."""

    name: str
    arguments: Any
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]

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

    def places(self, tensors: Sequence[int], step: int) -> Places | None:
        """For judging these of the inputs and outputs. None if the smallest slice that would do is too large."""
        own = {label for i in tensors for label in self.labels[i] if label is not None}
        sizes = {label: size for each in zip(self.labels, self.shapes) for label, size in zip(*each) if label in own}
        counts = _counts(sizes, self.labels, self.shapes)
        if counts is None:
            return None
        random, places = np.random.default_rng(step), {}
        for label in (label for label in sizes if counts[label] < sizes[label]):
            ends = [sizes[label] - 1, 0][:: -1 if step % 2 else 1][: counts[label]]
            wild = [at[axes.index(label)] for axes, at in zip(self.labels, self.wild) if at and label in axes]
            places[label] = np.unique([*ends, *wild, *random.integers(sizes[label], size=counts[label] - len(ends))])
        return places

    def cut(self, places: Places) -> tuple[Any, list[np.ndarray], list[np.ndarray]]:
        """The arguments, inputs and outputs of the smaller call."""
        arrays = [sliced(*each, places) for each in zip((*self.inputs, *self.outputs), self.labels)]
        inputs, outputs, args = arrays[: len(self.inputs)], arrays[len(self.inputs) :], list(self.arguments[0])
        if places and self.name in _GROUPS and args[_GROUPS[self.name]] > 1 and "c" in places:
            args[_GROUPS[self.name]] = len(places["c"])
        elif places and self.name == "full":
            args[0] = list(outputs[0].shape)
        return (tuple(args), self.arguments[1]), inputs, outputs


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
