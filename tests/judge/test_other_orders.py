"""Kernels that take their steps in another order than the definition does are honest, and must pass."""

import itertools

import numpy as np
import pytest

from parity.calls.comparison import examine
from parity.calls.truth import expect
from parity.cases.generators import samples
from parity.cases.op import Op
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.judge.arithmetic import Arithmetic
from parity.protocol.ops import Answer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def wrong(name, inputs, results, upstream=None, declared=()):
    arithmetic = Arithmetic.declared(declared, [name])
    op, arrays = catalogue()[name], tuple(Array(operand, grad=upstream is not None) for operand in inputs)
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


def adam_as_with_avx512(sample, spoil=1):
    """Paddle's generated kernel squares the gradient before it scales it, and folds the corrections into the rate."""
    _, given = sample.arguments(lambda array: array.data)
    x = {name: np.float32(value) for name, value in given.items()}
    first = x["beta1"] * x["first"] + (1 - x["beta1"]) * x["grad"]
    second = x["beta2"] * x["second"] + (1 - x["beta2"]) * (x["grad"] * x["grad"]) * np.float32(spoil)
    root, param = np.sqrt(1 - x["beta2_pow"]), x["param"] - x["rate"] * x.get("decay", 0) * x["param"]
    param = param - x["rate"] * root / (1 - x["beta1_pow"]) * (first / (np.sqrt(second) + x["epsilon"] * root))
    return [param, first, second, x["beta1_pow"] * x["beta1"], x["beta2_pow"] * x["beta2"]]


@pytest.mark.parametrize("name", ["adam", "adamw"])
@pytest.mark.parametrize("seed", range(3))
def test_adam_may_square_the_gradient_first(name, seed):
    op = catalogue()[name]
    drawn = {sample.name: sample for sample in samples(op, "float32", seed=seed)}
    drawn["huge"].kwargs["grad"].data[0, 0] = 1.637494e20

    def mismatches(sample, **how):
        answer = Answer(adam_as_with_avx512(sample, **how))
        return examine(op, sample, expect(op, sample, Arithmetic()), answer, Arithmetic())[1]

    assert np.isinf(adam_as_with_avx512(drawn["huge"])[2][0, 0])
    assert [
        mismatch for style in ("typical", "wide", "huge", "tiny", "zeros") for mismatch in mismatches(drawn[style])
    ] == []
    assert mismatches(drawn["huge"], spoil=1.001)


@pytest.mark.parametrize("factors", [(1e-3, 2e20, 2e20), (1e30, 1e-25, 1e-25), (0.5, 3.0, 7.0)])
def test_a_product_may_take_its_factors_in_any_order(factors):
    op, x = Op("product", lambda a, b, c: a * b * c), [np.float32([factor]) for factor in factors]
    sample = Sample("s", "float32", tuple(map(Array, x)))
    expected = expect(op, sample, Arithmetic())
    for a, b, c in itertools.permutations(x):
        assert not examine(op, sample, expected, Answer([a * b * c]), Arithmetic())[1]
    assert (expected[0].budget < 1e-5 * expected[0].value) == (factors[0] == 0.5)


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
