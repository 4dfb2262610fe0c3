"""An op of one's own, checked as the catalogue's are:  pytest examples/custom_op -m cpu"""

import functools
from pathlib import Path

import numpy as np
import pytest


@functools.cache
def extension():
    """Compiled in the worker, on first use."""
    from paddle.utils.cpp_extension import load

    return load("parity_example_snake", [str(Path(__file__).with_name("snake.cc"))])


def snake(x, alpha=1.0):
    return extension().snake(x, alpha)


def definition(x, alpha=1.0):
    return x + np.sin(alpha * x) ** 2 / alpha


@pytest.mark.parity(modes="eager", precisions=["float32", "float64"])
def test_snake(parity):
    if parity.target.backend.name != "cpu":
        pytest.skip("snake.cc has only a CPU kernel")
    parity.op(snake, definition, attrs={"alpha": [0.5, 3.0]})
