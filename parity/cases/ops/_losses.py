"""What the losses share."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from parity.cases.declare import call, op, stored


def reduced(losses: Any, reduction: str) -> Any:
    if reduction == "none":
        return losses
    if not losses.size:
        raise ValueError("libraries differ on the total of no losses")
    total = np.sum(stored(losses))
    return total / {"sum": 1, "mean": losses.size, "batchmean": (*losses.shape, 1)[0]}[reduction]


def loss(api: str, unreduced_truth: Callable[..., Any], form: Any, attrs: Any = None, **more: Any) -> None:
    """`each` gives the loss of each element, and that is what the generators try: a total would hide a wrong one."""

    def truth(*args: Any, reduction: str, **kwargs: Any) -> Any:
        return reduced(unreduced_truth(*args, **kwargs), reduction)

    unreduced(api, truth, form, attrs, **more)


def unreduced(api: str, truth: Callable[..., Any], form: Any, attrs: Any = None, **more: Any) -> None:
    """Declare a loss that is called with `reduction="none"`, unless a sample's attributes say otherwise."""

    @wraps(form)
    def inputs(*sizes: int, **own: Any) -> Any:
        made = form(*sizes, **own)
        if made is None:
            return None
        made = made if isinstance(made, call) else call(*made)
        return call(*made.args, **made.kwargs, reduction="none")

    attrs = attrs if isinstance(attrs, list) else {"reduction": ["mean", "sum"], **(attrs or {})}
    op(f"nn.functional.{api}", truth, inputs, attrs=attrs, **{"composite": True, **more})


def picked_class(scores: Any, label: np.ndarray, axis: int = -1) -> Any:
    return np.squeeze(np.take_along_axis(scores, np.expand_dims(label, axis), axis), axis)
