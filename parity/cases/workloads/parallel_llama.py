"""The small Llama on two ranks, split in each of three ways, against the reference on one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from parity.cases.training import shipped
from parity.cases.workloads import Entry, always, only_targets
from parity.cases.workloads.llama import LENGTH, llama
from parity.settings import Settings

_FORMS = {"tensor_parallel": "tensor", "sharded": "sharded", "pipelined": "pipeline"}


def workloads(settings: Settings) -> Iterator[Entry]:
    words, width, steps = (64, 64, 8) if settings.level == "full" else (16, 16, 3)
    sizes = {"words": words, "length": LENGTH, "width": width, "layers": 2}
    for name, form in _FORMS.items():
        workload = replace(
            llama(words, width, 2, steps),
            name=f"llama_{name}",
            model=shipped("parallel_llama:llama", **sizes, splits_weights=form == "tensor"),
            reference=shipped("parallel_llama:llama", **sizes),
            options={"ranks": 2, "parallel": form},
        )
        entry = Entry(workload, modes=("eager",), precisions=("float32",), applies=lambda x: x.backend.has_runtime)
        yield entry
        reloaded = replace(workload, resume_at=steps - 1)
        yield replace(entry, workload=reloaded, kind="resume", quick=always if form == "tensor" else only_targets())
