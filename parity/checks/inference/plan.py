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
    entries = [x for x in catalogue(settings) if x.kind == "train" and "eager" in x.modes and x.applies is always]
    distinct = {
        (x.workload.name, repr(x.workload.model)): x for x in reversed(entries) if "ranks" not in x.workload.options
    }
    trained = list(reversed(distinct.values()))
    for target in selection.targets(["static"], PRECISIONS):
        backend = target.backend
        if not (everything or target.precision == "float32" or (target.precision, backend.name) == ("float16", "gpu")):
            continue
        for entry in (each for each in trained if everything or (each.workload.name in _AT_QUICK and not each.variant)):
            deployment = Deployment(entry.workload)
            yield InferenceCheck(name=entry.workload.name, variant=entry.variant, target=target, deployment=deployment)
        for name, fusion in FUSIONS.items():
            if everything or fusion.passes or (backend.name in _WITH_OWN_PASSES and not backend.simulated):
                yield InferenceCheck(name=name, variant="fusion", target=target, deployment=fusion)
