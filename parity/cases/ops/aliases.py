"""Other spellings of checked ops. Each has code of its own in Paddle, but no kernel, so one form of it is enough."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import COMPLEX, FLOATS, SIGNED, booleans, op, special, tensor
from parity.cases.ops.activations import NO_LIMIT, swiglu
from parity.cases.ops.casts import cast

SINGLE: dict[str, Any] = {"dtypes": ["float32"]}
ANY_ORDER = {"huge*": "the order of the three factors decides what overflows"}
NO_VIEW = dict.fromkeys(["transposed", "sliced"], "a view cannot have another dtype than its base")
IN_PLACE: dict[str, Any] = {"mutates": True, "grad": False, "modes": ["eager"], **SINGLE}

op("linalg.matmul", np.matmul, lambda m=5, n=6, k=19: (tensor(m, k), tensor(k, n)), **SINGLE)
op("linalg.diagonal", partial(np.diagonal, axis1=-2, axis2=-1), ranks=(2, 2), **SINGLE)
op(
    "nn.functional.swiglu",
    swiglu,
    lambda m=3, n=5: tensor(m, 2 * n),
    name="swiglu.functional",
    without={**NO_LIMIT, **ANY_ORDER},
    **SINGLE,
)
op(
    "where_",
    np.where,
    lambda m=3, n=5: (tensor(m, n, domain=booleans), tensor(m, n), tensor(m, n)),
    kernel="where",
    **IN_PLACE,
)
op("cast_", cast, lambda m=3, n=5: (tensor(m, n), "int32"), kernel="cast", without=NO_VIEW, **IN_PLACE)
op("Tensor.sigmoid_", lambda x: special.expit(x), kernel="sigmoid", **IN_PLACE)
op("Tensor.to", cast, lambda m=3, n=5: (tensor(m, n), "float64"), kernel="cast", modes=["eager"], **SINGLE)

# The methods that are named for a dtype.
_CONVERSIONS = {
    **{"char": "int8", "byte": "uint8", "short": "int16", "int": "int32", "long": "int64"},
    **{"half": "float16", "float": "float32", "double": "float64", "cfloat": "complex64", "cdouble": "complex128"},
    **{dtype: dtype for dtype in (*FLOATS, *SIGNED, *COMPLEX, "bool")},
}
for _method, _dtype in _CONVERSIONS.items():
    _source = "int32" if _dtype == "int64" else "int64"
    op(f"Tensor.{_method}", partial(cast, dtype=_dtype), lambda n=37: tensor(n), dtypes=[_source], kernel="cast")
