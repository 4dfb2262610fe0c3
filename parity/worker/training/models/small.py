"""Small models for the resume checks, where the state matters and the model does not."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn

from parity.worker.missing import exported


def plain() -> nn.Layer:
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def stateful() -> nn.Layer:
    """A model that has buffers and draws random numbers."""
    return nn.Sequential(
        nn.Linear(6, 8, bias_attr=False), nn.BatchNorm1D(8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 3)
    )


def scheduled(parameters: list, kind: str, arguments: dict) -> Any:
    return paddle.optimizer.Momentum(scheduler(kind, arguments), parameters=parameters)


def scheduler(kind: str, arguments: dict) -> Any:
    """One of `paddle.optimizer.lr`, by name."""
    functions = {
        "LambdaDecay": {"lr_lambda": lambda epoch: 0.9**epoch},
        "MultiplicativeDecay": {"lr_lambda": lambda _: 0.9},
    }
    return exported(paddle.optimizer.lr, kind)(**arguments, **functions.get(kind, {}))
