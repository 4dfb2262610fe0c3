"""A layer is checked as one step of training: see `parity.worker.training.models.layers`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from parity.backends.base import Target
from parity.cases.layers import LAYERS, Layer
from parity.checks.selection import Selection
from parity.checks.training.check import TrainingCheck
from parity.result import Mismatch
from parity.runner.pool import WorkerPool
from parity.verdict.evidence import Evidence, OfModel
from parity.vocabulary import AMP, FLOATS, OP_MODES

_OUTPUT = re.compile(r"grad/output_\d+")
_AROUND = ("add", "add_n", "multiply", "sum", "mean")  # the kernels that the model adds to the layer's
_NAMES = {"grad/output_": "output ", "grad/input_": "grad/input ", "/layer.": "/"}


@dataclass(frozen=True, kw_only=True)
class LayerCheck(TrainingCheck):
    """`variant` is "train" or "eval"."""

    kind: str = "layer"
    brief: bool = True

    def run(self, pool: WorkerPool) -> Evidence:
        evidence = super().run(pool)
        return replace(
            evidence,
            wrong=_in_layer_terms(evidence.wrong),
            inherited=_in_layer_terms(evidence.inherited),
            under_test=OfModel(harness=[kernel + end for kernel in _AROUND for end in ("", "_grad")]),
        )


def _in_layer_terms(mismatches: list[Mismatch]) -> list[Mismatch]:
    """The mismatches with the layer's own names for its tensors, and with those of its outputs first."""
    return [
        _renamed(mismatch)
        for mismatch in sorted(mismatches, key=lambda mismatch: not _OUTPUT.fullmatch(mismatch.tensor))
    ]


def _renamed(mismatch: Mismatch) -> Mismatch:
    tensor = mismatch.tensor
    for in_model, in_layer in _NAMES.items():
        tensor = tensor.replace(in_model, in_layer)
    return replace(mismatch, tensor=tensor, step=None)


def check_of(layer: Layer, variant: str, target: Target) -> LayerCheck:
    return LayerCheck(name=layer.api, variant=variant, target=target, workload=layer.workload(variant == "train"))


def plan_layers(selection: Selection) -> Iterator[LayerCheck]:
    settings = selection.settings
    if settings.level == "smoke":
        return
    everything = settings.level == "full" or bool(settings.modes or settings.precisions)
    for layer in LAYERS:
        for target in selection.targets(OP_MODES, (*FLOATS, *AMP) if layer.autocast else FLOATS):
            for variant in ("train", "eval"):
                if everything or _at_quick(layer, variant, target):
                    yield check_of(layer, variant, target)


def _at_quick(layer: Layer, variant: str, target: Target) -> bool:
    """The quick level runs both variants in float32, and on an accelerator it trains in float16 too."""
    backend = target.backend
    if target.mode != backend.modes[0]:
        return False
    half = target.precision == ("O1" if layer.autocast else "float16") and backend.name not in ("cpu", "onednn")
    return target.precision == "float32" or (half and variant == "train")
