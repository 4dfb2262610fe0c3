"""Ops that are statements, or that write to their input, as functions."""

from __future__ import annotations

from typing import Any

import paddle


def _writable(x: Any) -> Any:
    """Autograd refuses a write to a leaf. Any other tensor is written where it lies, strides and all."""
    return x if x.stop_gradient else x.clone()


def setitem(x: Any, index: Any, value: Any) -> Any:
    if not paddle.in_dynamic_mode():
        return paddle.static.setitem(x.clone(), index, value)
    x = _writable(x)
    x[index] = value
    return x


def fill(x: Any, value: Any) -> Any:
    return _writable(x).fill_(value)


def zero(x: Any) -> Any:
    return _writable(x).zero_()


def fill_diagonal(x: Any, value: Any, **attrs: Any) -> Any:
    return _writable(x).fill_diagonal_(value, **attrs)


def made_contiguous(x: Any) -> Any:
    return x.T.contiguous()
