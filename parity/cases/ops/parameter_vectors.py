"""A model's parameters as one vector, and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import op, tensor

EAGER: dict[str, Any] = {"dtypes": ["float32"], "modes": ["eager"], "grad": False}


def layer(inputs: int = 3, outputs: int = 5) -> Any:
    return [tensor(inputs, outputs), tensor(outputs)]


def vector_to_parameters(vector: Any, parameters: Any) -> Any:
    parts = np.split(vector, np.cumsum([parameter.size for parameter in parameters]))
    return [part.reshape(parameter.shape) for part, parameter in zip(parts, parameters, strict=False)]


op(
    "nn.utils.parameters_to_vector",
    lambda parameters: np.concatenate([parameter.ravel() for parameter in parameters]),
    layer,
    name="parameters_to_vector",
    kernel="concat",
    **EAGER,
)
op(
    "nn.utils.vector_to_parameters",
    vector_to_parameters,
    lambda inputs=3, outputs=5: (tensor((inputs + 1) * outputs), layer(inputs, outputs)),
    name="vector_to_parameters",
    kernel="split",
    run="parity.worker.ops.parameters:vector_to_parameters",
    run_as_api=True,
    mutates=True,
    **EAGER,
)
