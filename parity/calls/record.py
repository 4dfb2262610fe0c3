"""A call of an op, and what the judge made of the device's answer to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from parity.calls.truth import Truth
from parity.cases.op import Op
from parity.cases.samples import Sample
from parity.judge.arithmetic import Arithmetic
from parity.judge.compare import Expected
from parity.protocol.ops import Answer
from parity.result import Mismatch


class Call(NamedTuple):
    op: Op
    sample: Sample
    arithmetic: Arithmetic  # what is declared for the kernels that it launches
    parameters: Sequence[str] = ()  # the names of the function's positional ones, for messages


class Status(Enum):
    RIGHT = auto()
    WRONG = auto()
    INHERITED = auto()  # the CPU's answer is wrong in the same way
    MISSING_KERNEL = auto()  # it is wrong only because a kernel fell back; each mismatch names that kernel
    NOT_JUDGED = auto()


class Reason(Enum):
    """Why a call was not judged."""

    MEANINGLESS = auto()  # the call means nothing for this op, or the CPU refuses it too
    NO_TRUTH = auto()
    UNTRIED = auto()  # the calls before it lost their workers and gave no answer
    NOT_IN_PADDLE = auto()  # this Paddle cannot make the call on any device
    NOT_ON_DEVICE = auto()


@dataclass(frozen=True, eq=False)
class Record:
    call: Call
    truth: Truth
    answer: Answer = field(default_factory=Answer)
    status: Status = Status.NOT_JUDGED
    reason: Reason | None = None
    mismatches: Sequence[Mismatch] = ()
    ratio: float = 0.0  # the worst error as a share of its budget
    conclusive: Mapping[str, bool] = field(default_factory=dict)  # by tensor, whether a wrong answer would have failed

    @property
    def sample(self) -> Sample:
        return self.call.sample

    @property
    def expected(self) -> list[Expected]:
        return self.truth if isinstance(self.truth, list) else []
