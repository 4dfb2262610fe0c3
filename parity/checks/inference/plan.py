"""The shipped inference checks that a selection asks for."""

from __future__ import annotations

from collections.abc import Iterator

from parity.cases.inference import FUSIONS, Deployment
from parity.cases.workloads import always, catalogue
from parity.checks.inference.check import InferenceCheck
from parity.checks.selection import Selection
from parity.vocabulary import HALVES

PRECISIONS = ("float32", *HALVES)
_AT_QUICK = ("conv_softmax", "resnet", "transformer")
_WITH_OWN_PASSES = ("onednn", "gpu", "xpu")


def plan_inference(selection: Selection) -> Iterator[InferenceCheck]:
    settings = selection.settings
    if settings.level == "smoke":
        return
    everything = settings.level == "full" or bool(settings.modes or settings.precisions)
    # Most variants of a workload differ only in how they train.
    entries = [
        workload
        for workload in catalogue(settings)
        if workload.kind == "train" and "eager" in workload.modes and workload.applies is always
    ]
    distinct = {
        (entry.workload.name, repr(entry.workload.model)): entry
        for entry in reversed(entries)
        if "ranks" not in entry.workload.options
    }
    trained = list(reversed(distinct.values()))
    for target in selection.targets(["static"], PRECISIONS):
        backend = target.backend
        if not (everything or target.precision == "float32" or (target.precision, backend.name) == ("float16", "gpu")):
            continue
        for entry in (
            check for check in trained if everything or (check.workload.name in _AT_QUICK and not check.variant)
        ):
            deployment = Deployment(entry.workload)
            yield InferenceCheck(name=entry.workload.name, variant=entry.variant, target=target, deployment=deployment)
        for name, fusion in FUSIONS.items():
            if everything or fusion.passes or (backend.name in _WITH_OWN_PASSES and not backend.simulated):
                yield InferenceCheck(name=name, variant="fusion", target=target, deployment=fusion)
