import numpy as np
import pytest

from parity.errors import UsageError
from parity.judge.arithmetic import Arithmetic
from parity.judge.bias import bias
from parity.judge.compare import Expected, copies, expected, judge
from parity.judge.distributions import follows
from parity.judge.formats import FORMATS, TF32, numpy_dtype
from parity.judge.tracked import Tracked

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def want(function, *arrays, stepwise=False, **declared):
    dtype = arrays[0].dtype.name
    with Arithmetic(**declared).working(dtype, stepwise).active():
        return expected("y", function(*map(Tracked, arrays)), dtype)


def passes(truth, got):
    return judge(truth, np.asarray(got).astype(numpy_dtype(truth.dtype)))[1] is None


def matrices(dtype, k, same_sign=False):
    values = np.random.default_rng(k).normal(size=(2, 16, k))
    a, b = (np.abs(values) if same_sign else values).astype(numpy_dtype(dtype))
    return a, b.T


def terms(a, b, dtype=np.float32):
    return a.astype(dtype).T[:, :, None] * b.astype(dtype)[:, None, :]


def truncated(values, dtype):
    spacing = FORMATS[dtype].spacing(values)
    return np.trunc(values / spacing) * spacing


ORDERS = {
    "sequential": lambda a, b: np.cumsum(terms(a, b), 0)[-1],
    "backwards": lambda a, b: np.cumsum(terms(a, b)[::-1], 0)[-1],
    "pairwise": lambda a, b: np.ascontiguousarray(terms(a, b).T).sum(-1).T,
    "blas": lambda a, b: a.astype(np.float32) @ b.astype(np.float32),
}


@pytest.mark.parametrize("same_sign", [False, True])
@pytest.mark.parametrize("k", [1, 3, 64, 4000])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_order_of_summation_passes(dtype, k, same_sign):
    a, b = matrices(dtype, k, same_sign)
    truth = want(np.matmul, a, b)
    assert truth.conclusive
    assert [name for name, order in ORDERS.items() if not passes(truth, order(a, b))] == []


@pytest.mark.parametrize("term", [0.1, 1 / 3, 0.7, 1.0001])
def test_a_sequential_sum_of_equal_terms_passes_up_to_the_stated_length(term):
    x = np.full(4096, term, np.float32)
    assert passes(want(np.cumsum, x), np.cumsum(x))


@pytest.mark.parametrize("k", [3, 64, 1000])
def test_tf32_fails_unless_it_is_declared(k):
    a, b = matrices("float32", k)
    got = truncated(a, "tf32") @ truncated(b, "tf32")
    assert not passes(want(np.matmul, a, b), TF32.round(a) @ TF32.round(b))
    assert passes(want(np.matmul, a, b, tf32=True), got)
    assert not passes(want(np.matmul, a, b, tf32=True), got * 1.02)


def test_a_half_accumulator_fails_unless_it_is_declared():
    a, b = matrices("float16", 64)
    got = np.cumsum(terms(a, b, np.float16), 0, np.float16)[-1]
    assert not passes(want(np.matmul, a, b), got)
    assert passes(want(np.matmul, a, b, half_partials=True), got)


def test_an_fft_product_passes_only_if_it_is_declared():
    signal = (np.random.default_rng(0).normal(size=64) * np.logspace(-6, 0, 64)).astype(np.float32)
    weights = np.zeros(64, np.float32)
    weights[:3] = 0.5, -1, 2
    circulant = np.stack([np.roll(weights, i) for i in range(64)])
    spectrum = np.fft.fft(signal).astype(np.complex64) * np.fft.fft(weights).astype(np.complex64)
    assert not passes(want(np.matmul, signal, circulant), np.fft.ifft(spectrum).real)
    assert passes(want(np.matmul, signal, circulant, normwise=True), np.fft.ifft(spectrum).real)


