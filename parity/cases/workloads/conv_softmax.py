"""Paddle's own IPU save-and-load test: one convolution, softmax and Adam, with a reload half way."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from parity.cases.training import Data, Workload, shipped
from parity.cases.workloads import Entry, only_targets
from parity.cases.workloads._ipu import on_ipu
from parity.settings import Settings
from parity.vocabulary import MODES


def _data(rng: np.random.Generator) -> Data:
    return Data([(rng.random((32, 3, 10, 10)), rng.integers(0, 10, (32, 1)))])


CONV_SOFTMAX = Workload(
    "conv_softmax",
    model=shipped("conv_softmax:ConvSoftmax"),
    loss=None,
    optimizer=shipped("common:optimizer", kind="Adam", learning_rate=0.01),
    data=_data,
    steps=200,
    resume_at=100,
    options={"specs": True},
)


def workloads(settings: Settings) -> Iterator[Entry]:
    quick = only_targets("eager-float32", "eager-O1", "to_static-float32", "to_static-float16")
    yield Entry(CONV_SOFTMAX, modes=MODES, smoke=True, quick=lambda target: quick(target) or on_ipu(target))
