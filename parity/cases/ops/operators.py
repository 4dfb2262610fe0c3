"""Python's operators with a number on one side, and the APIs that are spelt as PyTorch's."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, between, binary, nonzero, op, real, tensor
from parity.cases.ops.activations import softmax
from parity.cases.ops.indexing import REAL


def with_number(name: str, number: float, kernel: str | list[str], domain: Any = real, **kwargs: Any) -> None:
    reflected = not hasattr(operator, name)
    function = getattr(operator, name[1:] if reflected else name)
    op(
        f"Tensor.__{name}__",
        lambda x, y: function(y, x) if reflected else function(x, y),
        lambda *shape: (tensor(*shape, domain=domain), number),
        kernel=kernel,
        ranks=(0, 3),
        **kwargs,
    )


def div(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    return {None: np.positive, "floor": np.floor, "trunc": np.trunc}[rounding_mode](x / y)


with_number("add", 3, "scale", dtypes=REAL)
with_number("rsub", 3, "scale", dtypes=REAL)
with_number("mul", 3, "scale", dtypes=REAL)
with_number("truediv", 0.3, ["scale", "div_scale"])
with_number("rtruediv", 0.3, "divide", nonzero)
with_number("floordiv", 3, "floor_divide", dtypes=["int32", "int64"])
with_number("mod", -3, "remainder", dtypes=["int32", "int64"])
with_number("rpow", 2.0, "elementwise_pow", between(-8, 8))
with_number("lt", 1, "less_than", dtypes=REAL, grad=False)
with_number("ge", 1, "greater_equal", dtypes=REAL, grad=False)

op(
    "sub",
    lambda x, y, alpha=1: x - alpha * y,
    binary(broadcast=False),
    attrs={"alpha": [3]},
    kernel="subtract",
    composite=True,
)
op(
    "div",
    div,
    binary(real, nonzero, broadcast=False),
    attrs={"rounding_mode": ["floor", "trunc"]},
    dtypes=FLOATS,
    kernel=["divide", "trunc_divide", "floor_divide"],
    grad=False,
    composite=True,
    without={"*inf*": "floor(x / y) and Python's x // y differ there"},
)
op("true_divide", np.divide, binary(real, nonzero, broadcast=False), kernel="divide")
op("negative", np.negative, kernel="scale")
op("mul", np.multiply, binary(broadcast=False), kernel="multiply")
op("gt", np.greater, binary(broadcast=False), kernel="greater_than", grad=False)
op("greater", np.greater, binary(broadcast=False), kernel="greater_than", grad=False)
op("softmax", softmax, lambda *shape: (tensor(*shape), -1), ranks=(1, 3), name="softmax.dim")
