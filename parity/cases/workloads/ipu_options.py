"""LeNet under each of the IPU's options. The reference accumulates the same micro-batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from parity.cases.workloads import Entry, only_targets
from parity.cases.workloads._ipu import on_ipu
from parity.cases.workloads.lenet import lenet
from parity.settings import Settings
from parity.vocabulary import GRAPH_MODES

_BOTH = ("float32", "float16")
_VARIANTS = {  # options, precisions, and what the quick level runs
    "micro_batch": ({"micro_batch": 4}, _BOTH, "to_static-float32"),
    "sharded": ({"num_ipus": 2}, _BOTH, "static-float32"),
    "pipelined": ({"num_ipus": 2, "pipelining": True, "micro_batch": 2}, _BOTH, "static-float32"),
    "half_partials": ({"half_partials": True}, ("float16",), "static-float16"),
    "stochastic_rounding": ({"stochastic_rounding": True}, ("float16",), "static-float16"),
}


def workloads(settings: Settings) -> Iterator[Entry]:
    plain = replace(
        lenet(8, steps_per_epoch=12 if settings.level == "full" else 3, epochs=1, held_out=8), resume_at=None
    )
    for variant, (options, precisions, quick) in _VARIANTS.items():
        workload = replace(plain, options={"ipu": options})
        yield Entry(
            workload, variant, modes=GRAPH_MODES, precisions=precisions, applies=on_ipu, quick=only_targets(quick)
        )
