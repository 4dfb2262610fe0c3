"""Paddle's optimizers with parameter groups: each parameter gets its own group's settings, and no other's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parity.cases.declare import call, constant, op, tensor
from parity.cases.ops import optimizers as rules

RATE = 0.25
SHARE = 0.5  # of the rate, for the group with settings of its own
# The rules' names for the arguments of Paddle's optimizers, where they differ.
_NAMES = {"momentum": "mu", "use_nesterov": "nesterov", "lamb_weight_decay": "decay"}


def two_steps(rule: Callable[..., rules.State], moments: str, fixed: dict[str, Any]) -> Callable[..., list[Any]]:
    def of_one(param: Any, gradients: Any, rate: float, settings: dict[str, Any]) -> Any:
        given = {_NAMES.get(name, name): setting for name, setting in settings.items()}
        given = {
            name: constant(np.float32(value)) if isinstance(value, float) else value for name, value in given.items()
        }
        penalty = given.pop("weight_decay", 0)
        if rule is rules.adamw:  # its decay is no part of the gradient
            given["decay"], penalty = penalty, 0
        state = {name: given[name[:5]] if "_pow" in name else np.zeros_like(param) for name in moments.split()}
        for gradient in gradients:
            state |= rule(param=param, grad=gradient + penalty * param, rate=rate, **state, **given, **fixed)
            param = state.pop("param")
            if rule is rules.adamax:  # the optimizer, not its kernel, advances the power
                state["beta1_pow"] = state["beta1_pow"] * given["beta1"]
        return param

    def truth(kind: str, params: list[Any], gradients: list[Any], rate: float, usual: Any, groups: Any) -> list[Any]:
        own = [dict(group) for group in groups]
        rates = [rate * group.pop("learning_rate", 1) for group in own]
        return list(map(of_one, params, gradients, rates, (usual | group for group in own)))

    return truth


def grouped(kind: str, rule: Any, moments: str = "", fixed: dict[str, Any] | None = None, **values: Any) -> None:
    """Of each argument's two `values`, the first is the optimizer's, and the second that of the middle group."""
    usual, special = ({name: value[i] for name, value in values.items()} for i in (0, 1))

    def form(n: int = 11) -> call:
        groups = [{}, {**special, "learning_rate": SHARE}, {}]
        return call(kind, [tensor(n) for _ in groups], [tensor(2, n) for _ in groups], RATE, usual, groups)

    op(
        f"optimizer.{kind}",
        two_steps(rule, moments, fixed or {}),
        form,
        name=f"{rule.__name__}.groups",
        kernel=rule.__name__,
        run=f"{rules.WORKER}:step_groups",
        dtypes=["float32"],
        composite=True,
        without=dict.fromkeys(SPECIAL_SAMPLES, "the check of the kernel alone has these"),
        **rules.IN_PLACE,
    )


SPECIAL_SAMPLES = ("transposed", "sliced", "empty*", "huge*", "tiny*", "exponents", "nan*", "*inf*", "large*", "long*")
DECAY: dict[str, Any] = {"weight_decay": (0.125, 0.5)}
BETAS: dict[str, Any] = {"beta1": (0.875, 0.5), "beta2": (0.9375, 0.75), "epsilon": (0.0625, 0.25)}
AVERAGE: dict[str, Any] = {"rho": (0.875, 0.5), "epsilon": (0.0625, 0.25)}

grouped("SGD", rules.sgd, **DECAY)
grouped(
    "Momentum",
    rules.momentum,
    "velocity",
    {"decay": 0, "rescale": 1},
    momentum=(0.875, 0.5),
    use_nesterov=(False, True),
    **DECAY,
)
grouped("Adam", rules.adam, rules.MOMENTS, {"shared_pow": False}, **BETAS, **DECAY)
grouped("AdamW", rules.adamw, rules.MOMENTS, {"shared_pow": False, "ratio": 1}, **BETAS, **DECAY)
grouped("Lamb", rules.lamb, rules.MOMENTS, {"always_adapt": False}, **BETAS, lamb_weight_decay=(0.125, 0.5))
grouped("Adamax", rules.adamax, "first norm beta1_pow", **BETAS, **DECAY)
grouped("Adagrad", rules.adagrad, "second", epsilon=(0.0625, 0.25), **DECAY)
grouped("Adadelta", rules.adadelta, "second steps", **AVERAGE, **DECAY)
grouped(
    "RMSProp", rules.rmsprop, "second velocity first", momentum=(0.5, 0.25), centered=(False, True), **AVERAGE, **DECAY
)
