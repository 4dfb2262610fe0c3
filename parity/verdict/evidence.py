"""What a check saw. It holds no verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from parity.protocol.devices import Placement
from parity.result import Mismatch


@dataclass(frozen=True)
class OfKernels:
    """An op check tests these kernels, one of which must run. With none named, it tests all that it launches."""

    kernels: Sequence[str] = ()


@dataclass(frozen=True)
class OfModel:
    """A training or layer check tests every kernel that computes, except those that the harness adds."""

    harness: Sequence[str] = ()


@dataclass(kw_only=True)
class Evidence:
    """Each planned sample or step is right, wrong, wrong as the CPU is, or not run.

    If a crash, a hang or an exception kept others from running, its mismatch accounts for them too.
    """

    right: int = 0
    wrong: list[Mismatch] = field(default_factory=list)
    inherited: list[Mismatch] = field(default_factory=list)  # the CPU's answer is wrong in the same way
    missing_kernel: list[Mismatch] = field(
        default_factory=list
    )  # wrong only because a kernel is missing; each names it
    not_run: list[str] = field(default_factory=list)  # the reasons
    undecided: list[str] = field(default_factory=list)  # why a wrong answer might have passed
    placement: Placement = field(default_factory=Placement)
    under_test: OfKernels | OfModel | None = None  # None where the numbers came from elsewhere, or there are none
    # A vendor asks whether a fault is the device's. The owner of a model or an op asks whether its numbers are right.
    users_own: bool = False

    # The rest is passed on to the result, and has no part in the verdict.
    calls: Mapping[str, str] = field(default_factory=dict)  # each sample's call as text, by the sample's name
    ratio: float | None = None
    kernel: str | None = None  # the kernel under suspicion
    notes: list[str] = field(default_factory=list)
    left_out: str = ""  # a line for the terminal, if something that the user listed or would expect was not checked
    details: dict[str, Any] = field(default_factory=dict)
    trial: Any = field(default=None, repr=False)  # the check's own state, for a diagnosis
