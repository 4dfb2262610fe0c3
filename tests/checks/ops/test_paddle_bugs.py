"""Wrong results in released CPU wheels. The general generators find each, and the definitions give the right value."""

import os
from dataclasses import replace

import numpy as np
import pytest
from packaging.specifiers import SpecifierSet

from parity.backends.cpu import cpu
from parity.backends.onednn import onednn
from parity.calls.truth import expect
from parity.cases.generators import samples
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.judge.arithmetic import Arithmetic
from parity.settings import Settings

NAN, INF = np.nan, np.inf
BOTH, OLD, NEW = ">=2.6,<3.4", "==2.6.*", "==3.3.*"
# op, the generated sample that finds it, Paddle's versions, and how it is run
FINDS = [
    ("log_softmax", "wide", BOTH, {}),
    ("cross_entropy", "wide", BOTH, {}),
    ("cross_entropy", "ignored=True,reduction=mean", NEW, {}),
    ("prod", "zeros", BOTH, {"variant": "grad"}),
    ("relu", "nan", BOTH, {}),
    ("max", "nan", OLD, {}),
    ("max_pool1d", "-inf", BOTH, {}),
    ("group_norm", "offset", BOTH, {}),
    ("mean", "giant", BOTH, {}),
    ("expand", "long:0", OLD, {"variant": "grad", "dtype": "bfloat16"}),
    ("pow.integers", "typical", BOTH, {"dtype": "int64"}),
    ("neg", "zeros", BOTH, {}),
    ("as_real", "transposed", OLD, {"dtype": "complex64"}),
    ("add", "in-place", BOTH, {"mode": "to_static"}),
    ("reshape", "view", BOTH, {"mode": "to_static"}),
    ("linalg.matrix_rank", "typical", NEW, {"mode": "to_static"}),
    ("ctc_loss", "empty:2", BOTH, {}),
    ("divide", "smaller-first/typical", BOTH, {"mode": "static", "backend": onednn}),
    ("add", "middle/typical", BOTH, {"mode": "static", "variant": "grad", "backend": onednn}),
    ("cast.float16", "exponents", NEW, {}),
    ("instance_norm", "constant/plane", NEW, {}),
    ("put_along_axis.add", "dynamic:input2/broadcast=False", NEW, {"mode": "to_static"}),
    ("unique", "typical", NEW, {"mode": "to_static", "dtype": "int64"}),
]


@pytest.mark.parametrize(("name", "sample", "versions", "how"), FINDS, ids=[f"{row[0]}-{row[1]}" for row in FINDS])
def test_a_general_generator_finds_it(check, pool, monkeypatch, name, sample, versions, how):
    """PARITY_TEST_PYTHON names an interpreter with another Paddle."""
    backend = how.get("backend", cpu)(Settings(python=os.environ.get("PARITY_TEST_PYTHON")))
    if pool.facts(cpu(Settings(python=backend.python))).paddle_version not in SpecifierSet(versions):
        pytest.skip(f"it is a bug of Paddle {versions}")
    op = catalogue()[name]
    (drawn,) = samples(op, how.get("dtype", "float32"), "full", 0, "variant" in how, how.get("mode", "eager"), sample)
    result = check(op, given=(drawn,), **{**how, "backend": backend})
    assert result.mismatches and all(mismatch.known for mismatch in result.mismatches), result.describe()


def floats(values, grad=False):
    return Array(np.array(values, np.float32), grad)


def whole(values):
    return Array(np.array(values, np.int64))


def truth(name, *args, **kwargs):
    sample = Sample("", "float32", args, kwargs)
    if any(array.grad for array in sample.arrays):
        sample = replace(sample, upstream=floats([1]))
    return expect(catalogue()[name], sample, Arithmetic())[0].value


RIGHT = [
    (lambda: truth("log_softmax", floats([0, -100, -INF])), [0, -100, -INF]),
    (lambda: truth("cross_entropy", floats([[0, -100]]), whole([1]), reduction="mean"), 100),
    (lambda: truth("cross_entropy", floats(np.zeros((2, 2))), whole([0, -100]), reduction="mean"), np.log(2)),
    (lambda: truth("prod", floats([2, 0, 3], grad=True)), [0, 6, 0]),
    (lambda: truth("relu", floats(NAN)), NAN),
    (lambda: truth("max", floats([1, NAN, 2])), NAN),
    (lambda: truth("max_pool1d", floats([[[NAN, 1, -INF, -INF]]]), kernel_size=2), [[[NAN, -INF]]]),
    (lambda: truth("group_norm", floats(10000 + np.arange(4).reshape(1, 1, 2, 2)), 1).flat[0], -1.34164),
    (lambda: truth("add", floats([1], grad=True), floats(np.ones(1024))), [1024]),
    (lambda: truth("pow.integers", whole(3), whole(35)) - 50031545098999707, 0),
    (lambda: np.signbit(truth("neg", floats(0))), True),
    (lambda: truth("linalg.matrix_rank", floats(np.eye(3))), 3),
    (lambda: truth("divide", floats([8, 8]), floats([[1, 2], [4, 8]])), [[8, 4], [2, 1]]),
    (lambda: truth("cast.float16", floats([2.69528148e-24, -6.54841373e-24]), "float16"), [0, 0]),
    (lambda: np.signbit(truth("cast.float16", floats([2.69528148e-24, -6.54841373e-24]), "float16")), [False, True]),
    (lambda: np.abs(truth("instance_norm", floats(np.full([1, 2, 256, 256], -54.68)))).max(), 0),
    (
        lambda: truth("put_along_axis", floats([0] * 3), whole([0, 2]), floats([5, 7]), 0, "add", broadcast=False),
        [5, 0, 7],
    ),
    (lambda: truth("unique", whole([3, 1, 3])).dtype == np.int64, True),
]


@pytest.mark.parametrize(("found", "right"), RIGHT)
def test_the_definition_gives_the_right_value(found, right):
    np.testing.assert_allclose(found(), right, rtol=1e-5, atol=1e-30)
