import subprocess
import sys

import pytest

from parity.backends.cpu import REFERENCE
from parity.checks.training.named_model import workload_of
from parity.cli import main
from parity.errors import UsageError
from parity.report.document import Report

MODEL = """
import numpy as np, paddle
from paddle import nn

def net():
    trunk = [nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.Tanh(), nn.AvgPool2D(2)]
    return nn.Sequential(*trunk, nn.Flatten(), nn.Dropout(0.1), nn.Linear(18, 4))

def build():
    random = np.random.default_rng(0)
    return net(), [(random.standard_normal((6, 1, 8, 8), "float32"), random.integers(4, size=6))], nn.CrossEntropyLoss()

def save(path):
    paddle.jit.save(net(), path, input_spec=[paddle.static.InputSpec([None, 1, 8, 8])])
"""


@pytest.fixture
def model(project):
    project.write("model.py", MODEL)
    return project.path / "model.py"


def test_a_faulty_kernel_is_named_and_its_reproducer_runs_on_its_own(project, model, monkeypatch, capsys):
    monkeypatch.setenv("PARITY_SIM_FAULTS", "tanh_grad:scale,factor=1.01")
    assert main(["check", f"{model}:build", "--device", "sim", "--steps=2", "--report", str(project.path)]) == 1
    assert "cause: a constant factor. It is 1.01" in capsys.readouterr().out
    (result,) = Report.load(project.path).results
    assert (result.kernel, result.diagnosis["layer"]) == ("tanh_grad", "2 (Tanh)")
    command = [sys.executable, project.path / result.repro]
    faulty = subprocess.run(command, capture_output=True, text=True)
    assert (faulty.returncode, "got" in faulty.stdout, "want" in faulty.stdout) == (1, True, True)
    monkeypatch.delenv("PARITY_SIM_FAULTS")
    assert subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.slow
def test_a_saved_model_passes_on_an_honest_device_and_fails_on_a_faulty_one(pool, project, model, monkeypatch, capsys):
    saved = str(project.path / "saved")
    with pool.case(), pool.fresh(REFERENCE) as worker:
        code = {"file": str(model), "name": "save", "kwargs": {"path": saved}, "call": True}
        worker.call("parity.worker.code:load", code=code)
    assert main(["check", saved, "--steps=2", "--dtype=fp32,fp16"]) == 0
    assert "sim (simulated): 2 pass" in capsys.readouterr().out
    monkeypatch.setenv("PARITY_SIM_FAULTS", "pool2d:row")
    assert main(["check", f"{saved}.json", "--steps=1"]) == 1
    assert "kernel: pool2d\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("", [], "as in .*model.py:build"),
        (":net", [], "gives no inputs"),
        (":nope", [], "no attribute 'nope'"),
        (":net", ["8,a"], "SHAPE"),
        (".saved", [], "neither FILE.py:NAME nor a saved model"),
    ],
)
def test_a_bad_model_is_explained(pool, model, name, inputs, message):
    with pool.case(), pytest.raises(UsageError, match=message):
        workload_of(pool, f"{model}{name}", inputs, steps=1)
