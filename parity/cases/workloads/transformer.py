"""A decoder block under AdamW, with global-norm clipping, a warm-up and accumulated gradients."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from parity.cases.training import Data, Workload, batched, shipped
from parity.cases.workloads import Entry, only_targets
from parity.settings import Settings


def transformer(dropout: float, words: int, length: int, width: int, steps: int) -> Workload:
    def data(rng: np.random.Generator) -> Data:
        starts, strides = rng.integers(0, words, (32, 1)), rng.integers(1, 3, (32, 1))
        ids = (starts + strides * np.arange(length + 1)) % words
        return Data(batched(4, ids[:, :-1], ids[:, 1:, None]))

    return Workload(
        "transformer",
        model=shipped("transformer:Decoder", words=words, length=length, width=width, heads=2, dropout=dropout),
        loss=shipped("common:cross_entropy"),
        optimizer=shipped("transformer:optimizer", warm_up=steps * 3 // 4),
        data=data,
        steps=steps,
        resume_at=steps // 2,
        accumulate=1 if dropout else 2,
    )


def workloads(settings: Settings) -> Iterator[Entry]:
    size = (256, 32, 64, 24) if settings.level == "full" else (16, 6, 16, 8)
    yield Entry(transformer(0.0, *size), quick=only_targets("eager-float32", "eager-O2-bfloat16"))
    yield Entry(transformer(0.1, *size), "dropout", quick=only_targets("to_static-O1-bfloat16"))
