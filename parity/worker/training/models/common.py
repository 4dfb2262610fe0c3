"""Optimizers, losses and metrics that several workloads use."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle.nn import functional as F

from parity.worker.missing import exported

cross_entropy = F.cross_entropy


def optimizer(parameters: list, kind: str, schedule: tuple[str, dict] | None = None, **arguments: Any) -> Any:
    """One of `paddle.optimizer`, by name; `schedule` is the name and arguments of a scheduler."""
    if schedule:
        arguments["learning_rate"] = exported(paddle.optimizer.lr, schedule[0])(**schedule[1])
    return exported(paddle.optimizer, kind)(parameters=parameters, **arguments)


def top_k(scores: Any, label: Any, ks: tuple[int, ...] = (1,)) -> dict:
    ranks = np.argsort(-scores.numpy(), axis=-1, kind="stable")
    hits = ranks == label.numpy().reshape(*ranks.shape[:-1], 1)
    return {f"top{k}": hits[..., :k].any(axis=-1).mean() for k in ks}
