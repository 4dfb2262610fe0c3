"""Choices made by a hash of names, so that nobody makes them."""

from __future__ import annotations

import hashlib


def lot(*names: object) -> float:
    """A number in [0, 1) that depends on these names alone."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, names)).encode()).digest()[:6], "big") / 2**48


def held_out(kernel: str = "", kind: str = "") -> bool:
    """Whether budgets and inputs must not be tuned on it: a third of the kernels, and a third of the kinds."""
    return any(name and lot(name) < 1 / 3 for name in (kernel.removesuffix("_grad"), kind))
