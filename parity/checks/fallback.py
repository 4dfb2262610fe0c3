"""Telling what goes wrong only because a kernel is missing from what a device's own kernel does wrong."""

from __future__ import annotations

from collections.abc import Collection

from parity.protocol import Answer, Placement


def missing_kernel(placement: Placement, registered: Collection[str], answer: Answer, aliasing: bool) -> str | None:
    """The kernel whose fallback made a call go wrong; None if one of the device's own may be at fault.

    A fallback gives its output new storage, so a call that counts on `aliasing` goes wrong whatever else ran.
    """
    missing = list(placement.fallback)
    own = [kernel for kernel in placement.device if kernel in registered]
    if not missing:
        return None
    if answer.values is None and answer.kernel:
        if answer.kernel in missing:
            return answer.kernel
        return None if answer.kernel in placement.device else missing[-1]
    return missing[-1] if aliasing or not own else None
