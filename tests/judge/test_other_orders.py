"""Kernels that take their steps in another order than the definition does are honest, and must pass."""

import numpy as np
import pytest

from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.checks.ops.answers import Answer
from parity.checks.ops.expectation import expect
from parity.checks.ops.findings import examine
from parity.judge.arithmetic import Arithmetic

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def wrong(name, inputs, results, upstream=None, declared=()):
    arithmetic = Arithmetic.declared(declared, [name])
    op, arrays = catalogue()[name], tuple(Array(x, grad=upstream is not None) for x in inputs)
    sample = Sample("s", inputs[0].dtype.name, arrays, upstream=None if upstream is None else Array(upstream))
    return examine(op, sample, expect(op, sample, arithmetic), Answer(list(results)), arithmetic)[1]


def halves(low, high, seed=0, shape=(400,)):
    return np.exp(np.random.default_rng(seed).uniform(np.log(low), np.log(high), shape)).astype(np.float16)


def test_a_trapezoid_may_be_halved_last_and_overflow_before():
    def halved_last(y):
        return (y[:, 1:] + y[:, :-1]).sum(-1, dtype=np.float32).astype(np.float16) / np.float16(2)

    y = np.concatenate([halves(5000, 7000, shape=(2, 8)), halves(1, 2, shape=(2, 8))])
    assert np.isinf(halved_last(y)[0])
    assert not wrong("trapezoid", [y], [halved_last(y)])
    assert wrong("trapezoid", [y], [halved_last(y) * np.float16(1.02)])


def test_the_gradient_of_hypot_may_multiply_before_it_divides():
    x, y, g = halves(1e-6, 1e-4), halves(0.02, 0.1, seed=1), halves(0.25, 1.75, seed=2)
    length = np.hypot(x, y)
    assert not wrong("hypot", [x, y], [g * x / length, g * y / length], g)
    assert wrong("hypot", [x, y], [g * y / length, g * x / length], g)


@pytest.mark.parametrize("name", ["sin", "tanh", "log1p", "expm1", "asinh"])
def test_a_function_that_is_the_identity_near_zero_hands_a_subnormal_through(name):
    x = np.float32([1e-39, -3e-40, 0.0])
    assert not wrong(name, [x], [x])
    assert wrong(name, [x], [x * 0])
    assert not wrong(name, [x], [x * 0], declared=["flush_to_zero"])


def test_but_one_whose_result_shrinks_to_a_subnormal_may_flush_it():
    x = np.float32([-90, -100, -1])
    assert not wrong("exp", [x], [np.float32([0, 0, np.exp(-1)])])
    assert wrong("exp", [x], [np.float32([0, 0, 0])])
