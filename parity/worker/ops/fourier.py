"""Calls of complex functions on real tensors, through which their gradients can be checked."""

from __future__ import annotations

from typing import Any

import paddle

from parity.worker.ops.batch import resolve


def in_parts(api: str, real: Any, imag: Any, **arguments: Any) -> Any:
    """With None for `imag`, the input is real."""
    result = resolve(api)(real if imag is None else paddle.complex(real, imag), **arguments)
    return [paddle.real(result), paddle.imag(result)] if paddle.is_complex(result) else result
