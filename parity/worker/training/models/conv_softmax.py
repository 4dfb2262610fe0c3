"""The model of Paddle's own IPU save-and-load test."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import functional as F


class ConvSoftmax(paddle.nn.Layer):
    """Returns its unreduced loss, which the driver averages: on an IPU, with `identity_loss`."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = paddle.nn.Conv2D(3, 1, kernel_size=2)

    def forward(self, image: Any, label: Any) -> Any:
        probabilities = F.softmax(paddle.flatten(self.conv(image), 1))
        return F.cross_entropy(probabilities, label, reduction="none", use_softmax=False)
