"""The gradient that a device is held to is the slope of the op's definition."""

from dataclasses import replace

import numpy as np
import pytest

from parity.calls.truth import expect
from parity.cases.ops import catalogue
from parity.cases.recipes import Recipe, realize, typical_sizes
from parity.judge.arithmetic import Arithmetic

STEP = 2.0**-20
OPS = [op for op in catalogue().values() if op.truth and op.grad and not op.random and "float32" in op.dtypes]
# These are staircases, through which the gradient passes as it is.
OPS = [op for op in OPS if op.api != "cast" and not op.name.startswith("fake_")]


def slope_and_gradient(op):
    form = next(iter(op.forms))
    sample = realize(op, Recipe("typical", form, typical_sizes(op, form)), "float64", 0, grad=True)
    if sample is None:
        return 0, 0, 0
    random = np.random.default_rng(0)
    direction = {array: random.normal(size=array.data.shape) for array in sample.arrays if array.grad}

    for array, d in direction.items():  # a symmetric matrix stays so
        if d.ndim > 1 and np.array_equal(array.data, array.data.swapaxes(-1, -2)):
            direction[array] = d + d.swapaxes(-1, -2)
        if array.data.dtype == np.float32:  # so that a result in float32 does not round the step away
            direction[array] = np.rint(4 * d) / 4

    def objective(step):
        def move(array):
            return replace(array, data=np.asarray(array.data + step * direction[array])) if array.grad else array

        outputs = expect(op, sample.with_arrays(move, upstream=None), Arithmetic())
        floats = [(i, y.value) for i, y in enumerate(outputs) if y.value.dtype.kind == "f" and not op.is_free(i)]
        return [np.sum(y * np.resize(sample.upstream.data[i:], y.shape)) for i, y in floats]

    found = list(zip(expect(op, sample, Arithmetic()), direction.values(), strict=True))
    slopes = (np.array(objective(STEP)) - objective(-STEP)) / (2 * STEP)
    room = sum(np.sum(g.budget * np.abs(d)) for g, d in found if g.budget is not None)
    return slopes, sum(np.sum(g.value * d) for g, d in found), room


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_gradient_is_the_slope(op):
    slopes, gradient, room = slope_and_gradient(op)
    # Outputs after the first may be statistics that take no gradient.
    assert gradient in [pytest.approx(total, rel=1e-4, abs=1e-6 + room) for total in np.cumsum(slopes)]
