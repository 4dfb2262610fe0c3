"""One update by each optimizer's kernel, from any state, and the kernels of loss scaling and clipping."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import (
    HALVES,
    between,
    call,
    constant,
    drawn,
    given,
    op,
    plain,
    positive,
    real,
    roughly,
    tensor,
)

WORKER = "parity.worker.ops.updates"
SINGLE_AND_DOUBLE = ("float32", "float64")
IN_PLACE: dict[str, Any] = {
    "mutates": True,
    "keeps": ("grad", "rate"),
    "grad": False,
    "modes": ("eager",),  # training checks them in graphs
}
CONTIGUOUS = dict.fromkeys(["transposed", "sliced"], "an optimizer allocates its own state, without strides")
State = dict[str, Any]

# A rule takes the gradient, the rate, the state and the hyperparameters by name, and returns the state that changes.


def sgd(param: Any, grad: Any, rate: Any) -> State:
    return {"param": param - rate * grad}


def momentum(
    param: Any, grad: Any, rate: Any, velocity: Any, mu: Any, nesterov: bool, decay: Any, rescale: Any
) -> State:
    grad = grad * rescale + decay * param if plain(decay) else grad * rescale
    velocity = mu * velocity + grad
    return {"param": param - rate * (grad + mu * velocity if nesterov else velocity), "velocity": velocity}


def moments(grad: Any, first: Any, second: Any, beta1: Any, beta2: Any, beta1_pow: Any, beta2_pow: Any) -> State:
    averages = {"first": beta1 * first + (1 - beta1) * grad, "second": beta2 * second + (1 - beta2) * grad * grad}
    return averages | {"beta1_pow": beta1_pow * beta1, "beta2_pow": beta2_pow * beta2}


def corrected(first: Any, second: Any, epsilon: Any, old: State) -> Any:
    return first / (1 - old["beta1_pow"]) / (np.sqrt(second / (1 - old["beta2_pow"])) + epsilon)


def adam(param: Any, rate: Any, epsilon: Any, shared_pow: bool, most: Any = None, **old: Any) -> State:
    new = moments(**old)
    if most is not None:  # AMSGrad
        new["most"] = np.maximum(most, new["second"])
    new["param"] = param - rate * corrected(new["first"], new.get("most", new["second"]), epsilon, old)
    return {name: value for name, value in new.items() if not (shared_pow and name.endswith("_pow"))}


def adamw(param: Any, rate: Any, decay: Any, ratio: Any, **rest: Any) -> State:
    """The decay may be a factor or a subtraction, which differ on an infinite weight."""
    doubt: Any = np.where(np.isinf(param), np.inf, 0)
    param = roughly(param * (1 - rate * ratio * decay), doubt)
    return adam(param, rate * ratio, **rest)


def lamb(param: Any, rate: Any, decay: Any, epsilon: Any, always_adapt: bool, **old: Any) -> State:
    if not param.size:
        raise ValueError("nothing reads the powers of an empty weight, so they need not advance")
    new = moments(**old)
    step = corrected(new["first"], new["second"], epsilon, old) + decay * param
    if plain(decay) or always_adapt:
        weight, length = (np.sqrt(np.sum(vector * vector)) for vector in (param, step))
        rate = rate * np.where((weight > 0) & (length > 0), weight / length, 1)
    return new | {"param": param - rate * step}


def adamax(param: Any, grad: Any, rate: Any, first: Any, norm: Any, beta1_pow: Any, **given: Any) -> State:
    first = given["beta1"] * first + (1 - given["beta1"]) * grad
    norm = np.maximum(given["beta2"] * norm + given["epsilon"], np.abs(grad))
    return {"param": param - rate / (1 - beta1_pow) * (first / norm), "first": first, "norm": norm}


def adagrad(param: Any, grad: Any, rate: Any, second: Any, epsilon: Any) -> State:
    second = second + grad * grad
    return {"param": param - rate * grad / (np.sqrt(second) + epsilon), "second": second}


def adadelta(param: Any, grad: Any, rate: Any, second: Any, steps: Any, rho: Any, epsilon: Any) -> State:
    second = rho * second + (1 - rho) * (grad * grad)
    step = np.sqrt((steps + epsilon) / (second + epsilon)) * grad
    return {"param": param - rate * step, "second": second, "steps": rho * steps + (1 - rho) * (step * step)}


def rmsprop(param: Any, grad: Any, rate: Any, second: Any, velocity: Any, first: Any, **given: Any) -> State:
    rho = given["rho"]
    new = {"second": (spread := rho * second + (1 - rho) * grad * grad)}
    if given["centered"]:
        new["first"] = rho * first + (1 - rho) * grad
        spread = spread - new["first"] * new["first"]
    velocity = given["mu"] * velocity + rate * grad / np.sqrt(spread + given["epsilon"])
    return new | {"param": param - velocity, "velocity": velocity}


def asgd(param: Any, grad: Any, rate: Any, total: Any, last: Any, count: Any) -> State:
    total = total - last + grad
    return {"param": param - rate / count * total, "total": total, "last": grad}


def updated(rule: Callable[..., State], kernel: str, **given: Any) -> list[Any]:
    """All the state after an update, in the order given. With master weights, it is float32 but for `param`."""
    given = {name: constant(np.float32(value)) if isinstance(value, float) else value for name, value in given.items()}
    state = {name: value for name, value in given.items() if name in STATE and name not in ("grad", "rate", "count")}
    master = given.pop("master", None)
    if not np.any(given.pop("skip", False)):
        state |= rule(**given | ({} if master is None else {"param": master}))
        state |= {} if master is None else {"master": state["param"]}
    return [value if master is None or name == "param" else value.astype("float32") for name, value in state.items()]


def merged(rule: Callable[..., State], kernel: str, **given: Any) -> list[Any]:
    ones = [
        {name: value[i] if isinstance(value, list) else value for name, value in given.items()}
        for i in range(len(given["param"]))
    ]
    return list(zip(*(updated(rule, kernel, **one) for one in ones), strict=True))


# The domain of each tensor that is shaped as the parameter is, and the values of the others.
STATE: dict[str, Any] = {
    **dict.fromkeys(["param", "grad", "master", "velocity", "total", "last"], real),
    **dict.fromkeys(["most", "norm", "steps"], positive),
    "first": between(-0.2, 0.2),
    "second": between(0.04),  # a mean square is no less than the squared mean
    "rate": [0.3125],  # Paddle may cast it to the weights' dtype
    "beta1_pow": [0.6],
    "beta2_pow": [0.95],
    "count": [3.0],
}
# A half-precision weight is its master, rounded.
twins = drawn(lambda random, shape: np.random.default_rng(shape).normal(size=shape).astype(np.float32))


def inputs(kernel: str, names: str, defaults: Mapping[str, Any], mixed: bool) -> Any:
    def form(rows: int = 6, columns: int = 11, *, _skip: bool | None = None, _amsgrad: bool = False) -> call:
        def held(name: str, *shape: int) -> Any:
            dtype = "float32" if mixed and name not in ("param", "grad") else None
            if isinstance(STATE[name], list):
                return given(STATE[name], dtype)
            return tensor(*shape, domain=twins if mixed and name in ("param", "master") else STATE[name], dtype=dtype)

        slots = ["param", "grad", "rate", *names.split(), *["most"] * _amsgrad, *["master"] * mixed]
        state = {name: held(name, rows, columns) for name in slots}
        if kernel.startswith("merged"):
            state = {name: [first, held(name, 3)] for name, first in state.items()}
        return call(kernel, **state, **defaults, **({} if _skip is None else {"skip": given([_skip], "bool")}))

    return form


def optimizer(api: str, rule: Any, state: str = "", kernel: str = "", **values: list[Any]) -> None:
    """With and without master weights. The first of a hyperparameter's `values` is the usual one."""
    kernel = kernel or rule.__name__
    defaults = {name: value[0] for name, value in values.items() if not name.startswith("_")}
    attrs = {name: tried for name, value in values.items() if (tried := value[name in defaults :])}
    truth = partial(merged if kernel.startswith("merged") else updated, rule)
    for name, dtypes in {kernel: SINGLE_AND_DOUBLE, f"{kernel}.master": HALVES}.items():
        form = inputs(kernel, state, defaults, mixed=dtypes is HALVES)
        common = {"name": name, "kernel": kernel, "dtypes": dtypes, "run": f"{WORKER}:update", **IN_PLACE}
        op(f"optimizer.{api}", truth, form, attrs=attrs, without=CONTIGUOUS, **common)


