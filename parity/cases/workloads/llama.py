"""A Llama-style decoder of fused kernels. The CPU lacks them, so its reference is the same model unfused."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from parity.cases.training import Data, Workload, batched, shipped
from parity.cases.workloads import Entry, only_targets
from parity.settings import Settings

LENGTH = 32  # the least that CUDA's masked softmax takes


def llama(words: int, width: int, layers: int, steps: int) -> Workload:
    def data(rng: np.random.Generator) -> Data:
        starts, strides = rng.integers(0, words, (8, 1)), rng.integers(1, 3, (8, 1))
        ids = (starts + strides * np.arange(LENGTH + 1)) % words
        return Data(batched(2, ids[:, :-1], ids[:, 1:, None]))

    sizes = {"words": words, "length": LENGTH, "width": width, "layers": layers}
    return Workload(
        "llama",
        model=shipped("llama:Llama", fused=True, **sizes),
        reference=shipped("llama:Llama", fused=False, **sizes),
        loss=shipped("common:cross_entropy"),
        optimizer=shipped("transformer:optimizer", warm_up=steps),
        data=data,
        steps=steps,
    )


def workloads(settings: Settings) -> Iterator[Entry]:
    size = (64, 64, 2, 8) if settings.level == "full" else (16, 16, 1, 3)
    yield Entry(
        llama(*size),
        precisions=("float32", "O1", "O2", "O1-bfloat16", "O2-bfloat16"),
        applies=lambda target: target.backend.dispatches_kernels and target.backend.device != "cpu",
        quick=only_targets("eager-float32", "eager-O2-bfloat16"),
    )
