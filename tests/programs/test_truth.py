"""The truth of programs that are written by hand, against values that are worked out by hand."""

import textwrap
from collections import Counter
from random import Random

import numpy as np
import pytest

from parity.cases.declare import unary
from parity.cases.op import Op
from parity.judge.arithmetic import Arithmetic
from parity.known.entries import paddle_bugs
from parity.programs import catalogue_calls
from parity.programs.generate import THEMES, generate
from parity.programs.ground import Ground
from parity.programs.program import Call, Program
from parity.programs.shrink import shrink
from parity.programs.tensors import Discard, Invalid
from parity.programs.truth import truth_of, upstream
from parity.result import Subject

X = np.array([[1, 2], [3, 4]], np.float32)
WEIGHTS = upstream([2, 2], 0)
SUBJECT = Subject("", "program", "", "cpu", "to_static", "float32", "3.3.1")


def program(body, x=X, grad=True, **fields):
    return Program(textwrap.dedent(body).strip(), ("v9",), {}, (Call({"x0": x}, x.dtype.name, grad=grad),), **fields)


def results(*args, **kwargs):
    return {want.name: want for want in truth_of(program(*args, **kwargs), Arithmetic()).results}


@pytest.mark.parametrize(
    ("body", "value", "slope"),
    [
        ("v9 = x0 * 1\nv9[0].scale_(10)", [[10, 20], [3, 4]], [[10, 10], [1, 1]]),
        ("v1 = x0 * 1\nv9 = v1.transpose([1, 0]).transpose([1, 0])\nv1[:, 0] = 7", [[7, 2], [7, 4]], [[0, 1], [0, 1]]),
        ("v1 = x0 if x0.sum() > 0 else x0 * 2\nv9 = v1 * 1.5 + x0.exp()", X * 1.5 + np.exp(X), 1.5 + np.exp(X)),
        ("v9 = x0 * x0.detach()", X * X, X),
        ("v9 = x0\nfor _ in range(3):\n    v9 = v9 * 2", X * 8, 8),
    ],
)
def test_values_and_gradients_follow_aliases_and_control_flow(body, value, slope):
    truth = results(body)
    np.testing.assert_allclose(truth["output 0 of call 0"].value, value, 1e-6)
    np.testing.assert_allclose(truth["gradient of x0 in call 0"].value, WEIGHTS * slope, 1e-6)


def test_a_write_through_a_view_reaches_the_input():
    after = results("v1 = x0[1]\nv1.fill_(0.5)\nv9 = v1 * 2", grad=False)["x0 after call 0"]
    assert after.value.tolist() == [[1, 2], [0.5, 0.5]]


def test_a_budget_grows_along_a_chain_and_with_a_narrower_dtype():
    short, long = (results(f"v9 = x0{'.sin()' * count}")["output 0 of call 0"] for count in (1, 6))
    half = results("v9 = x0.sin()", X.astype(np.float16))["output 0 of call 0"]
    assert 0 < short.budget[0, 0] < long.budget[0, 0] < 1e-5 < half.budget[0, 0] < 1e-2


@pytest.mark.parametrize(
    ("body", "declarations", "reason"),
    [
        ("v9 = x0 if F.softmax(x0[0], 0).sum() > 1 else x0 * 2", {}, "could flip"),
        (
            "v9 = paddle.argsort(paddle.stack([x0.sin(), x0.sin()]), axis=0, stable=True)",
            {"argsort": "argsort.stable"},
            "could flip",
        ),
        ("v9 = x0.sin() - x0.sin()", {}, "zeros would pass"),
    ],
)
def test_a_program_that_can_prove_nothing_is_discarded(body, declarations, reason):
    with pytest.raises(Discard, match=reason):
        results(body, declarations=declarations)


@pytest.mark.parametrize(
    "body",
    [
        "v9 = x0 * 1\nv9.add_(v9[0])",
        "v9 = x0 * 1\nv1, v2 = paddle.unbind(v9)\nv1.scale_(2)",
        "v9 = x0 * 1\nv9[[0, 0]] = x0",
        "x0.scale_(2)\nv9 = x0",
    ],
)
def test_a_program_whose_meaning_paddle_leaves_open_is_refused(body):
    with pytest.raises(Invalid):
        results(body)


def test_the_generator_keeps_away_from_listed_shapes():
    def shapes(ground):
        return [generate(THEMES["views"], ground, Random(seed), Counter())[1].shape for seed in range(20)]

    assert any("in-place" in shape for shape in shapes(Ground(SUBJECT)))
    assert not any("in-place" in shape for shape in shapes(Ground(SUBJECT, bugs=paddle_bugs())))


def test_an_op_joins_in_by_its_declaration_alone(monkeypatch):
    new = Op("cube", lambda x: x * x * x, unary())
    monkeypatch.setitem(catalogue_calls.catalogue(), "cube", new)
    monkeypatch.setattr(catalogue_calls, "chainable", lambda dtype, mode: [new])
    programs = [generate(THEMES["catalogue"], Ground(SUBJECT), Random(seed), Counter())[0] for seed in range(8)]
    assert any("paddle.cube(v" in program.body for program in programs)


def test_the_shrinker_leaves_only_what_the_fault_needs():
    body = "v1 = x0.sin() + x0\nv2 = F.relu(v1[::-1])\nv3 = v2.tanh() * v1\nv9 = v3 if v1.sum() > 0 else v2"
    start = program(body)
    small, truth = shrink(start, truth_of(start, Arithmetic()), Arithmetic(), lambda _, truth: "tanh" in truth.shape)
    assert (truth.shape, small.body.count("\n")) == ({"tanh"}, 0)
