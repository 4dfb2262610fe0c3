"""A layer is checked as one step of training: see `parity.worker.training.models.layers`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from parity.backends.base import Target
from parity.cases.layers import LAYERS, Layer
from parity.checks.selection import Selection
from parity.checks.training.check import TrainingCheck
from parity.judge.training import proof
from parity.result import Mismatch, Outcome, Placement, Verdict
from parity.runner.lab import Lab
from parity.vocabulary import AMP, FLOATS

_AROUND = re.compile(r"(add|add_n|multiply|sum|mean)(_grad)?")  # the kernels that the model adds to the layer's
_NAMES = {"grad/output_": "output ", "grad/input_": "grad/input ", "/layer.": "/"}


@dataclass(frozen=True, kw_only=True)
class LayerCheck(TrainingCheck):
    """`variant` is "train" or "eval"."""

    kind: str = "layer"
    brief: bool = True

    def run(self, lab: Lab) -> Outcome:
        outcome = super().run(lab)
        if outcome.mismatches:
            mismatches = sorted(
                map(_renamed, outcome.mismatches), key=lambda each: not each.tensor.startswith("output")
            )
            return replace(outcome, mismatches=mismatches, message=str(mismatches[0]))
        own = Placement(*(_own(kernels) for kernels in (outcome.placement.device, outcome.placement.fallback)))
        if outcome.verdict is Verdict.PASS and (shortfall := proof.shortfall(own, self.target.precision)):
            return replace(outcome, verdict=shortfall[0], message=shortfall[1])
        return outcome


def _own(kernels: dict[str, list[str]]) -> dict[str, list[str]]:
    return {kernel: dtypes for kernel, dtypes in kernels.items() if not _AROUND.fullmatch(kernel)}


def _renamed(mismatch: Mismatch) -> Mismatch:
    tensor = mismatch.tensor
    for in_model, in_layer in _NAMES.items():
        tensor = tensor.replace(in_model, in_layer)
    return replace(mismatch, tensor=tensor, step=None)


def check_of(layer: Layer, variant: str, target: Target) -> LayerCheck:
    return LayerCheck(name=layer.api, variant=variant, target=target, workload=layer.workload(variant == "train"))


def plan_layers(selection: Selection) -> Iterator[LayerCheck]:
    settings = selection.settings
    everything = settings.level == "full" or bool(settings.modes or settings.precisions)
    for layer in LAYERS:
        for target in selection.targets(precisions=(*FLOATS, *AMP) if layer.autocast else FLOATS):
            for variant in ("train", "eval"):
                if everything or _at_quick(layer, variant, target):
                    yield check_of(layer, variant, target)


def _at_quick(layer: Layer, variant: str, target: Target) -> bool:
    """Both variants in float32, and on an accelerator training in float16 too."""
    backend = target.backend
    if target.mode != backend.modes[0]:
        return False
    half = target.precision == ("O1" if layer.autocast else "float16") and backend.name not in ("cpu", "onednn")
    return target.precision == "float32" or (half and variant == "train")
