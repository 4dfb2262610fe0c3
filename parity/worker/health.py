"""The least that a working device can do."""

from __future__ import annotations

import numpy as np
import paddle


def computes(kernel: str) -> bool:
    values = np.array([1, 2, 3], "float32")
    x = paddle.to_tensor(values)
    if kernel == "relu":
        got, want = paddle.nn.functional.relu(x), values
    else:
        got, want = getattr(paddle, kernel)(x, x), getattr(np, kernel)(values, values)
    return bool(np.allclose(got.numpy(), want, rtol=0.1))  # accuracy is for the checks to judge