MOMENTS = "first second beta1_pow beta2_pow"
BETAS: dict[str, Any] = {"beta1": [0.9, 0.5], "beta2": [0.999, 0.75], "epsilon": [1e-8, 0.25]}
ADAM: dict[str, Any] = {**BETAS, "shared_pow": [False, True], "_amsgrad": [True]}
MOMENTUM: dict[str, Any] = {"mu": [0.9, 0.0], "nesterov": [False, True], "decay": [0.0, 0.125], "rescale": [1.0, 0.25]}

optimizer("SGD", sgd)
optimizer("Momentum", momentum, "velocity", **MOMENTUM)
optimizer("Momentum", momentum, "velocity", "merged_momentum", **MOMENTUM)
optimizer("Adam", adam, MOMENTS, **ADAM, _skip=[False, True])
optimizer("Adam", adam, MOMENTS, "merged_adam", **ADAM)
optimizer("AdamW", adamw, MOMENTS, **ADAM, decay=[0.1, 0.0], ratio=[1.0, 0.5], _skip=[False, True])
optimizer("Lamb", lamb, MOMENTS, **BETAS, decay=[0.1, 0.0], always_adapt=[False, True], _skip=[False, True])
optimizer("Adamax", adamax, "first norm beta1_pow", **BETAS)
optimizer("Adagrad", adagrad, "second", epsilon=[1e-6, 0.25])
optimizer("Adadelta", adadelta, "second steps", rho=[0.95, 0.5], epsilon=[1e-6, 0.25])
RMSPROP: dict[str, Any] = {"rho": [0.95, 0.5], "mu": [0.5, 0.0], "epsilon": [1e-6, 0.25], "centered": [False, True]}
optimizer("RMSProp", rmsprop, "second velocity first", **RMSPROP)
optimizer("ASGD", asgd, "total last count")
