"""The losses that image classifiers are trained with."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import functional as F

from parity.worker.training.models.resnet import ResNet


def label_smoothing(scores: Any, label: Any) -> Any:
    target = F.one_hot(label.flatten(), scores.shape[-1])
    if "16" in str(scores.dtype):  # a static program takes no soft labels in these
        scores = scores.astype("float32")
    return F.cross_entropy(scores, F.label_smooth(target.astype(scores.dtype), epsilon=0.125), soft_label=True)


def mixup(scores: Any, first: Any, second: Any, weight: Any) -> Any:
    one, other = (F.cross_entropy(scores, label, reduction="none") for label in (first, second))
    weight = weight.astype(one.dtype)
    return weight * one + (1 - weight) * other


def three_heads(scores: list, label: Any) -> dict:
    main, *auxiliary = [F.cross_entropy(score, label) for score in scores]
    return {"main": main, "second": auxiliary[0] * 0.25, "third": auxiliary[1] * 0.25}


class Distilled(paddle.nn.Layer):
    """A student beside a frozen teacher."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.student, self.teacher = ResNet(classes), ResNet(classes)
        for parameter in self.teacher.parameters():
            parameter.stop_gradient = True

    def forward(self, image: Any) -> list:
        return [self.student(image), self.teacher(image)]


def jensen_shannon(scores: list) -> Any:
    student, teacher = (F.softmax(score) for score in scores)
    log_middle = paddle.log((student + teacher) * 0.5)
    terms = student * (F.log_softmax(scores[0]) - log_middle) + teacher * (F.log_softmax(scores[1]) - log_middle)
    return terms.mean() * (0.5 * terms.shape[-1])
