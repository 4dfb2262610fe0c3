"""A fault that is Paddle's own is traced to the line of a user's model."""

from pathlib import Path

import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.checks.training.check import TrainingCheck
from parity.checks.training.named_model import workload_of
from parity.result import Verdict
from parity.session import Session
from parity.settings import Settings

MODELS = Path(__file__).with_name("models.py")


def checked(name, mode, pool):
    workload, target = workload_of(pool, f"{MODELS}:{name}", ["8,4"], 2), Target(cpu(Settings()), mode, "float32")
    return Session(pool).run(TrainingCheck(kind="train", name=name, target=target, workload=workload, users_own=True))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("Branch", "to_static"),
        ("Decorated", "eager"),
        ("View", "eager"),
        ("IntoZeros", "eager"),
        ("Faint", "eager"),
        ("Inheriting", "to_static"),
    ],
)
def test_a_model_fails_at_the_line_that_paddle_gets_wrong(name, mode, pool):
    (line,) = [i for i, text in enumerate(MODELS.read_text().splitlines(), 1) if name in text.partition("#")[2].split()]
    result = checked(name, mode, pool)
    assert (result.verdict, result.details["file"], result.details["line"]) == (Verdict.FAIL, str(MODELS), line)
    assert f"models.py:{line}" in result.cause and result.details["rewrite"] in result.describe()


@pytest.mark.parametrize(
    ("name", "mode"), [("Rewritten", "to_static"), ("Rewritten", "sot"), ("ByDesign", "eager"), ("Rotating", "eager")]
)
def test_a_right_model_passes_with_nothing_left_unchecked(name, mode, pool):
    result = checked(name, mode, pool)
    assert (result.verdict, result.notes[1:]) == (Verdict.PASS, []), result.describe()


def test_a_model_that_lies_on_kinks_passes_and_says_so(pool):
    result = checked("OnKinks", "eager", pool)
    assert result.verdict is Verdict.PASS and any("lies on a kink" in note for note in result.notes), result.describe()
