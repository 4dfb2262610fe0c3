"""A word model with a shared embedding and SGD, tested with a program cloned from the training one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from parity.cases.training import Data, Workload, batched, shipped
from parity.cases.workloads import Entry, only_targets
from parity.settings import Settings
from parity.vocabulary import MODES


def ngram(words: int, width: int, batch: int, steps_per_epoch: int) -> Workload:
    def data(rng: np.random.Generator) -> Data:
        """A text that mostly counts upwards, so that there is something to learn."""
        text = np.cumsum(rng.choice([1, 2, 7], batch * (steps_per_epoch + 1) + 4, p=[0.8, 0.15, 0.05])) % words
        *context, fifth = np.lib.stride_tricks.sliding_window_view(text, 5).T.copy()
        *batches, held_out = batched(batch, *context, fifth[:, None])
        return Data(batches, [held_out])

    return Workload(
        "ngram",
        model=shipped("ngram:NGram", words=words, width=width, hidden=4 * width),
        loss=shipped("common:cross_entropy"),
        optimizer=shipped("common:optimizer", kind="SGD", learning_rate=0.5),
        metrics=shipped("common:top_k"),
        data=data,
        steps=2 * steps_per_epoch,
        resume_at=steps_per_epoch,
        options={"clone_for_test": True},
    )


def workloads(settings: Settings) -> Iterator[Entry]:
    workload = ngram(256, 32, 64, 16) if settings.level == "full" else ngram(24, 8, 16, 3)
    yield Entry(workload, modes=MODES, quick=only_targets("static-float32"))
