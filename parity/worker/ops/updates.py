"""The optimizers' and AMP's kernels, each on state that the host chose, with none of an optimizer's bookkeeping."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from parity.errors import Unsupported

_ADAM = "param grad rate first second most beta1_pow beta2_pow master"
# Each kernel's arguments in order, by the names that the definitions give them. One that is not given is None.
_ARGUMENTS = {
    "sgd": "param rate grad master mixed",
    "momentum": "param grad velocity rate master mu nesterov method decay mixed rescale",
    "adam": f"{_ADAM} skip beta1 beta2 epsilon lazy rows mixed shared_pow amsgrad",
    "adamw": f"{_ADAM} skip beta1 beta2 epsilon ratio decay with_decay lazy rows mixed shared_pow amsgrad",
    "merged_adam": f"{_ADAM} beta1 beta2 epsilon mixed shared_pow amsgrad",
    "adamax": "param grad rate first norm beta1_pow master beta1 beta2 epsilon mixed",
    "adagrad": "param grad second rate master epsilon mixed",
    "adadelta": "param grad second steps rate master rho epsilon mixed",
    "rmsprop": "param second grad velocity rate first master epsilon rho mu centered mixed",
    "lamb": "param grad rate first second beta1_pow beta2_pow master skip decay beta1 beta2 epsilon always_adapt mixed",
    "asgd": "param grad rate total last count master mixed",
}
_ARGUMENTS["merged_momentum"] = _ARGUMENTS["momentum"]
_READ_ONLY = ("grad", "rate", "skip", "count")
_DERIVED = ("mixed", "amsgrad", "lazy", "rows", "method", "with_decay")


def update(kernel: str, **given: Any) -> list:
    """The tensors that the kernel may write to, in the order given. Floats are float32, as most kernels take them."""
    if not hasattr(_C_ops, f"{kernel}_"):
        raise Unsupported(f"Paddle {paddle.__version__} has no {kernel}")
    if "master" in given and _first(given["master"]).dtype == _first(given["param"]).dtype:
        # The CPU, standing in for a half-precision kernel in float32, where a weight is its own master.
        weights, *rest = update(
            kernel, **{**{k: v for k, v in given.items() if k != "master"}, "param": given["master"]}
        )
        return [weights, *rest, weights]
    names = _names(kernel)
    if "most" in given and "most" not in names:
        raise Unsupported(f"Paddle {paddle.__version__} has no amsgrad")
    values = {name: float(np.float32(value)) if isinstance(value, float) else value for name, value in given.items()}
    values.update(mixed="master" in given, amsgrad="most" in given, lazy=False, rows=1000)
    values.update(method="l2_decay" if given.get("decay") else "", with_decay=bool(given.get("decay")))
    if kernel == "merged_momentum":
        decays: Any = values["decay"] if isinstance(given["decay"], list) else [values["decay"]] * len(given["param"])
        values.update(decay=decays, method=["l2_decay" if decay else "" for decay in decays])
    getattr(_C_ops, f"{kernel}_")(*map(values.get, names))
    return written(given)


def step_groups(kind: str, params: list, gradients: list, rate: float, usual: dict, groups: list) -> list:
    """The parameters after an optimizer's steps, each in a group of its own and with a row of gradients for a step."""
    held = [paddle.base.framework.EagerParamBase.from_tensor(param) for param in params]
    listed = [{"params": [parameter], **group} for parameter, group in zip(held, groups)]
    optimizer = getattr(paddle.optimizer, kind)(rate, parameters=listed, **usual)
    for rows in zip(*(gradient.numpy() for gradient in gradients)):
        for param, row in zip(held, rows):
            param.grad = paddle.to_tensor(row)
        optimizer.step()
    return held


def written(given: dict) -> list:
    return [
        value for name, value in given.items() if isinstance(_first(value), paddle.Tensor) and name not in _READ_ONLY
    ]


def as_given(name: str, args: tuple) -> dict | None:
    """The arguments of a call of `_C_ops`, as `update` takes them. None if it is no optimizer's."""
    if name[:-1] not in _ARGUMENTS:
        return None
    given = {key: value for key, value in zip(_names(name[:-1]), args) if value is not None and not _is_empty(value)}
    if name == "merged_momentum_":
        methods = given.get("method") or [""] * len(given["param"])
        given["decay"] = [_l2_decay(*pair) for pair in zip(methods, given.get("decay") or methods)]
    elif name == "momentum_":
        given["decay"] = _l2_decay(given["method"], given["decay"])
    if given.get("with_decay") is False:
        given["decay"] = 0.0
    unused = [slot for slot, switch in (("master", "mixed"), ("most", "amsgrad")) if not given.get(switch)]
    return {key: value for key, value in given.items() if key not in (*unused, *_DERIVED)}


def unscale(gradients: list, scale: Any) -> list:
    gradients, found_inf = _C_ops.check_finite_and_unscale_(gradients, scale)
    return [found_inf.reshape([1]), *gradients]


def rescale(gradients: list, found_inf: Any, scale: Any, good: Any, bad: Any, **rule: Any) -> list:
    limits = [rule[name] for name in ("grow_after", "shrink_after", "growth", "shrinkage")]
    _C_ops.update_loss_scaling_(gradients, found_inf, scale, good, bad, *limits, rule.get("stop", False))
    return [scale, good, bad, *gradients]


def _l2_decay(method: str, decay: float) -> float:
    return float(decay) if method == "l2_decay" else 0.0


def _names(kernel: str) -> list:
    has_amsgrad = "amsgrad" in inspect.signature(paddle.optimizer.Adam).parameters
    return [name for name in _ARGUMENTS[kernel].split() if has_amsgrad or name not in ("most", "amsgrad")]


def _is_empty(value: Any) -> bool:
    return isinstance(value, list) and all(item is None for item in value)


def _first(tensors: Any) -> Any:
    return tensors[0] if isinstance(tensors, list) else tensors
