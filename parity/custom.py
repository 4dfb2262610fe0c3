"""The references of a model's custom ops, for `parity check` and `parity watch`."""

from __future__ import annotations

from typing import Any, Callable

REFERENCES: dict[str, Callable[..., Any]] = {}


def register_reference(op: Any, reference: Callable[..., Any]) -> None:
    """Say what a custom op should compute. Outside a run of this suite, that has no effect.

    Args:
        op: The name that `PD_BUILD_OP` gives it, its Python function, or a subclass of `PyLayer`.
        reference: A composition of Paddle's own ops that takes the same arguments. It is run on the CPU in float64.

    Raises:
        TypeError: `reference` is not a function, or `op` has no name.
    """
    name = op if isinstance(op, str) else getattr(op, "__name__", None)
    if not name or not callable(reference):
        raise TypeError("register_reference takes a custom op or its name, and then a function of tensors")
    REFERENCES[name] = reference
