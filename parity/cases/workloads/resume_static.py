"""Resume through `static.save` and `static.load`, which is also the only way to restore an IPU's optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from parity.cases.training import shipped
from parity.cases.workloads import Entry, only_targets
from parity.cases.workloads._ipu import on_ipu
from parity.cases.workloads.resume import OPTIMIZERS, PLAIN, STATE
from parity.settings import Settings

_ON_IPU = ("SGD", "Momentum", "Adam", "AdamW", "Adamax", "Lamb", "Adadelta", "Adagrad", "RMSProp")


def workloads(settings: Settings) -> Iterator[Entry]:
    static, quick = ("static",), only_targets("static-float32", "static-O2")
    yield Entry(STATE, kind="resume", modes=static, quick=lambda target: quick(target) or on_ipu(target))
    for kind in _ON_IPU:
        arguments = {name: value for name, value in OPTIMIZERS[kind].items() if name != "use_nesterov"}
        optimizer = shipped("common:optimizer", kind=kind, **{"learning_rate": 0.02, **arguments})
        yield Entry(replace(PLAIN, optimizer=optimizer), kind, "resume", static, ("float32",), quick=on_ipu)
