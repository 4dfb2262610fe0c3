"""The residual network under the other losses of image classification."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity.cases.training import Batch, Data, shipped
from parity.cases.workloads import Entry
from parity.cases.workloads.resnet import CLASSES, PRECISIONS, images, resnet
from parity.settings import Settings
from parity.vocabulary import MODES


def _mixed(rng: np.random.Generator) -> Batch:
    (one, first), (other, second) = images(rng, 8), images(rng, 8)
    weight = rng.beta(2, 2, (8, 1))
    return other + weight[..., None, None] * (one - other), first, second, weight


def workloads(settings: Settings) -> Iterator[Entry]:
    steps = 12 if settings.level == "full" else 2
    plain = replace(resnet(steps), name="losses", metrics=None, resume_at=None, data=lambda rng: Data([images(rng, 8)]))
    variants = {
        "label_smoothing": replace(plain, loss=shipped("losses:label_smoothing")),
        "mixup": replace(plain, loss=shipped("losses:mixup"), data=lambda rng: Data([_mixed(rng)])),
        "distillation": replace(
            plain,
            model=shipped("losses:Distilled", classes=CLASSES),
            loss=shipped("losses:jensen_shannon"),
            data=lambda rng: Data([images(rng, 8)[:1]]),
        ),
        "three_heads": replace(
            plain, model=shipped("resnet:ResNet", classes=CLASSES, heads=3), loss=shipped("losses:three_heads")
        ),
    }
    for variant, workload in variants.items():
        yield Entry(workload, variant, modes=MODES, precisions=PRECISIONS, quick=_quick)


def _quick(target: Any) -> bool:
    return (target.mode, target.precision) == ("static", "float32") and target.backend.name != "cpu"
