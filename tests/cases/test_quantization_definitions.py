"""The definitions of quantization, float8, mixture of experts and sampling agree with what is independent of them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from parity.backends.base import Target
from parity.backends.cpu import REFERENCE, cpu
from parity.calls.answers import ask
from parity.calls.truth import expect, quietly, tracked
from parity.cases.ops import catalogue
from parity.cases.ops.float8 import around_ties, to_float8
from parity.cases.ops.sampling import chances, from_the_nucleus
from parity.cases.recipes import Recipe, attrs_label, realize, typical_sizes
from parity.checks.ops.check import OpCheck
from parity.judge.arithmetic import Arithmetic
from parity.judge.formats import FLOAT8, FORMATS

UNFUSED = Path(__file__).with_name("unfused_quantization.py")
OPS = [op for name, op in catalogue().items() if f"\ndef {name.rpartition('.')[2]}(" in UNFUSED.read_text("utf-8")]


@pytest.fixture(autouse=True)
def paddle_3_3(pool):
    if not pool.facts(REFERENCE).paddle_version.startswith("3.3."):
        pytest.skip("the definitions follow Paddle 3.3")


def in_float64(array):
    return replace(array, data=array.data.astype(np.float64)) if array.data.dtype.name in FORMATS else array


def with_each_attribute(op, dtype, grad=False):
    form = next(iter(op.forms))
    recipes = [Recipe(attrs_label(attrs), form, typical_sizes(op, form), attrs) for attrs in ({}, *op.settings)]
    return [realize(op, recipe, dtype, 0, grad) for recipe in recipes]


def test_every_unfused_function_is_used():
    public = [line for line in UNFUSED.read_text("utf-8").splitlines() if line.startswith("def ") and line[4] != "_"]
    assert len(OPS) == len(public)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name.rpartition(".")[2])
def test_against_paddles_plain_ops(op, pool):
    unfused = replace(op, run={"file": str(UNFUSED), "name": op.name.rpartition(".")[2]})
    dtype = "int64" if "int64" in op.dtypes else "float64"
    for grad in (False, True) if op.grad and dtype == "float64" else (False,):
        samples = [sample.with_arrays(in_float64) for sample in with_each_attribute(op, dtype, grad)]
        for sample, answer in zip(samples, ask(pool.reference(), unfused, samples, "eager")().answers, strict=True):
            assert answer.values, answer
            for want, got in zip(expect(op, sample, Arithmetic()), answer.values, strict=True):
                assert got.shape == want.value.shape
                np.testing.assert_allclose(got, want.value, 1e-6, 1e-9, err_msg=f"{sample.name}, {want.name}")


def test_weight_quantize_against_the_cpus_kernel_in_cudas_layouts(pool):
    op = catalogue()["nn.quant.weight_quantize"]
    given = [sample for sample in with_each_attribute(op, "float16") if "arch" in sample.kwargs]
    check = OpCheck(name=op.name, op=op, target=Target(cpu(pool.settings), "eager", "float16"), given=given)
    assert check.run(pool).right == len(given) == 5


@pytest.mark.parametrize("dtype", FLOAT8)
def test_rounding_to_float8_against_ml_dtypes(dtype):
    values = around_ties(dtype).astype(np.float32)
    with quietly(Arithmetic().working("float32")):
        found = to_float8(tracked(values), dtype)
    assert found.error is None and found.value.tobytes() == values.astype(dtype).astype(np.float64).tobytes()


@pytest.mark.parametrize(("mode", "right"), [("truncated", [5 / 6, 1 / 6, 0]), ("non-truncated", [5 / 8, 3 / 8, 0])])
def test_the_chances_of_top_p_sampling(mode, right):
    np.testing.assert_allclose(chances(np.array([[0.2, 0.5, 0.3]]), np.array([0.6]), mode)[1], [right], atol=1e-15)


@pytest.mark.parametrize(
    ("odds", "passes"), [([0, 5 / 6, 1 / 6], True), ([0, 1, 0], False), ([0, 5 / 8, 3 / 8], False)]
)
def test_a_sampler_with_other_odds_is_told_apart(odds, passes):
    x, ids = np.tile([0.2, 0.5, 0.3], (1024, 1)), np.random.default_rng(0).choice(3, (1024, 1), p=odds)
    with quietly(Arithmetic().working("float64")):
        claims = from_the_nucleus([tracked(x[0][ids]), ids], tracked(x), tracked(np.full((1024, 1), 0.6)))
    assert claims["distribution"] == passes
