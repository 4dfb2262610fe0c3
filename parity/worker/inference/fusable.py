"""Small graphs, each with a pattern that predictors commonly fuse."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn
from paddle.nn import functional as F


class _Linear(nn.Linear):
    """On a CUDA build `nn.Linear` is one op already, which leaves a pass nothing to fuse."""

    def forward(self, x: Any) -> Any:
        return paddle.matmul(x, self.weight) + self.bias


def _varied(layer: Any) -> Any:
    """A norm starts as the identity and a bias as zero, which a wrong fusion would get right."""
    for parameter in layer.parameters():
        if parameter.ndim == 1:
            parameter.set_value(paddle.uniform(parameter.shape, min=0.5, max=1.5))
    return layer


def conv_bn() -> Any:
    return _varied(nn.Sequential(nn.Conv2D(3, 8, 3, bias_attr=False), nn.BatchNorm2D(8)))


def conv_bias() -> Any:
    return _varied(nn.Conv2D(3, 8, 3))


def conv_activation() -> Any:
    return _varied(nn.Sequential(nn.Conv2D(3, 8, 3), nn.ReLU()))


def matmul_bias() -> Any:
    return _varied(nn.Sequential(_Linear(16, 24), nn.ReLU(), _Linear(24, 5)))


class MatmulScale(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.weight = self.create_parameter([16, 8])

    def forward(self, x: Any) -> Any:
        return paddle.scale(paddle.matmul(x, self.weight), 0.375)


class Attention(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.projections = _varied(nn.LayerList([_Linear(16, 16) for _ in range(3)]))

    def forward(self, x: Any) -> Any:
        q, k, v = (projection(x).reshape([0, 0, 2, 8]).transpose([0, 2, 1, 3]) for projection in self.projections)
        weights = F.softmax(paddle.scale(paddle.matmul(q, k, transpose_y=True), 8**-0.5))
        return paddle.matmul(weights, v).transpose([0, 2, 1, 3]).reshape([0, 0, 16])


class ResidualNorm(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm = _varied(_Linear(16, 16)), _varied(nn.LayerNorm(16))

    def forward(self, x: Any) -> Any:
        return self.norm(x + self.linear(x))
