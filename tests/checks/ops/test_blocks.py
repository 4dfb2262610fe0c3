"""A truth that is computed in blocks is the one that is computed whole."""

import numpy as np
import pytest

from parity.calls import blocks
from parity.calls.truth import expect
from parity.cases.generators import samples
from parity.cases.ops import catalogue
from parity.judge.arithmetic import Arithmetic

DIVISIBLE = [(name, False) for name, op in catalogue().items() if op.independent_axis]


@pytest.mark.parametrize(("name", "grad"), [*DIVISIBLE, ("softmax", True), ("multiply", True)])
def test_blocks_change_neither_values_nor_budgets(name, grad, monkeypatch):
    op = catalogue()[name]
    drawn = [sample for sample in samples(op, op.usual_dtype, "smoke", grad=grad) if sample.style == "typical"]
    drawn = [sample for sample in drawn if sample.size < 600 and not sample.is_edge]
    truths = [expect(op, sample, Arithmetic()) for sample in drawn]
    monkeypatch.setattr(blocks, "BLOCK", 1)
    assert blocks.divide(op, drawn[0])
    for sample, truth in zip(drawn, truths, strict=True):
        for whole, joined in zip(truth, expect(op, sample, Arithmetic()), strict=True):
            np.testing.assert_allclose(joined.value, whole.value, 1e-12, 1e-12, err_msg=sample.name, strict=True)
            np.testing.assert_allclose(joined.budget, whole.budget, 1e-6, err_msg=sample.name)


def test_a_norm_over_every_axis_is_not_divided(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 1)
    op = catalogue()["layer_norm"]
    (rows,) = samples(op, "float32", named="rows/typical")
    assert blocks.divide(op, rows)
    whole = type(rows)("", "float32", (rows.args[0], list(rows.arrays[0].data.shape)))
    assert not blocks.divide(op, whole)
