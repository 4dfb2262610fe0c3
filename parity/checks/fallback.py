"""Telling what goes wrong only because a kernel is missing from what a device's own kernel does wrong."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from parity.families import BOOKKEEPING, USING_GENERATOR
from parity.judge.training.resume import RANDOM_STATE
from parity.protocol.devices import Facts, Placement
from parity.protocol.ops import Answer
from parity.protocol.training import State, kind_of
from parity.result import Mismatch

# What Paddle says when an op that fell back has left a tensor where the next one does not look for it.
_MISPLACED = re.compile(r"place and dst_place do not match|place.* not support|kernel with key \(CPU", re.I)
NO_MEMORY = re.compile(r"holds no memory|not initialized", re.I)
_OF_THE_SCALER = ("check_finite_and_unscale", "update_loss_scaling")


def missing_for_call(
    placement: Placement, registered: Collection[str], answer: Answer, aliasing: bool, tested: str
) -> str | None:
    """The kernel whose fallback made a call go wrong; None if one of the device's own may be at fault.

    A fallback gives its output new storage, so a call that counts on `aliasing` goes wrong whatever else ran.
    """
    own = [kernel for kernel in placement.device if kernel in registered]
    if answer.values is None and (answer.kernel or own):
        return missing_for_error(placement, answer.kernel, answer.raised, [tested] if own else placement.fallback)
    return next(reversed(placement.fallback), None) if aliasing or not own else None


def missing_for_error(placement: Placement, kernel: str | None, message: str, updates: Collection[str]) -> str | None:
    """The kernel whose fallback caused an exception or a crash in `kernel`, if any.

    For an error between kernels, the last that fell back is named. Paddle's fallback trips over an output that one of
    the `updates` does not use. In any other kernel, a tensor with no memory is an input, which the kernel before it has
    left unwritten.
    """
    if kernel in placement.fallback:
        return kernel if kernel in (*updates, *_OF_THE_SCALER) or not NO_MEMORY.search(message) else None
    if kernel not in placement.device and (_MISPLACED.search(message) or NO_MEMORY.search(message)):
        return next(reversed(placement.fallback), None)
    return None


def missing_for_crash(kernel: str | None, facts: Facts) -> str | None:
    """The missing kernel behind a crash, if any. The placement is lost, so only the registry can tell."""
    absent = kernel in facts.known_kernels and kernel not in facts.kernels
    return kernel if kernel and absent and not BOOKKEEPING.fullmatch(kernel) else None


def missing_for_state(
    mismatch: Mismatch, fallback: Collection[str], updates: Sequence[str], updated: bool
) -> str | None:
    """The kernel whose fallback made a tensor of a training run wrong, if any.

    A kernel that fell back may write to a copy of what it should update. `updates` are the kernels that write the
    optimizers' state, and `updated` says that the tensor went wrong in an update.
    """
    if updated:
        writers = [kernel for kernel in fallback if kernel in updates]
    elif kind_of(mismatch.tensor) is State.BUFFER:
        writers = [kernel for kernel in fallback if kernel == "batch_norm"]
    else:  # it draws from the CPU's generator, which is not part of the device's random state
        writers = [kernel for kernel in fallback if mismatch.tensor == RANDOM_STATE and USING_GENERATOR.search(kernel)]
    return next(iter(writers), None)
