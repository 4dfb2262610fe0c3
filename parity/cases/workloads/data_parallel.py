"""LeNet on two ranks, each with half of every batch, against the reference with all of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from parity.cases.workloads import Entry, only_targets
from parity.cases.workloads.lenet import lenet
from parity.settings import Settings


def workloads(settings: Settings) -> Iterator[Entry]:
    batch, steps = (32, 16) if settings.level == "full" else (8, 3)
    single = lenet(batch, steps_per_epoch=steps, epochs=1, held_out=batch)
    workload = replace(single, name="data_parallel", resume_at=None, options={**single.options, "ranks": 2})
    yield Entry(workload, modes=("eager",), precisions=("float32", "O1"), quick=only_targets("eager-float32"))
