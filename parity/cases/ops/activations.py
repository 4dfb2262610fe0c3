"""Activations. At a kink, `np.maximum` allows any slope between the two sides, and `np.where` demands one."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import call, detached, either, op, or_backward, roughly, special, stored, tensor

NO_LIMIT = {"*inf*": "the usual formula multiplies infinity by zero"}


def sigmoid(x: Any) -> Any:
    return special.expit(x)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return np.where(x == 0, np.maximum(x, negative_slope * x), np.where(x > 0, x, negative_slope * x))


def prelu(x: Any, weight: Any, data_format: str = "NCHW") -> Any:
    return leaky_relu(x, weight.reshape([-1] + [1] * (x.ndim - 2)) if data_format == "NCHW" else weight)


def elu(x: Any, alpha: Any = 1.0, width: Any = 1) -> Any:
    negative = np.where(x > 0, 0, x) / width
    below = alpha * either(np.expm1(negative), np.exp(negative) - 1)
    return np.where(x == 0, np.maximum(x, below), np.where(x > 0, x, below))


def hardswish(x: Any) -> Any:
    return either(x * np.clip(x + 3, 0, 6) / 6, x * np.clip(x / 6 + 0.5, 0, 1))


def mish(x: Any) -> Any:
    def backward(g: Any, y: Any) -> Any:
        gate = np.tanh(soft := softplus(x))
        return g * (gate + x * (1 - gate * gate) * (1 - np.exp(-soft)))

    return or_backward(lambda x: x * np.tanh(softplus(x)), x, backward)


def softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    linear = x * beta > threshold
    return np.where(linear, x, np.log(1 + np.exp(np.where(linear, 0, x * beta))) / beta)


def log_sigmoid(x: Any) -> Any:
    top = detached(np.maximum(-x, 0))
    return np.where(np.isneginf(x), x, -(top + np.log(np.exp(-top) + np.exp(-x - top))))


def gelu(x: Any, approximate: bool = False) -> Any:
    if approximate:
        return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + np.float64(0.044715) * x * x * x)))
    return 0.5 * x * either(1 + special.erf(x * np.sqrt(0.5)), 2 - special.erfc(x * np.sqrt(0.5)))


def hardsigmoid(x: Any, slope: float = 0.1666667, offset: float = 0.5) -> Any:
    def backward(g: Any, y: Any) -> Any:
        return np.where(y < 1, g * slope, 0)

    return or_backward(lambda x: np.clip(stored(x * slope) + offset, 0, 1), x, backward)


def softmax(x: Any, axis: int = -1) -> Any:
    def forward(x: Any) -> Any:
        # Kernels may stop the exponent at -64, where a weight is far below float64's last place in the sum.
        weights = roughly(np.exp(x - detached(np.max(x, axis, keepdims=True))), np.exp(-64))
        return stored(weights) / np.sum(weights, axis, keepdims=True)

    return or_backward(forward, x, lambda g, y: y * (g - np.sum(g * y, axis, keepdims=True)))


def log_softmax(x: Any, axis: int = -1) -> Any:
    def forward(x: Any) -> Any:
        shifted = x - detached(np.max(x, axis, keepdims=True))
        return stored(shifted) - stored(np.log(stored(np.sum(np.exp(shifted), axis, keepdims=True))))

    return or_backward(forward, x, lambda g, y: g - roughly(np.exp(y), np.exp(-64)) * np.sum(g, axis, keepdims=True))


def glu(x: Any, axis: int = -1) -> Any:
    value, gate = np.split(x, 2, axis)
    return value * stored(sigmoid(gate))


def swiglu(x: Any, y: Any = None) -> Any:
    x, y = np.split(x, 2, -1) if y is None else (x, y)
    return x * sigmoid(x) * y


def maxout(x: Any, groups: int, axis: int = 1) -> Any:
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], x.shape[axis] // groups, groups, *x.shape[axis + 1 :]).max(axis + 1)


def channels(
    n: int = 2, c: int = 3, h: int = 4, w: int = 5, *, data_format: str = "NCHW", _shared: bool = False
) -> Any:
    return tensor(*(n, c, h, w) if data_format == "NCHW" else (n, h, w, c)), tensor(1 if _shared else c)


def activation(name: str, *args: Any, **kwargs: Any) -> None:
    op(f"nn.functional.{name}", *args, **{"pointwise": "axis" not in kwargs.get("attrs", ()), **kwargs})


activation("relu", lambda x: np.where(x <= 0, 0, x))
activation("relu6", lambda x: np.where(x <= 0, 0, np.minimum(x, 6)))
activation("leaky_relu", leaky_relu, attrs={"negative_slope": [0.25, -0.5, 2.0]})
activation("prelu", prelu, channels, attrs={"data_format": ["NHWC"], "_shared": [True]}, pointwise=False)
activation(
    "rrelu",
    lambda x, training, lower=1 / 8, upper=1 / 3: leaky_relu(x, (lower + upper) / 2),
    lambda *shape: call(tensor(*shape), training=False),
    attrs=[{"lower": 0.25, "upper": 0.75}],
)
activation("elu", elu, attrs={"alpha": [0.25]})
activation("celu", lambda x, alpha=1.0: elu(x, alpha, alpha), attrs={"alpha": [0.25]}, as_declared=["alpha"])
activation(
    "selu",
    lambda x, scale=1.0507009873554805, alpha=1.6732632423543772: scale * elu(x, alpha),
    attrs={"scale": [1.5], "alpha": [2.0]},
    as_declared=["scale"],
)
activation("gelu", gelu, attrs={"approximate": [True]}, without=NO_LIMIT)
activation("sigmoid", sigmoid)
activation("log_sigmoid", log_sigmoid, kernel="logsigmoid")
activation("silu", lambda x: x * sigmoid(x), without=NO_LIMIT)
activation("swish", lambda x: x * sigmoid(x), without=NO_LIMIT)
activation("mish", mish, without=NO_LIMIT)
activation("softplus", softplus, attrs={"beta": [2.0, 0.5], "threshold": [1.0]})
activation("softsign", lambda x: x / stored(1 + abs(x)), without=NO_LIMIT)
activation("hardtanh", lambda x, min=-1.0, max=1.0: np.clip(x, min, max), attrs={"min": [-0.5], "max": [2.0]})
activation(
    "hardsigmoid",
    hardsigmoid,
    attrs={"slope": [0.25], "offset": [0.125]},
)
activation("hardswish", hardswish, composite=True, without=NO_LIMIT)
activation(
    "hardshrink",
    lambda x, threshold=0.5: np.where(abs(x) <= threshold, 0, x),
    attrs={"threshold": [1.25]},
    kernel="hard_shrink",
)
activation(
    "softshrink",
    lambda x, threshold=0.5: np.where(abs(x) <= threshold, 0, x - np.sign(x) * threshold),
    attrs={"threshold": [1.25]},
)
activation("tanhshrink", lambda x: x - stored(np.tanh(x)), kernel="tanh_shrink")
activation("thresholded_relu", lambda x, threshold=1.0: np.where(x <= threshold, 0, x), attrs={"threshold": [-0.5]})
activation("softmax", softmax, attrs={"axis": [0, 1, -2]}, rowwise=True)
activation("log_softmax", log_softmax, attrs={"axis": [0, 1, -2]}, ranks=(1, 5), rowwise=True)
activation("glu", glu, lambda a=2, b=3, c=4: tensor(2 * a, b, 2 * c), attrs={"axis": [0]}, kernel="sigmoid")
activation(
    "maxout",
    maxout,
    lambda n=2, c=2, h=4, w=2: call(tensor(n, 3 * c, h, 3 * w), groups=3),
    attrs={"axis": [-1]},
    as_declared=["axis"],
)
op(
    "incubate.nn.functional.swiglu",
    swiglu,
    {
        "": lambda a=3, b=5, c=7: (tensor(a, b, c), tensor(a, b, c)),
        "halves": lambda rows=3, half=5: tensor(rows, 2 * half),
    },
    name="swiglu",
    without={**NO_LIMIT, "huge*": "the order of the three factors decides what overflows"},
)
