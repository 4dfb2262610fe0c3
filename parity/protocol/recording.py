"""Ops as a model calls them. A recording stores these by position, so a change to them needs a new format."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Sequence

import numpy as np

from parity.protocol.devices import Launch
from parity.protocol.ops import Array
from parity.wire import message

RECORDING_FORMAT = 2  # format 1 lacks `Unseen`, `Losses` and the last fields of a `Tally`, which have defaults
DRAWS = "it draws random numbers"  # why a launch has no truth
IN_GRAPH = "the ops inside to_static or a program cannot be seen"
STOPPED = ".stopped"  # the suffix of a process's log once watching has had to stop there; the reason comes before it
UNCAUGHT = "uncaught exception: "  # begins the last line of the log of a watched process that ended in one
WATCH_VARIABLE = "PARITY_WATCH"  # tells the processes of a watched script what to record, and where
# Among a call's arguments: the start of a dtype's name, the device itself, and a tensor that has no memory yet.
DTYPE, PLACE, UNSET = "dtype:", "place:", "unset:"
CUSTOM = "custom"  # the name of an observation of a user's own op, whose arguments are its truth
EXTENSION = "_paddle_cpp_extension_"  # begins the name of the module that Paddle writes for a C++ extension
RUN_VARIABLE = "PARITY_RUN"  # tells the workers of one run from those of another
ADD_IN_TURN = "add_in_turn"  # the name of a call that is not Paddle's: it adds a list of tensors, one `add` at a time
# The ops that compute from their arguments alone. Others are never recorded, and never run for a recording.
RECORDABLE = re.compile(
    r"__[a-z]+__|c_identity|(?!.*(save|load|file|print|program|send|recv|sync_|dist_|barrier|comm_|shadow|feed|fetch|share_))"
    r"(?!c_|mp_|py_|all_(gather|reduce|to)|(broadcast|reduce)(_|_scatter)?$|memcpy)[a-z]\w*"
)


def is_in_place(name: str) -> bool:
    """Whether it is the in-place variant of an op, as `relu_` is and the operator `__add__` is not."""
    return name.endswith("_") and not name.endswith("__")


def writes_to_input(name: str) -> bool:
    return name in ("batch_norm", "__setitem__", "rnn") or is_in_place(name)


@message
@dataclass(frozen=True)
class Site:
    """Where a call was made. The file is the innermost one that is not Paddle's."""

    step: int
    layer: str = ""
    file: str = ""
    line: int = 0


@message
@dataclass(frozen=True)
class Observation:
    """A call of one of `paddle._C_ops` or of a tensor's operator, with what the device returned for it.

    A large call is cut down to a smaller one that has some of the same results. With an `upstream`, `values` are the
    gradients of the arrays that want one.
    """

    name: str
    arguments: tuple[Any, Any]
    arrays: list[Array]  # as the kernel got them, so after AMP's casts
    whole_shapes: list[list[int]]  # of the arrays, before they were cut
    outputs: dict[int, str]  # the dtype of each result that is judged or differentiated, by its position
    launches: list[Launch]
    site: Site
    values: list[Any] = field(default_factory=list)
    upstream: Array | None = None  # the gradients of `outputs`, flat and end to end
    changed: list[int] = field(default_factory=list)  # the arrays that the call wrote to, and should not have
    overflowed: bool = False  # it made a NaN or an infinity from finite inputs
    raised: str = ""
    in_backward: bool = False
    repeats_launch: bool = False  # another observation, of another gradient, has counted this launch

    @property
    def repeatable(self) -> bool:
        """Whether another call would give the same. A dropout would draw another mask than the one recorded."""
        return "kept" not in self.arguments[1]


@message
@dataclass(frozen=True)
class Tally:
    """All that was launched while one step was recorded, whether or not an observation covers it."""

    step: int
    launches: list[tuple[Launch, int]]
    skipped: dict[str, str]  # why a kernel's launch has no observation
    graphs: dict[str, int] = field(default_factory=dict)  # format 1 has here the calls of each graph that was not seen
    loss_scaled: bool = False
    fell_back: Sequence[str] = ()  # the kernels that ran on the CPU because the device has none
    raised: dict[str, str] = field(default_factory=dict)  # the exception of each kernel that raised in a backward pass
    harmless: Sequence[tuple[Launch, int, str]] = ()  # how many of `launches` cannot matter, and why
    one_call: bool = False  # it covers only calls that were the first of their kind, between the watched steps
    blind: bool = False  # the script has turned off the log, so that launches may be missing
    custom: Sequence[str] = ()  # the kernels of `skipped` that are a user's own ops


@message
@dataclass(frozen=True)
class Unseen:
    """Something that a watched script ran, and whose launches could not be recorded."""

    name: str
    why: str


@message
@dataclass(frozen=True)
class Losses:
    """The loss of each of some steps, watched or not."""

    steps: list[int]
    values: np.ndarray


@message
@dataclass(frozen=True)
class Watched:
    """The first entry of a process's recording."""

    format: int
    rank: int | None
    paddle: str
