"""A margin head with a dict of losses, two optimizers under one loss scaler, and a cap on the steps of an epoch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.cases.training import Data, Workload, batched, shipped
from parity.cases.workloads import Entry, only_targets
from parity.settings import Settings

_CLASSES = 6


def recognition(multi_label: bool, width: int, batch: int, steps_per_epoch: int) -> Workload:
    def data(rng: np.random.Generator) -> Data:
        count = batch * (steps_per_epoch + 2)
        labels = rng.integers(0, _CLASSES, count)
        members = np.maximum(np.eye(_CLASSES)[labels], multi_label * (rng.random((count, _CLASSES)) < 0.2))
        looks = rng.standard_normal((_CLASSES, 3, 1, 1))
        images = np.tensordot(members, looks, 1) + rng.standard_normal((count, 3, 9, 9))
        return Data(batched(batch, images, members if multi_label else labels))

    steps = 3 * steps_per_epoch
    return Workload(
        "recognition",
        model=shipped("recognition:Recogniser", classes=_CLASSES, width=width, multi_label=multi_label),
        loss=None,
        optimizer=shipped("recognition:optimizers", steps=steps),
        data=data,
        steps=steps,
        resume_at=steps // 2,
        steps_per_epoch=steps_per_epoch,
        by_epoch=(0,),
        scaler={"incr_every_n_steps": 5},
    )


def workloads(settings: Settings) -> Iterator[Entry]:
    size = (32, 32, 12) if settings.level == "full" else (8, 8, 4)
    single = recognition(False, *size)
    yield Entry(single, quick=only_targets("eager-float32", "eager-O1"))
    yield Entry(recognition(True, *size), "multi_label", quick=only_targets("to_static-O2"))
    # The first steps overflow at this scale: each must be skipped, and every second one must shrink it.
    overflowing = {"init_loss_scaling": 2.0**24, "decr_every_n_nan_or_inf": 2, "decr_ratio": 2.0**-6}
    forced = replace(single, scaler={**single.scaler, **overflowing}, resume_at=3)
    yield Entry(forced, "overflow", precisions=("O1", "O2"), quick=only_targets("eager-O2"))
