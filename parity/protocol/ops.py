"""The calls of an op check, and their answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

import numpy as np

from parity.protocol.devices import Placement
from parity.wire import message

POISON = 0x5B  # what new memory is filled with: a byte that no right result is made of


@message
@dataclass(frozen=True, eq=False)
class Array:
    """A tensor argument. `layout` is how it lies in memory: contiguous, transposed or sliced."""

    data: np.ndarray
    grad: bool = False
    layout: str = "contiguous"


def spec_shapes(arrays: Sequence[Array], unknown_axes: Sequence[Sequence[int]]) -> list[list[int | None]]:
    """The arrays' shapes as a graph declares them, with None for each unknown size."""
    pairs = zip(arrays, unknown_axes or [()] * len(arrays))
    return [[None if i in axes else size for i, size in enumerate(array.data.shape)] for array, axes in pairs]


@message
@dataclass(frozen=True)
class Slot:
    """Where a call's arguments hold the array at this index."""

    index: int


@message
@dataclass(frozen=True)
class Stretch:
    """The arrays at these positions hold two equal periods along their first axis. The device gets `periods` of them.

    Of each output it returns two again: the first, and the one that differs most from it.
    """

    arrays: list[int]
    periods: int


@message
@dataclass(frozen=True)
class OpCall:
    """A sample as a worker takes it. `parity.cases.samples.Sample` explains the fields."""

    arguments: tuple[Any, Any]
    arrays: list[Array]
    upstream: Array | None
    unused: list[int]
    aliasing: str
    second_order: bool = False
    unknown_axes: Sequence[Sequence[int]] = ()
    earlier: Sequence[Array] = ()
    stretch: Stretch | None = None
    guarded: bool = False


@message
@dataclass
class Answer:
    """What one call gave: `values`, or else why there are none. Bundles store these fields by name."""

    values: list[Any] | None = None  # outputs or gradients
    changed: list[int] = field(default_factory=list)  # the inputs that were written to
    other_values: list[list[Any]] = field(default_factory=list)  # other values that the same call gave
    reseeded: list[list[Any]] = field(default_factory=list)  # under the same seed, then from the next call
    raised: str = ""
    crashed: str = ""
    kernel: str | None = None  # the one that raised or crashed
    unsupported: str = ""  # why it could not run: a kernel, a function or an argument is not there
    unsupported_on_device: bool = False  # what is not there is a kernel, which the device could have had
    absent: bool = False  # the call does not exist here, as an in-place variant may not
    missing: str | None = None  # a kernel that the device lacks, and that another kernel tried to call
    sticky: bool = False  # after this call, calls that had worked raise too
    untried: bool = False  # it was not made, since the calls before it lost their workers and gave no answer
    in_forward: bool = False  # a gradient was asked for, and it raised before the backward pass began
    overrun: str = ""  # how it wrote outside its tensors
    leaked: int = 0  # the bytes that each such call leaves allocated
    early: bool = False  # it read its inputs while the stream had still to write them
    unprobed: str = ""  # the error that kept these three from being looked for


@message
@dataclass(frozen=True)
class Answers:
    answers: list[Answer]
    placement: Placement
    crash: Answer | None = None  # one that the calls caused together, and none of them alone
    parameters: list[str] = field(default_factory=list)  # the names of the function's positional ones
    custom: list[str] = field(default_factory=list)  # the C++ extensions' ops and the `PyLayer`s that it called


@message
@dataclass(frozen=True)
class ProgramAnswer:
    """What the script of a generated program gave. `names` are those of its values."""

    answer: Answer
    names: list[str]
    placement: Placement
