"""Calls of fused ops that need more than their arguments."""

from __future__ import annotations

from typing import Any

import paddle


def _with_statistics(out: Any, *statistics: Any) -> tuple:
    """Paddle marks a norm's statistics as differentiable, but no gradient kernel takes their gradients."""
    for each in statistics:
        each.stop_gradient = True
    return (out, *statistics)


def rms_norm(*args: Any, **kwargs: Any) -> tuple:
    return _with_statistics(*paddle.nn.functional.rms_norm(*args, **kwargs))
