"""An op of one's own, checked as the catalogue's are:  pytest examples/custom_op -m cpu"""

from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.utils.cpp_extension import load

pytestmark = pytest.mark.parity(precisions=["float32", "float64"])
ALPHAS = {"alpha": [0.5, 3.0]}


def snake(x, alpha=1.0):
    """The suite has the extension compiled once, however many workers call this."""
    return load("parity_example_snake", [str(Path(__file__).with_name("snake.cc"))]).snake(x, alpha)


def test_the_extension(parity):
    if parity.target.backend.name != "cpu":
        pytest.skip("snake.cc has only a CPU kernel")
    parity.op(snake, lambda x, alpha=1.0: x + np.sin(alpha * x) ** 2 / alpha, attrs=ALPHAS)


class Snake(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, alpha=1.0):
        context.save_for_backward(x)
        context.alpha = alpha
        return x + (1 - paddle.cos(2 * alpha * x)) / (2 * alpha)

    @staticmethod
    def backward(context, upstream):
        (x,) = context.saved_tensor()
        return upstream * (1 + paddle.sin(2 * context.alpha * x))


def composed(x, alpha=1.0):
    return x + paddle.sin(alpha * x) ** 2 / alpha


def test_the_py_layer(parity):
    parity.op(Snake, reference=composed, attrs=ALPHAS)