def test_flushing_fails_unless_it_is_declared():
    x = np.array([1e-20, 1.0], np.float32)
    assert passes(want(np.square, x), x * x)
    assert not passes(want(np.square, x), [0, 1])
    assert passes(want(np.square, x, flush_to_zero=True), [0, 1])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_function_gets_the_ulps_that_are_declared(dtype):
    x = np.linspace(-1, 1, 50).astype(dtype)
    exact = np.exp(x.astype(np.float64))
    got = exact + 30 * FORMATS[dtype].spacing(exact)
    assert not passes(want(np.exp, x), got)
    assert passes(want(np.exp, x, ulps=30), got)


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_truncation_and_a_small_bias_fail_in_half_precision(dtype, stepwise):
    a, b = matrices(dtype, 64)
    truth = want(np.matmul, a, b, stepwise=stepwise)
    assert not passes(truth, truncated(truth.value, dtype))
    assert not passes(truth, truth.value * 1.001)


def test_a_bias_shows_over_many_elements_though_each_is_within_budget():
    x, y, z = np.random.default_rng(0).uniform(1, 2, (3, 2000)).astype(np.float16)
    truth = want(lambda x, y, z: x * y * z, x, y, z, stepwise=True)
    cut = truncated(truth.value, "float16").astype(np.float16)
    assert passes(truth, cut)
    assert "cut, not rounded" in bias(truth, cut, lambda: np.zeros(2000), "").note
    low = (truth.value * (1 - 2**-11)).astype(np.float16)
    assert passes(truth, low)
    assert "too small" in bias(truth, low, lambda: np.zeros(2000), "").note
    assert bias(truth, x * y * z, lambda: np.zeros(2000), "") is None


@pytest.mark.parametrize(
    ("truth", "got", "right"),
    [
        (np.nan, np.nan, True),
        (np.nan, 0, False),
        (1, np.nan, False),
        (np.inf, np.inf, True),
        (np.inf, -np.inf, False),
        (-np.inf, -3.4e38, False),
        (1e39, np.inf, True),
        (1e39, 3.4e38, False),
        (-0.0, 0.0, False),
    ],
)
def test_special_values(truth, got, right):
    assert passes(Expected("y", "float32", np.array([truth], float), signed_zeros=True), [got]) is right


def test_integers_shapes_and_dtypes_are_exact():
    truth = expected("y", np.array([3**35]), "int64")
    assert passes(truth, [3**35])
    assert not passes(truth, [3**35 - 1])
    assert judge(truth, np.array(3**35))[1].note == "shape [], not [1]"
    assert judge(truth, np.array([1], np.int32))[1].note == "dtype int32, not int64"


def test_a_budget_that_admits_zeros_is_inconclusive():
    x = np.array([1000.0], np.float16)
    assert not want(lambda x: (x + 0.25) - x, x, stepwise=True).conclusive
    assert want(lambda x: (x + 0.25) - x, x).conclusive


@pytest.mark.parametrize(("got", "inherited"), [([1, 64], True), ([1, 65], False), ([2, 64], False)])
def test_only_the_cpus_own_mistake_is_inherited(got, inherited):
    truth = Expected("y", "float32", np.array([1.0, 100.0]), np.full(2, 1e-5))
    assert copies(truth, np.array(got, np.float32), np.array([1, 64], np.float32)) is inherited


def test_a_declaration_is_for_the_device_or_for_the_kernels_that_it_names():
    declarations = ["flush-to-zero", "conv*:normwise", "exp: ULPS=8"]
    assert str(Arithmetic.declared(declarations, ["conv2d"])) == "normwise, flush_to_zero"
    assert str(Arithmetic.declared(declarations, ["exp"])) == "flush_to_zero, ulps=8"


@pytest.mark.parametrize(
    ("text", "advice"),
    [("tf33", "'tf32'"), ("ulps", "ulps=NUMBER"), ("ulps=nan", "ulps=NUMBER"), ("tf32=0", "write tf32")],
)
def test_a_bad_declaration_says_what_to_write(text, advice):
    with pytest.raises(UsageError, match=advice):
        Arithmetic.declared([text])


def test_a_distribution_is_told_from_a_near_one():
    draws = Tracked(np.random.default_rng(0).random(20_000))
    assert follows(draws, lambda x: x)
    assert not follows(draws * 0.95, lambda x: x)
