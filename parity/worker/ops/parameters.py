"""Functions that write to a list of parameters, and return nothing."""

from __future__ import annotations

from typing import Any

import paddle


def vector_to_parameters(vector: Any, parameters: list) -> list:
    paddle.nn.utils.vector_to_parameters(vector, parameters)
    return parameters
