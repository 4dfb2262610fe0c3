import numpy as np

from parity.judge.accuracy import ulp_errors
from parity.judge.compare import Expected


def test_an_error_is_counted_in_the_last_places_of_the_true_value():
    want = Expected("output", "float16", np.array([1.0, 1000.25, -3.0, 2.0]), np.array([1e-3, 0.5, 2e-3, 2e-3]))
    assert ulp_errors(want, np.float16([1 + 2**-9, 1000, -3, np.nan])).tolist() == [2, 0.5, 0, np.inf]


def test_elements_that_cancel_or_have_no_finite_truth_are_left_out():
    want = Expected("output", "float32", np.array([1, 1, 1, 1e-4, 1e-9, np.nan, 1e39]), np.full(7, 1e-6))
    assert ulp_errors(want, np.float32([1, 1, 1, 1.005e-4, 0, 0, np.inf])).tolist() == [0, 0, 0]
