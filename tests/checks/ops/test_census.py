"""The catalogue's accounts balance, and the pages that are generated from them are current."""

import runpy
from pathlib import Path

import pytest

from parity.backends.cpu import REFERENCE
from parity.cases.ops import catalogue
from parity.cases.scope import unchecked, vendor_kernels
from parity.checks.ops import census as module
from parity.checks.ops.census import take_census
from parity.checks.ops.plan import selected
from parity.errors import Unavailable, UsageError

DOCS = Path(__file__).parents[3] / "docs"
STALE = "run `python docs/generate.py`"


@pytest.fixture(scope="module")
def census(pool):
    if not pool.facts(REFERENCE).paddle_version.startswith("3.3."):
        pytest.skip("the accounts are kept for Paddle 3.3")
    try:
        return take_census(pool)
    except Unavailable as reason:
        pytest.skip(f"the kernels that the CPU lacks are counted on sim: {reason}")


@pytest.fixture(scope="module")
def pages():
    return runpy.run_path(str(DOCS / "generate.py"))


def test_every_public_function_is_checked_or_listed_with_a_reason(census):
    assert census.forgotten == []
    assert all(entry.reason and (entry.apis or entry.kernels) for entry in unchecked())


def test_enough_are_checked_and_independently_defined(census):
    assert len(census.checked) >= 350
    assert len(census.defined) >= 300


def test_the_vendors_kernels_are_launched_or_listed_with_a_reason(census):
    vendors = vendor_kernels()
    assert len(vendors & census.launched) >= 0.9 * len(vendors)
    assert vendors - census.launched == {kernel for entry in unchecked() for kernel in entry.kernels}


def test_nothing_is_listed_that_is_checked_or_that_does_not_exist(census, pool):
    functions = pool.reference().call("parity.worker.ops.public:functions")
    excused = {path for paths in functions if paths[0] in census.listed for path in paths}
    assert {api for entry in unchecked() for api in entry.apis} <= excused


def test_an_op_that_is_left_out_is_missed(pool, monkeypatch):
    monkeypatch.setattr(module, "catalogue", lambda: {"tanh": catalogue()["tanh"]})
    census = take_census(pool)
    assert census.checked == ["tanh"] and "tanh_" in census.in_place and "sin" in census.forgotten
    assert {"tanh", "tanh_grad"} <= census.launched and "sin" not in census.launched


def test_the_other_modules_are_counted_and_a_kernel_that_the_cpu_lacks_too(census):
    assert {"fft.rfft", "distribution.Normal", "sparse.add", "nn.functional.flashmask_attention"} <= {*census.checked}
    assert "sparse.mv" in census.listed  # it is declared, but nothing here can run it


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("fused_multi_transformer", "'fused_multi_transformer' has no op check. It is a whole transformer block"),
        ("paddle.vision.ops.decode_jpeg", "decodes an image file"),
        ("distribution.Multinomial", "Python formula"),
        ("detach_", "It drives autograd"),
        ("fused_multi_transformers", "unknown op"),
    ],
)
def test_a_name_that_is_left_out_is_answered_with_its_reason(name, answer):
    with pytest.raises(UsageError, match=answer):
        selected([name])


def test_a_sparse_op_or_a_distribution_is_not_selected_by_the_name_of_another_op():
    assert not [op for op in selected(["softmax", "add", "uniform"]) if op.name.startswith(("sparse", "distribution"))]
    assert [op.name for op in selected(["sparse.softmax"])] == ["sparse.softmax.coo", "sparse.softmax.csr"]


def test_the_catalogue_page_is_current(census, pages):
    assert (DOCS / "reference/catalogue.md").read_text(encoding="utf-8") == pages["catalogue_page"](census), STALE


def test_the_page_of_paddles_bugs_is_current(pages):
    assert (DOCS / "reference/paddle-bugs.md").read_text(encoding="utf-8") == pages["bugs_page"](), STALE
