import numpy as np
import pytest

from parity.calls.comparison import examine
from parity.calls.truth import expect
from parity.cases.op import Op
from parity.cases.samples import Array, Sample
from parity.judge.arithmetic import Arithmetic
from parity.judge.bias import bias
from parity.judge.compare import Expected
from parity.judge.formats import FLOAT16
from parity.protocol.ops import Answer


def notes(formula, x, got):
    op, sample = Op("f", formula, composite=True), Sample("s", "float16", (Array(x),))
    expected = expect(op, sample, Arithmetic())
    return [
        mismatch.note for mismatch in examine(op, sample, expected, Answer([got.astype(np.float16)]), Arithmetic())[1]
    ]


def values(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 2, shape).astype(np.float16)


def shares(x):
    return x / (x * x).sum(-1, keepdims=True)


def test_the_rounding_of_a_constant_is_no_bias():
    x, factor = values(4000), 1 + 0.99 * 2**-11  # rounds to one
    assert notes(lambda x: x * x * factor, x, x * x * factor) == []
    assert "biased" in notes(lambda x: x * x * factor, x, x.astype(float) ** 2 * (1 - 2**-10))[0]


@pytest.mark.parametrize("seed", range(8))
def test_nor_is_that_of_one_sum_which_all_elements_share(seed):
    x = values(1, 4000, seed=seed)
    assert notes(shares, x, x / (x * x).sum(-1, keepdims=True, dtype=np.float32).astype(np.float16)) == []


def test_but_the_sums_of_many_rows_average_out():
    x = values(1000, 4)
    exact = shares(x.astype(float))
    assert notes(shares, x, shares(x)) == []
    assert "biased" in notes(shares, x, exact - exact % FLOAT16.spacing(exact))[0]


def chained(x):
    """Its many constants leave room for a lean of several roundings."""
    return x * 1.1 * 0.7 * 1.3 * 0.9 * 1.7


def test_truncation_is_seen_however_wide_the_budget():
    x = values(4000)
    exact = chained(x.astype(float))
    assert "cut, not rounded" in notes(chained, x, exact - exact % FLOAT16.spacing(exact))[0]
    assert notes(chained, x, chained(x)) == []


@pytest.mark.parametrize("reach", [1.02, 1.1, 1.3, 2])
@pytest.mark.parametrize("lean", [0.5, 0.72, 0.9, 1])
def test_a_constant_that_was_rounded_down_is_not_taken_for_it(reach, lean):
    random = np.random.default_rng(0)
    x = (random.uniform(1, reach, 4000) * 2.0 ** random.integers(-8, 8, 4000) / chained(1)).astype(np.float16)
    assert notes(chained, x, chained(x.astype(float)) * (1 - lean * FLOAT16.unit_roundoff)) == []


def test_a_few_values_that_all_round_down_are_not_biased():
    truth = np.resize(np.arccos([-1, -0.5, 0, 0.5]), 400)
    want = Expected("output", "float16", truth, truth * 2.0**-10, unbiased=True)
    assert bias(want, truth.astype(np.float16), lambda: np.zeros(400), "ties") is None
