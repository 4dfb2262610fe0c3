import pytest

from parity.plugin.markers import may_select, named
from parity.vocabulary import BACKENDS


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("", []),
        ("npu and train", ["npu", "train"]),
        ("not ipu", []),
        ("not (ipu or gpu) and sim", ["sim"]),
        ("not (op and not gpu)", ["gpu"]),
        ("not not ipu", ["ipu"]),
    ],
)
def test_a_negated_marker_names_nothing(expression, names):
    assert named(expression) == names


@pytest.mark.parametrize(
    ("expression", "backends"),
    [("npu and train", ["npu"]), ("cpu or ipu", ["cpu", "ipu"]), ("op and not sim", BACKENDS[:-1]), ("", BACKENDS)],
)
def test_only_backends_that_can_match_are_started(expression, backends):
    assert [name for name in BACKENDS if may_select(expression, name, BACKENDS)] == list(backends)
