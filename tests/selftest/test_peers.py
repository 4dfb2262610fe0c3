import ml_dtypes
import numpy as np
import pytest

from parity.selftest.peers import PEERS, accepts


def no_float64():
    return None


@pytest.mark.parametrize(
    ("rule", "dtype", "near", "far"),
    [
        ("1e-2", np.float32, 1.019, 1.021),
        ("by dtype", np.float32, 1.000019, 1.000021),
        ("by dtype", np.float16, 1.09, 1.11),
        ("by dtype", ml_dtypes.bfloat16, 1.19, 1.21),
        ("assert_close", np.float32, 1.000011, 1.000012),
        ("assert_close", np.float16, 1 + 2**-10, 1 + 2**-9),
        ("assert_close", ml_dtypes.bfloat16, 1 + 2**-6, 1 + 3 * 2**-7),
        ("assert_close", np.int64, 1, 2),
        ("dynamo", np.float32, 1.00019, 1.00021),
    ],
)
def test_each_rule_has_its_published_tolerance(rule, dtype, near, far):
    assert accepts(rule, np.array([near], dtype), np.ones(1, dtype), no_float64)
    assert not accepts(rule, np.array([far], dtype), np.ones(1, dtype), no_float64)


@pytest.mark.parametrize(("size", "times"), [(999, 3), (1000, 2)])
def test_dynamo_allows_a_multiple_of_the_references_own_error(size, times):
    def passes(error):
        return accepts("dynamo", np.full(size, error, "float32"), np.full(size, 0.1, "float32"), lambda: np.zeros(size))

    assert passes(0.099 * times)
    assert not passes(0.101 * times)


@pytest.mark.parametrize("rule", PEERS)
def test_nan_equals_only_nan_and_shapes_must_agree(rule):
    nan = np.full(2, np.nan, "float32")
    assert accepts(rule, nan, nan, no_float64)
    assert not accepts(rule, np.zeros(2, "float32"), nan, no_float64)
    assert not accepts(rule, nan[:1], nan, no_float64)
