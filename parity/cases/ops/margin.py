"""The loss of face recognition, and the sampling of classes that goes with it."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import among, between, call, constant, detached, follows, indices, op, or_backward, tensor
from parity.cases.ops._losses import reduced


def margin_cross_entropy(
    logits: Any,
    label: np.ndarray,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    return_softmax: bool = False,
    reduction: str | None = "mean",
) -> Any:
    """The logits are cosines. That of the true class becomes cos(margin1 · θ + margin2) − margin3."""
    place = np.arange(len(logits)), label.reshape(-1)
    target, shifted = logits[place], logits.copy()
    if margin1 != 1 or margin2:
        target = np.cos(constant(margin1) * np.arccos(target) + margin2)
    shifted[place] = target - margin3
    shifted = shifted * scale
    shifted = shifted - detached(shifted).max(-1, keepdims=True)

    def log_softmax(z: Any) -> Any:
        return z - np.log(np.exp(z).sum(-1, keepdims=True))

    logs = or_backward(log_softmax, shifted, lambda g, y: g - np.exp(y) * g.sum(-1, keepdims=True))
    loss = reduced(-logs[place].reshape(-1, 1), reduction or "none")
    return (loss, np.exp(detached(logs))) if return_softmax else loss


def cosines(rows: int = 5, classes: int = 37, *, _labels: str = "int64", scale: float = 2.0) -> Any:
    label = tensor(rows, *[1] * (_labels == "int32"), domain=indices(classes, dtype=_labels))
    return call(tensor(rows, classes, domain=between(-1, 1)), label, scale=scale, reduction=None)


def class_center_sample(label: np.ndarray, num_classes: int, num_samples: int) -> Any:
    """For the shapes and dtypes. Every class that is present is kept, even if that makes too many."""
    return label, np.zeros(max(num_samples, len(np.unique(label))), label.dtype)


def keeps_present_classes(outputs: Any, label: np.ndarray, num_classes: int, num_samples: int) -> dict[str, Any]:
    (remapped, sampled), (present, places) = outputs, np.unique(label, return_inverse=True)
    absent, others = np.setdiff1d(np.arange(num_classes), present), sampled[len(present) :]
    return {
        "the classes that are present come first": (sampled[: len(present)], present),
        "the labels are their places": (remapped, places),
        "the others are distinct and absent": np.isin(others, absent).all() and len(set(others)) == len(others),
        "distribution": follows(np.searchsorted(absent, others), lambda v: np.floor(v + 1) / len(absent)),
    }


op(
    "nn.functional.margin_cross_entropy",
    margin_cross_entropy,
    cosines,
    attrs=[
        {"scale": 64.0},
        {"margin1": 1.35, "margin2": 0.0},
        {"margin2": 0.0, "margin3": 0.35},
        {"margin1": 0.8, "margin2": 0.7, "margin3": 0.2, "return_softmax": True},
        {"reduction": "mean"},
        {"reduction": "sum", "return_softmax": True},
        {"reduction": "none", "_labels": "int32"},
    ],
    composite=True,
)
op(
    "nn.functional.class_center_sample",
    class_center_sample,
    {
        "": lambda count=40: (tensor(count, domain=among(range(3000), None)), 3000, 600),
        "crowded": lambda count=20: (tensor(count, domain=among(range(10), None)), 10, 4),
    },
    dtypes=["int64", "int32"],
    random=True,
    holds=keeps_present_classes,
)
