"""LeNet on digits, through a DataLoader, with top-1 and top-5 after each epoch."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from parity.cases import training_digits as digits
from parity.cases.training import Data, Workload, batched, shipped
from parity.cases.workloads import Entry, only_targets
from parity.cases.workloads._ipu import on_ipu
from parity.settings import Settings

_MEAN, _DEVIATION = 0.1307, 0.3081


def lenet(batch: int, steps_per_epoch: int, epochs: int, held_out: int, mnist: Path | None = None) -> Workload:
    def data(rng: np.random.Generator) -> Data:
        source = functools.partial(digits.mnist, mnist) if mnist else digits.drawn
        parts = source("train", batch * steps_per_epoch, rng), source("t10k", held_out, rng)
        training, test = (
            batched(batch, (images[:, None] - _MEAN) / _DEVIATION, labels[:, None]) for images, labels in parts
        )
        return Data(training, test)

    return Workload(
        "lenet",
        model={"module": "paddle.vision.models", "name": "LeNet"},
        loss=shipped("common:cross_entropy"),
        optimizer=shipped("common:optimizer", kind="Adam", learning_rate=0.001),
        metrics=shipped("common:top_k", ks=(1, 5)),
        data=data,
        steps=steps_per_epoch * epochs,
        resume_at=steps_per_epoch * (epochs // 2),
        steps_per_epoch=steps_per_epoch,
        options={"loader": True, "auto_cast": {"custom_black_list": ["flatten_contiguous_range", "greater_than"]}},
    )


def workloads(settings: Settings) -> Iterator[Entry]:
    if settings.mnist:
        digits.files(settings.mnist)  # a wrong folder is a usage error, and is found before anything runs
        workload = lenet(batch=64, steps_per_epoch=62, epochs=3, held_out=1000, mnist=settings.mnist)
    elif settings.level == "full":
        workload = lenet(batch=32, steps_per_epoch=16, epochs=3, held_out=128)
    else:
        workload = lenet(batch=8, steps_per_epoch=6, epochs=2, held_out=16)
    quick = only_targets(
        "eager-float32", "eager-float16", "eager-O1", "to_static-float32", "to_static-O2", "sot-float32"
    )
    variant = "mnist" if settings.mnist else ""
    yield Entry(workload, variant, smoke=True, quick=lambda target: quick(target) or on_ipu(target))
