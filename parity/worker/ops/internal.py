"""Kernels that Paddle's own training code launches, and that no public function calls alone."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import _C_ops


def assign_value(x: Any) -> Any:
    """The values reach the kernel as an attribute."""
    return paddle.assign(x.numpy())


def clip_by_norm(x: Any, max_norm: float) -> Any:
    return _C_ops.clip_by_norm(x, max_norm)


def squared_l2_norm(x: Any) -> Any:
    return _C_ops.squared_l2_norm(x)


def mean_all(x: Any) -> Any:
    return _C_ops.mean_all(x)


def accuracy(scores: Any, label: Any, k: int = 1) -> Any:
    """In eager mode, `paddle.metric.accuracy` takes an older way, on which the kernel cannot be seen."""
    return _C_ops.accuracy(*paddle.topk(scores, k), label)[0]
