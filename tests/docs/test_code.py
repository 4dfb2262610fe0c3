"""The Python and the data files that the pages show."""

import numpy as np
import pytest

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases import declare
from parity.cases.layers import layer
from parity.cases.ops.activations import softmax
from parity.checks.base import execute
from parity.checks.layers import check_of
from parity.checks.ops.plan import checks
from parity.known.entries import load
from parity.report.document import Report
from parity.settings import Settings

MODELS = """
import numpy as np
import paddle

batches = [tuple(np.random.default_rng(0).normal(size=(2, 12, 6)).astype("float32"))]

def MyBlock():
    return paddle.nn.Sequential(paddle.nn.Linear(6, 6), paddle.nn.ReLU(), paddle.nn.Linear(6, 6))

def mse(output, label):
    return ((output - label) * (output - label)).mean()

MyModel, loss = MyBlock, mse
"""


@pytest.fixture
def code(blocks):
    def find(page, start, language="python"):
        (found,) = [block for kind, block in blocks(page) if kind == language and start in block]
        return found

    return find


@pytest.mark.parametrize(
    ("page", "selection"),
    [
        ("README.md", "-m sim --parity-mode=eager"),
        pytest.param("docs/models/training.md", "-m cpu --parity-mode=to_static", marks=pytest.mark.slow),
        pytest.param("docs/models/inference.md", "-m sim", marks=pytest.mark.slow),
        ("docs/kernels/ops.md", "-m sim --parity-mode=eager"),
        pytest.param("docs/vendor/ipu.md", "-m ipu --parity-mode=static --parity-simulate", marks=pytest.mark.slow),
    ],
)
def test_a_users_test_passes(page, selection, project, code):
    project.write("test_mine.py", MODELS + code(page, "def test_"))
    done = project.pytest(*selection.split(), "--parity-dtype=fp32", "--parity-report=report")
    assert {result["verdict"] for result in project.results()} == {"pass"}, done.stdout


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/kernels/ops.md"])
def test_the_declarations_of_ops_pass(page, code, pool):
    declared = []
    names = {**vars(declare), "np": np, "softmax": softmax}
    exec(code(page, 'op("log'), {**names, "op": lambda *args, **kwargs: declared.append(declare.Op(*args, **kwargs))})
    planned = [check for op in declared for check in checks(op, Target(sim(), "eager", "float32"))]
    assert {execute(check, pool).verdict for check in planned} - {"inherited", "fallback"} == {"pass"}


def test_the_declaration_of_a_layer_passes(code, pool):
    declared = eval(code("docs/reference/layers.md", "layer("), {"layer": layer})
    assert execute(check_of(declared, "train", Target(sim(), "eager", "float32")), pool).verdict == "pass"


def test_the_new_backend_is_one(code):
    exec(code("CONTRIBUTING.md", "def mlu"), names := {})
    assert (names["mlu"](Settings()).name, *names["mlu"](Settings()).env) == ("mlu", "SOME_DETERMINISM_SWITCH")


def test_a_program_can_go_through_the_faulty_kernels(code):
    exec(code("docs/reference/selftest.md", "faulty_kernels"), names := {})
    assert names["fault"].kernel in names["fault"].spec


def test_the_data_files_open(code, project):
    project.write("known.toml", code("docs/vendor/known-failures.md", "softmax", "toml"))
    assert load(project.path / "known.toml")[0].patterns["name"] == ("softmax",)
    project.write("report.json", code("docs/reference/reports.md", "format", "json"))
    assert Report.load(project.path).finished
    project.write("pytest.ini", code("docs/vendor/arithmetic.md", "parity_arithmetic", "ini"))
    project.write("calls.txt", code("docs/kernels/call-lists.md", "paddle.concat", "text"))
    done = project.parity("run", "-m", "sim", "--parity-cases=calls.txt", "--parity-report=report")
    assert {result["verdict"] for result in project.results()} == {"pass"}, done.stdout
    assert {result["details"]["arithmetic"] for result in project.results()} == {"flush_to_zero"}
