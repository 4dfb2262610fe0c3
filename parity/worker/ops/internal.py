"""Kernels that Paddle's own training code launches, and that no public function calls alone."""

from __future__ import annotations

from typing import Any

from paddle import _C_ops


def clip_by_norm(x: Any, max_norm: float) -> Any:
    return _C_ops.clip_by_norm(x, max_norm)


def squared_l2_norm(x: Any) -> Any:
    return _C_ops.squared_l2_norm(x)


def mean_all(x: Any) -> Any:
    return _C_ops.mean_all(x)
