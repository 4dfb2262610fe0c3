"""Calls of the methods of `paddle.distribution`'s classes."""

from __future__ import annotations

from typing import Any

from parity.worker.ops.batch import resolve


def method(family: str, name: str, parameters: list, *arguments: Any) -> Any:
    """The argument of `kl_divergence` is the other distribution's parameters."""
    kind = resolve(f"distribution.{family}")
    if name == "kl_divergence":
        return resolve("distribution.kl_divergence")(kind(*parameters), kind(*arguments[0]))
    return getattr(kind(*parameters), name)(*arguments)
