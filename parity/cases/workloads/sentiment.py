"""An embedding under a sequence convolution or an LSTM, over sentences of different lengths."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from parity.cases.training import Batch, Data, Workload, shipped
from parity.cases.workloads import Entry, only_targets
from parity.settings import Settings


def sentiment(model: str, cut: bool, words: int, width: int, longest: int, batches: int) -> Workload:
    def batch(rng: np.random.Generator) -> Batch:
        labels, lengths = rng.integers(0, 2, (8, 1)), rng.integers(2, longest + 1, 8)
        # Three words in four come from the half of the vocabulary that goes with the label.
        telling = labels ^ (rng.random((8, longest)) < 0.25)
        ids = 1 + rng.integers(0, words // 2 - 1, (8, longest)) + telling * (words // 2)
        lengths = np.minimum(lengths, longest // 2) if cut else lengths
        ids[np.arange(longest) >= lengths[:, None]] = 0
        return ids[:, : longest // 2 if cut else lengths.max()], lengths, labels

    return Workload(
        "sentiment",
        model=shipped(f"sentiment:{model}", words=words, width=width),
        loss=shipped("common:cross_entropy"),
        optimizer=shipped("common:optimizer", kind="Adam", learning_rate=0.002),
        metrics=shipped("common:top_k"),
        data=lambda rng: Data([batch(rng) for _ in range(batches)], [batch(rng) for _ in range(2)]),
        steps=2 * batches,
    )


def workloads(settings: Settings) -> Iterator[Entry]:
    size = (2000, 64, 40, 16) if settings.level == "full" else (40, 8, 10, 4)
    yield Entry(sentiment("Convolution", False, *size), "conv", quick=only_targets("eager-float32", "eager-bfloat16"))
    yield Entry(sentiment("Convolution", True, *size), "conv_cut", quick=only_targets("to_static-O1"))
    yield Entry(sentiment("Recurrent", False, *size), "lstm", quick=only_targets("eager-float32"))
    yield Entry(sentiment("Recurrent", True, *size), "lstm_cut", quick=only_targets())
