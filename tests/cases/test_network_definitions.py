"""The definitions of the network ops give values that were worked out by hand, and find Paddle's faults."""

import itertools

import numpy as np
import pytest

from parity.calls.truth import flattened, quietly, tracked
from parity.cases.generators import samples
from parity.cases.ops import catalogue
from parity.judge.arithmetic import Arithmetic
from parity.judge.tracked import Tracked, gradients, plain

nan, inf = np.nan, np.inf
NONE, MEAN = {"reduction": "none"}, {"reduction": "mean"}


def floats(values):
    return tracked(np.array(values, "float32"), grad=True)


@pytest.fixture(autouse=True)
def float32():
    with quietly(Arithmetic().working("float32")):
        yield


RAMP, PIXEL = floats([[[[0, 1, 2, 3]]]]), floats([[[[1]]]])
CASES = [
    ("cross_entropy", (floats([[0, -100]]), np.array([1])), NONE, [100]),
    ("cross_entropy", (floats(np.zeros((2, 2))), np.array([0, -100])), MEAN, [np.log(2)]),
    ("max_pool1d", (floats([[[nan, 1, -inf, -inf]]]),), {"kernel_size": 2}, [nan, -inf]),
    ("group_norm", (RAMP + 10000, 1), {}, np.array([-3, -1, 1, 3]) / np.sqrt(5)),
    ("avg_pool2d", (PIXEL,), {"kernel_size": 3, "padding": 1, "divisor_override": 5}, [0.2]),
    ("avg_pool2d", (RAMP,), {"kernel_size": [1, 3], "ceil_mode": True}, [1, 3]),
    ("adaptive_avg_pool2d", (RAMP, [1, 3]), {}, [0.5, 1.5, 2.5]),
    ("conv2d", (RAMP, floats([[[[1, 10]]]])), {"dilation": [1, 2], "padding": [0, 0, 1, 0]}, [10, 20, 31]),
    ("conv1d_transpose", (floats([[[1, 2]]]), floats([[[1, 10, 100]]])), {"stride": 2}, [1, 10, 102, 20, 200]),
    ("interpolate.bilinear", (RAMP, "bilinear", [1, 1]), {}, [1.5]),
    ("interpolate.nearest", (RAMP, "nearest", [1, 3]), {}, [0, 1, 2]),
    ("grid_sample", (RAMP, floats([[[[0, 0], [4 / 3, 0]]]])), {}, [1.5, 1.5]),
    ("grid_sample", (RAMP, floats([[[[3, 0], [-5, 0], [9, 0]]]])), {"padding_mode": "reflection"}, [0, 0, 3]),
    ("interpolate.nearest", (floats([[[range(10)]]]), "nearest", None, [1, 0.3]), {}, [0, 3, 6]),
    ("interpolate.bilinear", (RAMP, "bilinear", None, 1.1), {}, [0, 1, 2, 3]),
    ("ctc_loss", (floats(np.zeros((2, 1, 2))), np.array([[1]]), np.array([2]), np.array([0])), NONE, [np.log(4)]),
    ("binary_cross_entropy", (floats([1e-44, 0, 1]), floats([1, 1, 1])), NONE, [100, 100, 0]),
    ("soft_margin_loss", (floats([100]), floats([-1])), NONE, [100]),
    ("hsigmoid_loss", (floats([[0], [0]]), np.array([[0], [2]]), 3, floats([[0], [0]])), {}, np.log([2, 4])),
    ("ctc_loss", (floats([[[0, -200]]]), np.array([[1]]), np.array([1]), np.array([1])), NONE, [200]),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "right"), CASES, ids=[case[0] for case in CASES])
def test_value(name, args, kwargs, right):
    (found,) = flattened(catalogue()[name].truth(*args, **kwargs))
    np.testing.assert_allclose(plain(found).ravel(), right, rtol=1e-5)


def test_ctc_adds_up_every_alignment():
    logits = np.random.default_rng(0).normal(size=(5, 1, 3)).astype("float32")
    chances = np.exp(logits[:, 0]) / np.exp(logits[:, 0]).sum(1, keepdims=True)
    paths = itertools.product(range(3), repeat=5)
    spelling = [path for path in paths if [symbol for symbol, _ in itertools.groupby(path) if symbol] == [2, 2]]
    found = catalogue()["ctc_loss"].truth(floats(logits), np.array([[2, 2]]), np.array([5]), np.array([2]), **NONE)
    np.testing.assert_allclose(plain(found), -np.log(sum(chances[range(5), path].prod() for path in spelling)), 1e-5)


def test_the_logistic_loss_is_smooth_at_zero():
    x = floats([0, 0])
    y = catalogue()["binary_cross_entropy_with_logits"].truth(x, floats([0, 1]), **NONE)
    np.testing.assert_allclose(plain(gradients([y], [Tracked(np.ones(2))], [x])[0]), [0.5, -0.5])


def test_a_nan_of_no_weight_is_not_judged_but_one_that_counts_is():
    y = catalogue()["interpolate.linear"].truth(floats([[[1, nan, 3, 4, 5]]]), "linear", [5])
    assert np.isnan(y.value[0, 0, 1])
    assert np.isinf(y.error[0, 0]).tolist() == [True, False, True, False, False]


def test_ctc_is_tried_with_an_empty_batch_of_labels():
    shapes = [
        [array.data.shape for array in sample.arrays[:2]] for sample in samples(catalogue()["ctc_loss"], "float32")
    ]
    assert [(7, 3, 4), (0, 2)] in shapes


def test_a_transposed_convolutions_nan_weight_frees_only_the_outputs_that_it_reaches_through_zeros():
    y = catalogue()["conv1d_transpose"].truth(floats([[[1, 2]]]), floats([[[1, 10, nan], [1, 10, 100]]]), stride=2)
    assert np.isnan(y.value[0, 0, [2, 4]]).all() and np.isinf(y.bound()[0, 0, [0, 1, 3]]).all()
    assert y.value[0, 1].tolist() == [1, 10, 102, 20, 200] and (y.bound()[0, 1] < 1e-3).all()
