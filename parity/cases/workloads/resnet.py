"""An ImageNet recipe as a static program: Momentum, L2 decay, a cosine rate, AMP, and the fusion switches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.cases.training import Data, Workload, shipped
from parity.cases.workloads import Entry, only_targets
from parity.cases.workloads._ipu import on_ipu
from parity.settings import Settings
from parity.vocabulary import MODES

CLASSES = 10
# In bfloat16, honest rounding flips so many ReLUs that the first layers' gradients cannot be told from zero.
PRECISIONS = ("float32", "float64", "float16", "O1", "O2")
SWITCHES = ("fuse_elewise_add_act_ops", "fuse_bn_act_ops", "fuse_bn_add_act_ops", "enable_addto")


def images(rng: np.random.Generator, count: int, size: int = 16, layout: str = "NCHW") -> tuple[np.ndarray, np.ndarray]:
    """Noise, tinted by class."""
    labels = rng.integers(0, CLASSES, (count, 1))
    pixels = rng.normal(0, 0.5, (count, 3, size, size)) + np.cos(labels * [1.0, 2.0, 3.0])[..., None, None]
    return np.ascontiguousarray(pixels.transpose(["NCHW".index(axis) for axis in layout])), labels


def resnet(steps: int, layout: str = "NCHW", batch: int = 8, size: int = 16) -> Workload:
    def data(rng: np.random.Generator) -> Data:
        *batches, held_out = (images(rng, batch, size, layout) for _ in range((steps + 1) // 2 + 1))
        return Data(batches, [held_out])

    return Workload(
        "resnet",
        model=shipped("resnet:ResNet", classes=CLASSES, layout=layout),
        loss=shipped("common:cross_entropy"),
        optimizer=shipped("resnet:momentum", steps=steps),
        metrics=shipped("common:top_k", ks=(1, 5)),
        data=data,
        steps=steps,
        resume_at=steps // 2,
        scaler={"init_loss_scaling": 128.0, "incr_every_n_steps": 2},
    )


def workloads(settings: Settings) -> Iterator[Entry]:
    full, static = settings.level == "full", ("static",)
    nchw, nhwc = (resnet(16 if full else 4, layout) for layout in ("NCHW", "NHWC"))
    yield Entry(nchw, modes=MODES, precisions=PRECISIONS, quick=only_targets("static-float32", "static-O2"))
    fixed = replace(nhwc, scaler={"init_loss_scaling": 128.0, "use_dynamic_loss_scaling": False})
    yield Entry(fixed, "nhwc_fixed_scale", modes=static, precisions=PRECISIONS, quick=only_targets("static-O1"))
    for switch in SWITCHES:  # the batch-norm fusions match only NHWC in float16
        fused = replace(nhwc, resume_at=None, options={"build_strategy": {switch: True}})
        quick = only_targets("static-float32" if switch == SWITCHES[0] else "")
        yield Entry(fused, switch, "train", static, ("float32", "O1", "O2"), lambda target: not on_ipu(target), quick)
    if full:
        model = shipped("resnet:resnet50", classes=CLASSES)
        large = replace(resnet(1, batch=4, size=64), model=model, resume_at=None)
        yield Entry(large, "resnet50", modes=static, precisions=("float32", "float64"))
