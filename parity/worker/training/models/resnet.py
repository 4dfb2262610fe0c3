"""A small residual network with batch norm, in either layout."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn
from paddle.nn import functional as F

WIDTHS = (4, 4, 8)  # of the stem and of each block


def _conv_norm(inputs: int, outputs: int, size: int, stride: int, layout: str) -> nn.Layer:
    conv = nn.Conv2D(inputs, outputs, size, stride, padding=size // 2, bias_attr=False, data_format=layout)
    return nn.Sequential(conv, nn.BatchNorm2D(outputs, data_format=layout))


class Block(nn.Layer):
    """Has what the fusion switches look for: norm then ReLU, norm then add then ReLU, and an input used twice."""

    def __init__(self, inputs: int, outputs: int, layout: str) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _conv_norm(inputs, outputs, 3, stride, layout)
        self.second = _conv_norm(outputs, outputs, 3, 1, layout)
        self.shortcut = _conv_norm(inputs, outputs, 1, stride, layout) if stride > 1 else nn.Identity()

    def forward(self, x: Any) -> Any:
        return F.relu(self.shortcut(x) + self.second(F.relu(self.first(x))))


class ResNet(nn.Layer):
    """With several `heads`, as in GoogLeNet, the earlier stages classify too, and it returns a list, deepest first."""

    def __init__(self, classes: int, layout: str = "NCHW", heads: int = 1) -> None:
        super().__init__()
        self.stem = _conv_norm(3, WIDTHS[0], 3, 1, layout)
        self.blocks = nn.LayerList([Block(*widths, layout) for widths in zip(WIDTHS, WIDTHS[1:])])
        self.pool = nn.AdaptiveAvgPool2D(1, data_format=layout)
        self.heads = nn.LayerList([nn.Linear(width, classes) for width in WIDTHS[::-1][:heads]])

    def forward(self, image: Any) -> Any:
        stages = [F.relu(self.stem(image))]
        for block in self.blocks:
            stages.append(block(stages[-1]))
        scores = [head(paddle.flatten(self.pool(stages[-1 - depth]), 1)) for depth, head in enumerate(self.heads)]
        return scores if len(scores) > 1 else scores[0]


def resnet50(classes: int) -> nn.Layer:
    """Each branch starts small, as in most recipes. At full size, one flipped ReLU would upset every gradient."""
    model = paddle.vision.models.resnet50(num_classes=classes)
    small = paddle.ParamAttr(initializer=nn.initializer.Constant(2**-4))
    for block in model.sublayers():
        if hasattr(block, "bn3"):
            block.bn3 = nn.BatchNorm2D(block.bn3.weight.shape[0], weight_attr=small)
    return model


def momentum(parameters: list, steps: int) -> Any:
    rate = paddle.optimizer.lr.CosineAnnealingDecay(0.05, T_max=steps)
    return paddle.optimizer.Momentum(rate, 0.9, parameters, weight_decay=paddle.regularizer.L2Decay(1e-4))
