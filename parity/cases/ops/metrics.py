"""Metrics, and kernels that only Paddle's own layers and losses launch."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import drawn, indices, op, plain, tensor

WORKER = "parity.worker.ops.internal"
ranked = drawn(lambda random, shape: random.permuted(np.indices(shape)[-1], axis=-1) / 8)  # no ties, in any dtype


def accuracy(scores: Any, label: Any, k: int = 1) -> Any:
    above = np.sum(plain(scores) > np.take_along_axis(plain(scores), label, -1), -1)
    return np.float32(np.sum(above < k) / max(len(label), 1))


def classified(rows: int = 37, classes: int = 6, *, k: int = 1) -> Any:
    if k <= classes <= 256:
        return tensor(rows, classes, domain=ranked), tensor(rows, 1, domain=indices(classes))
    return None


# For other dtypes, the CPU gives float32 and the GPU the scores' own.
op(
    "metric.accuracy",
    accuracy,
    classified,
    attrs={"k": [3]},
    grad=False,
    name="accuracy",
    run=f"{WORKER}:accuracy",
    dtypes=("float32",),
)
op("mean", np.mean, name="mean_all", kernel="mean_all", run=f"{WORKER}:mean_all")
