"""Calls of the random ops that take their shape or dtype from no tensor, and of those that have gradients."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle.nn import functional as F

from parity.errors import Unsupported


def shaped_like(api: str, like: Any, **arguments: Any) -> Any:
    return getattr(paddle, api)(shape=like.shape, dtype=like.dtype, **arguments)


def permutation(like: Any) -> Any:
    return paddle.randperm(like.shape[0], dtype=like.dtype)


def truncated_normal(like: Any, **arguments: Any) -> Any:
    initializer = paddle.nn.initializer.TruncatedNormal(**arguments)
    return paddle.create_parameter(like.shape, like.dtype, default_initializer=initializer)


def with_gradient(api: str, x: Any, upstream: Any, **arguments: Any) -> list:
    """A draw, and the gradient through that same draw."""
    x = x.detach()
    x.stop_gradient = False
    y = getattr(F, api)(x, **arguments)
    (gradient,) = paddle.grad([y], [x], [upstream], allow_unused=True)
    if gradient is None:
        raise Unsupported(f"{api} has no gradient here")
    return [y, gradient]


def gradient_beside_a_draw(api: str, x: Any, upstream: Any) -> Any:
    """The gradient of `x` plus a draw from it. The draw hands back zeros, so this is `upstream`."""
    x = x.detach()
    x.stop_gradient = False
    draw = functools.reduce(getattr, api.split("."), paddle)
    return paddle.grad([x + draw(x.clone())], [x], [upstream])[0]
