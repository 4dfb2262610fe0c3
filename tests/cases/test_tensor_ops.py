"""The definitions of the comparison, shape, indexing, sorting and linalg ops, on values worked out by hand."""

import numpy as np
import pytest

from parity.backends.base import Target
from parity.backends.cpu import REFERENCE, cpu
from parity.calls.comparison import examine
from parity.calls.truth import expect
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.checks.ops.check import OpCheck
from parity.judge.arithmetic import Arithmetic
from parity.protocol.ops import Answer

nan, inf = np.nan, np.inf


def floats(values, grad=False):
    return Array(np.array(values, "float32"), grad)


def ints(values):
    return Array(np.array(values, "int64"))


def faults(name, sample, *answer):
    op = catalogue()[name]
    values = [np.array(values, getattr(values, "dtype", "float32")) for values in answer]
    return examine(op, sample, expect(op, sample, Arithmetic()), Answer(values), Arithmetic())[1]


@pytest.mark.parametrize(
    ("name", "args", "right"),
    [
        ("as_real", [Array(np.array([[1 + 2j, 3j], [4, 5]], "complex64").T)], [[[1, 2], [4, 0]], [[0, 3], [5, 0]]]),
        ("linalg.matrix_rank", [floats(np.eye(3))], 3),
        ("linalg.norm", [floats([[3, 0], [0, 4]]), None, [0, 1]], 5),
        ("linalg.matrix_exp", [floats([[0, 1], [0, 0]])], [[1, 1], [0, 1]]),
        ("equal", [floats([1e-16]), floats([0])], [False]),
        ("isclose", [floats([1, inf, inf]), floats([inf, -inf, inf])], [False, False, True]),
        ("searchsorted", [floats([1, 2]), floats([-inf, 2, inf, nan])], [0, 1, 2, 2]),
        ("argsort.stable", [floats([1, 0, 1, 0]), True], [1, 3, 0, 2]),
        ("median", [floats([4, 1, inf, 2])], 3),
        ("nanquantile", [floats([nan, 0, 4])], 1.5),
        ("scatter", [floats([9, 9]), ints([0, 0]), floats([1, 2]), False], [3, 9]),
        ("gather_nd", [floats([[1, 2], [3, 4]]), ints([[[0, 0], [0, 1]], [[1, 0], [1, 1]]])], [[1, 2], [3, 4]]),
        ("gather_nd", [floats([1, 2]), ints([[], []])], [[1, 2], [1, 2]]),
        ("scatter_nd", [ints([[[0], [1]], [[2], [0]]]), floats([[1, 2], [4, 8]]), [3]], [9, 2, 4]),
        ("scatter_nd_add", [floats([1, 1, 1]), ints([[[0], [1]], [[2], [0]]]), floats([[1, 2], [4, 8]])], [10, 3, 5]),
        ("scale.integers", [ints([2, 3]), 2.5, 0.5], [4, 6]),
        ("put_along_axis.mean", [floats([[1, 9]]), ints([[0, 0]]), floats([[2, 6]]), 1, "mean"], [[3, 9]]),
        ("cast.float16", [floats([0.9999, 65520]), "float16"], [1, inf]),
    ],
)
def test_values(name, args, right):
    sample = Sample("", "float32", tuple(args), {"q": 0.375} if name == "nanquantile" else {})
    np.testing.assert_allclose(expect(catalogue()[name], sample, Arithmetic())[0].value, right)


@pytest.mark.parametrize(
    ("name", "dtype", "right"),
    [("median", "float16", "float32"), ("median", "float64", "float64"), ("median.min", "float16", "float16")],
)
def test_a_median_that_averages_is_float32_at_least(name, dtype, right):
    sample = Sample("", dtype, (Array(np.array([1, 2], dtype)),), {"mode": "avg" if name == "median" else "min"})
    assert expect(catalogue()[name], sample, Arithmetic())[0].dtype == right


@pytest.mark.parametrize(("slope", "is_right"), [(1, True), (10, True), (-10, False), (20, False)])
def test_a_point_within_a_rounding_of_a_pixel_may_have_the_slope_of_either_side(slope, is_right):
    """The point is on the second of four pixels, and a unit of the grid is 1.5 pixels."""
    row, point = floats([[[[0, 1, 11, 0]]]]), floats([[[[-1 / 3, 0]]]], grad=True)
    sample = Sample("", "float32", (row, point), upstream=floats([1]))
    assert (not faults("grid_sample", sample, [[[[1.5 * slope, 0]]]])) == is_right


def test_either_of_two_equal_elements_may_be_named_but_not_one_twice():
    sample = Sample("", "float32", (floats([5, 1, 5]), 2))
    assert not faults("topk", sample, [5, 5], np.array([0, 2]))
    assert not faults("topk", sample, [5, 5], np.array([2, 0]))
    assert faults("topk", sample, [5, 5], np.array([0, 0]))
    assert faults("topk", sample, [5, 5], np.array([0, 1]))


def test_a_gradient_may_go_to_either_equal_element_but_to_no_other():
    sample = Sample("", "float32", (floats([5, 1, 5], grad=True), 1), upstream=floats([2]))
    assert not faults("topk", sample, [2, 0, 0])
    assert not faults("topk", sample, [0, 0, 2])
    assert faults("topk", sample, [0, 2, 0])


def test_factors_may_have_either_sign_but_must_multiply_to_the_matrix():
    sample = Sample("", "float32", (floats([[3], [4]]),))
    assert not faults("linalg.qr", sample, [[0.6], [0.8]], [[5]])
    assert not faults("linalg.qr", sample, [[-0.6], [-0.8]], [[-5]])
    assert faults("linalg.qr", sample, [[0.6], [0.8]], [[-5]])
    assert faults("linalg.qr", sample, [[1.2], [1.6]], [[2.5]])


def test_a_graph_that_declares_another_dtype_than_its_kernel_gives_is_found(pool):
    if not pool.facts(REFERENCE).paddle_version.startswith("3.3."):
        pytest.skip("the bug is Paddle 3.3's")
    op = catalogue()["linalg.matrix_rank"]
    evidence = OpCheck(name=op.name, target=Target(cpu(pool.settings), "to_static", "float32"), op=op).run(pool)
    assert "declares output 0 as float32, but its kernel gives int64" in evidence.wrong[0].note
