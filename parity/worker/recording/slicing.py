"""Cutting a large call down to a small one with some of the same results, which include the first and the last."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Any, Dict, Hashable, Sequence

import numpy as np

from parity.protocol.devices import Launch
from parity.protocol.ops import Array, Slot
from parity.protocol.recording import DTYPE, Observation, Site
from parity.worker.recording.axes import Labels, Shape, labelled

WHOLE = 1 << 14  # a tensor of at most this many elements is not cut
LARGEST = 1 << 21  # elements of a slice; the judge takes many times their memory
# The fewest places to keep along an axis, and the size of slice above which that is done.
_STAGES = ((4, WHOLE), (2, 4 * WHOLE), (1, LARGEST // 4))
_GROUPS = {"conv2d": 6, "conv3d": 6, "depthwise_conv2d": 5, "conv2d_transpose": 7, "depthwise_conv2d_transpose": 7}
_SHAPE_AT = {"full": 0, "expand": 1}  # the argument that gives the shape of the result
TOO_LARGE = "it is too large to judge whole, and its work does not divide"
_LARGEST_LIGHT = 4 * LARGEST  # for the ops below, which take little memory for each element
_LIGHT = (
    "sum",
    "max",
    "min",
    "any",
    "all",
    "p_norm",
    "argsort",
    "topk",
    "masked_select",
    "slice",
    "__getitem__",
    "nll_loss",
    "rnn",
)
_TOTALS = ("sum", "mean", "mean_all", "squared_l2_norm")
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
            self.inputs, self.outputs = [self.inputs[0].ravel()], [output.ravel() for output in self.outputs]
            self.labels: list[Labels] = [(0,)] * (1 + len(self.outputs))
        elif self._is_large_total():  # its terms are laid along one axis, on which its gradient can be sliced
            given, longest = self.inputs[0], np.argmax(self.inputs[0].shape)
            self.inputs = [given.reshape([-1 if axis == longest else 1 for axis in range(given.ndim)])]
            along = tuple(0 if axis == longest else None for axis in range(given.ndim))
            self.labels = [along, (None,) * self.outputs[0].ndim]
        else:
            shapes = [[array.shape for array in arrays] for arrays in (self.inputs, self.outputs)]
            self.labels = labelled(self.name, self.arguments, *shapes)
        self.shapes = [tensor.shape for tensor in (*self.inputs, *self.outputs)]
        self.wild = [first_not_finite(tensor) for tensor in (*self.inputs, *self.outputs)]

    def observed(self, judged: Sequence[int], dtypes: dict[int, str], whole: bool = False) -> Observation | None:
        """An observation of the call that has these of its outputs, or None if it is too large."""
        tensors = [len(self.inputs) + position for position in judged]
        is_total = self._is_large_total()
        is_condensed = is_total and not whole and self.inputs[0].size > _LARGEST_LIGHT
        places = {} if whole or is_total else self.places(tensors)
        if places is None:
            return None
        finite = bool(self.inputs) and all(place is None for place in self.wild[: len(self.inputs)])
        call = self.cut(places, dtypes)
        return replace(
            call,
            arrays=[Array(_condensed(self.name, self.inputs[0]))] if is_condensed else call.arrays,
            values=[sliced(self.outputs[i], self.labels[tensor], places) for i, tensor in zip(judged, tensors)],
            overflowed=finite and any(self.wild[tensor] is not None for tensor in tensors),
        )

    def places(self, tensors: Sequence[int]) -> Places | None:
        """The slice on which to judge these inputs and outputs. None if the smallest that would do is too large."""
        own = {label for i in tensors for label in self.labels[i] if label is not None}
        sizes = {label: size for pair in zip(self.labels, self.shapes) for label, size in zip(*pair) if label in own}
        counts = _counts(sizes, self.labels, self.shapes, _LARGEST_LIGHT if self.name in _LIGHT else LARGEST)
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
        elif self.name in _SHAPE_AT and places:
            args[_SHAPE_AT[self.name]] = list(sliced(self.outputs[0], self.labels[-1], places).shape)
        elif self.name.startswith("mean") and places and self._is_large_total():
            kwargs = {**kwargs, "times": len(places[0]) / self.inputs[0].size}
        inputs = zip(self.inputs, self.labels, self.manners)
        arrays = [Array(sliced(array, labels, places), *manner) for array, labels, manner in inputs]
        shapes = [list(operand.shape) for operand in self.inputs]
        return Observation(self.name, (tuple(args), kwargs), arrays, shapes, dtypes, self.launches, self.site)

    def _is_large_total(self) -> bool:
        if self.name not in _TOTALS or [result.size for result in self.outputs] != [1] or len(self.inputs) > 1:
            return False
        return self.inputs[0].size > LARGEST and self.inputs[0].dtype.name in ("float32", "float16", "uint16")


def observed_cast(given: np.ndarray, made: np.ndarray, dtype: str, launches: list[Launch], site: Site) -> Observation:
    """An observation of a cast that AMP or type promotion has made."""
    seen = UncutCall("cast", ((Slot(0), DTYPE + dtype), {}), [given], [made], launches, site).observed([0], {0: dtype})
    assert seen is not None  # its work divides along every axis
    return seen


def thinned(array: np.ndarray, step: int) -> np.ndarray:
    """Some elements of a large array, with the first and the last. In one step, they depend on its size alone."""
    if array.size <= WHOLE:
        return array
    places = np.random.default_rng(step).integers(array.size, size=WHOLE - 2)
    return array.ravel()[np.r_[0, places, -1]]


def sliced(array: np.ndarray, labels: Labels, places: Places) -> np.ndarray:
    for axis, label in enumerate(labels):
        array = array.take(places[label], axis) if label in places else array
    return array


def _condensed(name: str, terms: np.ndarray) -> np.ndarray:
    """Fewer terms with the same total. Each stands for a block of them, which is added up in float64."""
    flat, block, parts = terms.ravel(), math.ceil(2 * terms.size / LARGEST), []
    for start in range(0, flat.size, block * WHOLE):
        part = flat[start : start + block * WHOLE]
        part = ((part.astype(np.uint32) << 16).view(np.float32) if part.dtype == np.uint16 else part).astype(np.float64)
        parts.append(np.add.reduceat(part**2 if name == "squared_l2_norm" else part, np.arange(0, part.size, block)))
    sums = np.concatenate(parts)
    sums = np.sqrt(sums) if name == "squared_l2_norm" else sums if name == "sum" else sums * (sums.size / flat.size)
    return sums.astype(np.float32).reshape([-1 if size > 1 else 1 for size in terms.shape])


def _counts(sizes: dict, labels: Sequence[Labels], shapes: Sequence[Shape], largest: int) -> dict | None:
    """How many places to keep along each label. The longest axis of a tensor that is too large is halved first."""
    counts = dict(sizes)

    def size(axes: Labels, shape: Shape) -> int:
        return math.prod(counts.get(label, whole) for label, whole in zip(axes, shape))

    for fewest, most in _STAGES:
        for axes, shape in zip(labels, shapes):
            while size(axes, shape) > most and (long := [axis for axis in axes if counts.get(axis, 0) > fewest]):
                longest = max(long, key=counts.__getitem__)
                counts[longest] = max(counts[longest] // 2, fewest)
    return counts if max(map(size, labels, shapes), default=0) <= largest else None
