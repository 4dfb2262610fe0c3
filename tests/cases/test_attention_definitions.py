"""The definitions of the fused attentions agree with Paddle's plain ops in float64, in results and gradients."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from parity.backends.cpu import REFERENCE
from parity.calls.answers import ask
from parity.calls.truth import expect
from parity.cases.ops import catalogue
from parity.cases.recipes import Recipe, attrs_label, realize, typical_sizes
from parity.judge.arithmetic import Arithmetic

UNFUSED = Path(__file__).with_name("unfused_attention.py")
NAMES = [
    "flash_attention", "flash_attention.masked", "flash_attn_qkvpacked", "flash_attn_unpadded",
    "flash_attn_varlen_qkvpacked", "flash_attention_v3_varlen", "flashmask_attention",
    "variable_length_memory_efficient_attention", "sparse_attention", "masked_multihead_attention",
    "masked_multihead_attention.int32", "block_multihead_attention", "flash_attention.v3",
]  # fmt: skip


def in_float64(array):
    return array if array.data.dtype.kind in "iu" else replace(array, data=array.data.astype("float64"))


def with_each_attribute(op, grad):
    for form in op.forms:
        for attrs in ({}, *op.settings):
            recipe = Recipe(f"{form}/{attrs_label(attrs)}", form, typical_sizes(op, form), attrs)
            yield realize(op, recipe, "float64", 0, grad).with_arrays(in_float64)


@pytest.mark.parametrize("name", NAMES)
def test_a_definition_agrees_with_the_unfused_ops(pool, name):
    if not pool.facts(REFERENCE).paddle_version.startswith("3.3."):
        pytest.skip("the definitions follow Paddle 3.3")
    op = catalogue()[name]
    unfused = replace(op, run={"file": str(UNFUSED), "name": name.rpartition(".")[2]})
    for grad in {False, op.grad}:
        samples = list(with_each_attribute(op, grad))
        for sample, answer in zip(samples, ask(pool.reference(), unfused, samples, "eager")().answers, strict=True):
            assert answer.values, f"{sample.name}: {answer}"
            for want, got in zip(expect(op, sample, Arithmetic()), answer.values, strict=True):
                assert got.shape == want.value.shape
                judged = np.ones(got.shape, bool) if want.budget is None else np.isfinite(want.budget)
                assert judged.mean() > 0.5
                np.testing.assert_allclose(got[judged], want.value[judged], 1e-6, 1e-6, err_msg=sample.name)
