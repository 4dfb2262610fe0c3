"""Recognition: the head needs the label, the loss has parts, and the class centres have an optimizer of their own."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn
from paddle.nn import functional as F

_MARGIN, _SCALE = 0.2, 8.0


class Recogniser(nn.Layer):
    """An additive-margin head and a centre loss. `label` is a class, or with `multi_label` a row of 0s and 1s."""

    def __init__(self, classes: int, width: int, multi_label: bool) -> None:
        super().__init__()
        self.classes, self.multi_label = classes, multi_label
        self.trunk = nn.Sequential(
            nn.Conv2D(3, width, 3, stride=2),
            nn.GELU(),
            nn.AdaptiveAvgPool2D(2),
            nn.Flatten(),
            nn.Linear(4 * width, width),
        )
        self.directions = self.create_parameter([width, classes])
        self.centres = self.create_parameter([classes, width])

    def forward(self, image: Any, label: Any) -> dict:
        features = self.trunk(image)
        members = (label if self.multi_label else F.one_hot(label, self.classes)).astype(features.dtype)
        cosines = paddle.matmul(_unit(features, axis=1), _unit(self.directions, axis=0))
        logits = _SCALE * (cosines - _MARGIN * members)
        if self.multi_label:
            # Half precision now and then cancels to exactly zero, where Paddle 3's gradient is wrong.
            margin = F.binary_cross_entropy_with_logits(logits + 2.0**-14, members)
        else:
            margin = F.cross_entropy(logits, label)
        return {"margin": margin, "centre": 0.1 * paddle.square(features - paddle.matmul(members, self.centres))}


def optimizers(model: Recogniser, steps: int) -> list:
    """The centres' first, with a schedule by epoch; then the network's, with one by step."""
    network = [*model.trunk.parameters(), model.directions]
    by_epoch = paddle.optimizer.lr.StepDecay(0.5, step_size=1, gamma=0.5)
    by_step = paddle.optimizer.lr.CosineAnnealingDecay(0.05, T_max=steps)
    return [
        paddle.optimizer.SGD(by_epoch, parameters=[model.centres]),
        paddle.optimizer.Momentum(by_step, momentum=0.9, parameters=network, weight_decay=1e-4),
    ]


def _unit(vectors: Any, axis: int) -> Any:
    return vectors / paddle.sqrt(paddle.square(vectors).sum(axis, keepdim=True))
