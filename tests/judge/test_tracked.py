import numpy as np
import pytest

from parity.cases.declare import either, moved, opaque, or_backward, plain, scan, special
from parity.judge.arithmetic import Arithmetic
from parity.judge.compare import expected, judge
from parity.judge.tracked import Tracked, gradients
from parity.judge.tracked.array import Node
from parity.judge.tracked.functions import FUNCTIONS


def assigned(x, y):
    x = x.copy()
    before = x * x
    x[1:, ::2] = y[:-1, ::2]
    return before + x


def scattered(x, y):
    total = np.zeros_like(x, shape=(2, 4))
    np.add.at(total, [0, 1, 0], x * y)
    return total


FORMULAS = {
    "arithmetic": lambda x, y: (x + y) * x / y - y**3 + abs(-x) ** y,
    "broadcast": lambda x, y: x[:, None] * y + y[0],
    "remainder": lambda x, y: (7 * x) % y,
    "kinks": lambda x, y: np.maximum(x, y) + np.clip(x, 0.4, 0.6) + np.where(x > 0.5, x * y, -y),
    "sums": lambda x, y: x.sum(0) * y.mean() + np.var(x, 0, ddof=1) + np.cumsum(y, 1)[0],
    "products": lambda x, y: np.prod(x, 1, keepdims=True) * np.cumprod(y, 0),
    "extremes": lambda x, y: x.max(0) - y.min(),
    "matmul": lambda x, y: (x @ y.T) @ x[:, 0] + np.tensordot(x, y, 2),
    "einsum": lambda x, y: np.einsum("ij,kj,kk->i", x, y, x[:, :3]),
    "movement": lambda x, y: np.concatenate([np.tril(x), np.flip(y, 0)]).T[[0, 0, 3]],
    "padding": lambda x, y: np.pad(x, 1, "reflect") * np.pad(y, 1, constant_values=2),
    "windows": lambda x, y: np.lib.stride_tricks.sliding_window_view(x, 2, 1).sum(-1) * np.sort(y)[:, 1:],
    "split": lambda x, y: np.split(x, 2, 1)[1] * moved(np.rot90, y)[:2].T,
    "assignment": assigned,
    "scatter": scattered,
    "scan": lambda x, y: scan(np.logaddexp, x * y, 1),
    "alternatives": lambda x, y: either(x * y, y * x) + or_backward(np.exp, x, lambda g, out: g * out),
    "opaque": lambda x, y: opaque(np.linalg.solve, x[:, :3] + 3 * np.eye(3, dtype=plain(x).dtype), y),
}
for name, (_, *slopes) in FUNCTIONS.items():
    function = getattr(np, name) if isinstance(getattr(np, name, None), np.ufunc) else getattr(special, name)
    operands = len(slopes)
    FORMULAS[name] = lambda x, y, f=function, n=operands, shift=name == "arccosh": f(*(x + shift, y)[:n])
FORMULAS["gammaincc"] = lambda x, y: special.gammaincc(2.5, y)  # it has no gradient in its first operand


@pytest.fixture
def inputs():
    return np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 4)).astype(np.float32)


@pytest.mark.parametrize("name", FORMULAS)
def test_the_tape_agrees_with_finite_differences(name, inputs):
    formula, random = FORMULAS[name], np.random.default_rng(1)
    values, direction = inputs.astype(np.float64), random.normal(size=inputs.shape)
    leaves = [Tracked(value, node=Node()) for value in values]
    result = formula(*leaves)
    upstream = random.normal(size=result.shape)
    found = gradients([result], [Tracked(upstream)], leaves)
    slope = np.sum(upstream * (formula(*values + 1e-6 * direction) - formula(*values - 1e-6 * direction))) / 2e-6
    np.testing.assert_allclose(result.value, formula(*values), rtol=1e-12)
    assert np.sum([g.value for g in found] * direction) == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("name", FORMULAS)
def test_the_bound_admits_numpy_in_float32_and_little_more(name, inputs):
    with Arithmetic().working("float32").active():
        want = expected("y", FORMULAS[name](*map(Tracked, inputs)), "float32")
    got = np.asarray(FORMULAS[name](*inputs), np.float32)
    assert judge(want, got)[1] is None
    assert judge(want, got * np.float32(1.001))[1] is not None


def test_a_tie_may_share_its_gradient_in_any_way():
    x = Tracked([1.0, 1.0, 0.0], node=Node())
    (gradient,) = gradients([x.max()], [Tracked(2.0)], [x])
    assert (gradient.value.tolist(), gradient.error.tolist()) == ([1, 1, 0], [1, 1, 0])


def test_a_close_decision_may_go_either_way():
    with Arithmetic().working("float16").active():
        result = np.where(Tracked([0.2, np.float16(0.3), 0.4]) > 0.3, Tracked(5), 0)
    assert result.error.tolist() == [0, 5, 0]


def test_an_overflow_on_the_way_leaves_the_result_unjudged():
    with Arithmetic().working("float32").active():
        x = Tracked([3.0, 2.0**100])
        assert np.isinf(np.sqrt(x * x).error).tolist() == [False, True]


def test_a_product_of_two_cancelled_operands_keeps_the_product_of_their_errors():
    with Arithmetic().working("float32").active():
        zeros = Tracked(np.zeros((2, 2)), np.full((2, 2), 1e-6), 2)
        assert np.all((zeros @ zeros).bound() >= 2e-12)


def test_tracking_is_never_dropped_silently():
    with pytest.raises(TypeError, match="plain"):
        np.asarray(Tracked([1.0]))
    with pytest.raises(NotImplementedError, match="no error rule for median"):
        np.median(Tracked([1.0]))
