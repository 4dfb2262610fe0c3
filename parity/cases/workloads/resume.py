"""Short runs with a reload: each kind of state, optimizer and scheduler, and to and from the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity.cases.training import Data, Workload, batched, shipped
from parity.cases.workloads import Entry, only_targets
from parity.settings import Settings

# Each is set so that its state matters before and after the reload.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "ASGD": {"batch_num": 3},
    "Adadelta": {"learning_rate": 1.0},
    "Adagrad": {},
    "Adam": {},
    "AdamW": {"weight_decay": 0.1},
    "Adamax": {},
    "LBFGS": {"learning_rate": 0.2, "max_iter": 2},
    "Lamb": {},
    "Momentum": {"use_nesterov": True},
    "NAdam": {},
    "RAdam": {},
    "RMSProp": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "SGD": {},
}
_RATE = {"learning_rate": 0.1}
SCHEDULERS: dict[str, dict[str, Any]] = {
    "CosineAnnealingDecay": {**_RATE, "T_max": 6},
    "CosineAnnealingWarmRestarts": {**_RATE, "T_0": 4},
    "CyclicLR": {"base_learning_rate": 0.01, "max_learning_rate": 0.1, "step_size_up": 2, "mode": "triangular2"},
    "ExponentialDecay": {**_RATE, "gamma": 0.8},
    "InverseTimeDecay": {**_RATE, "gamma": 0.5},
    "LambdaDecay": _RATE,
    "LinearLR": {**_RATE, "total_steps": 6},
    "LinearWarmup": {**_RATE, "warmup_steps": 5, "start_lr": 0.01, "end_lr": 0.1},
    "MultiStepDecay": {**_RATE, "milestones": [2, 5]},
    "MultiplicativeDecay": _RATE,
    "NaturalExpDecay": {**_RATE, "gamma": 0.2},
    "NoamDecay": {"d_model": 16, "warmup_steps": 4},
    "OneCycleLR": {"max_learning_rate": 0.1, "total_steps": 10},
    "PiecewiseDecay": {"boundaries": [2, 5], "values": [0.1, 0.05, 0.01]},
    "PolynomialDecay": {**_RATE, "decay_steps": 4, "cycle": True},
    "ReduceOnPlateau": {**_RATE, "factor": 0.5, "patience": 1, "threshold": 0.9, "cooldown": 1},
    "StepDecay": {**_RATE, "step_size": 2, "gamma": 0.5},
}
# Besides its optimizer's state: the scheduler's own, the argument `last_epoch`, and `step(epoch)`.
WAYS = ("state_dict", "last_epoch", "step")


def _data(rng: np.random.Generator) -> Data:
    points = rng.standard_normal((48, 6))
    return Data(batched(16, points, points[:, :3].argmax(axis=1)))


PLAIN = Workload(
    "optimizer",
    model=shipped("small:plain"),
    loss=shipped("common:cross_entropy"),
    optimizer=shipped("common:optimizer", kind="Adam", learning_rate=0.02),
    data=_data,
    steps=8,
    resume_at=3,
)
# Weights, buffers, master weights, the loss scaler and the random state behind dropout.
STATE = replace(PLAIN, name="state", model=shipped("small:stateful"), scaler={"incr_every_n_steps": 2})


def _is_cpu(target: Any) -> bool:
    return target.backend.name == "cpu"


def _eager(workload: Workload, variant: str, **where: Any) -> Entry:
    return Entry(workload, variant, "resume", modes=("eager",), precisions=("float32",), **where)


def workloads(settings: Settings) -> Iterator[Entry]:
    yield Entry(STATE, kind="resume", quick=only_targets("eager-float32", "eager-O2", "to_static-float32"))
    for variant, side in (("to_cpu", "after"), ("from_cpu", "before")):
        yield _eager(STATE, variant, on_cpu=side, applies=lambda target: not _is_cpu(target))
    exported = replace(PLAIN, name="jit", options={"driver": ("exported", "Exported")})
    yield _eager(exported, "")
    yield _eager(exported, "to_cpu", on_cpu="after", applies=lambda target: not _is_cpu(target))
    for kind, arguments in OPTIMIZERS.items():
        optimizer = shipped("common:optimizer", kind=kind, **{"learning_rate": 0.02, **arguments})
        workload = replace(PLAIN, optimizer=optimizer, options={"save_again": True})
        yield _eager(workload, kind, quick=lambda target, kind=kind: kind == "Adam" or not _is_cpu(target))
    for kind, arguments in SCHEDULERS.items():  # they are Python, and the same on every device
        optimizer = shipped("small:scheduled", kind=kind, arguments=arguments)
        scheduled = replace(PLAIN, name="scheduler", optimizer=optimizer)
        yield _eager(scheduled, kind, quick=_is_cpu)
        for way in WAYS[:1] if kind == "ReduceOnPlateau" else WAYS:  # its rate follows the losses, and not the epoch
            options = {"driver": ("rescheduled", "Rescheduled"), "scheduler": (kind, arguments, way)}
            yield _eager(replace(scheduled, options=options), f"{kind}.{way}", applies=_is_cpu, quick=lambda _: False)
