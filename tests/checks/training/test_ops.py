"""A model that is too deep for a budget on the whole is decided by its ops."""

from dataclasses import replace

import numpy as np
import pytest

from parity.backends.sim.backend import sim
from parity.cases.training import Data, Workload, shipped
from parity.errors import UsageError

MODELS = """
import paddle
from paddle import nn

def deep():
    blocks = [layer for _ in range(8) for layer in (nn.Conv2D(8, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU())]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(8, 3))

class Fused(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        assert paddle.get_device() != "cpu", "only the device has this op"
        return super().forward(x).mean([1, 2])

class Unfused(Fused):
    def forward(self, x):
        return (x @ self.weight + self.bias).mean([1, 2])
"""


@pytest.fixture
def workload(project):
    project.write("models.py", MODELS)
    random = np.random.default_rng(0)
    data = Data([(random.standard_normal((3, 8, 4, 4), "float32"), random.integers(3, size=3))])

    def named(name):
        return {"file": str(project.path / "models.py"), "name": name, "path": []}

    def make(model, reference=None):
        loss = {"module": "paddle.nn.functional", "name": "cross_entropy"}
        optimizer = shipped("common:optimizer", kind="SGD", learning_rate=0.01)
        return Workload(
            model, named(model), loss, optimizer, lambda _: data, 1, reference=reference and named(reference)
        )

    return make


@pytest.mark.parametrize("mode", ["eager", "to_static"])
def test_it_passes_and_says_that_its_ops_decided(train_on, workload, mode):
    result = train_on(workload("deep"), mode=mode, precision="O2-bfloat16", brief=True)
    assert result.verdict == "pass", result.describe()
    assert any("so its ops did" in note for note in result.notes)


@pytest.mark.parametrize(
    ("mode", "fault"), [("eager", "conv2d:half_accumulator"), ("to_static", "batch_norm_grad:scale,factor=1.05")]
)
def test_a_fault_that_the_whole_would_let_through_fails(train_on, workload, mode, fault):
    result = train_on(workload("deep"), fault, mode, "O2-bfloat16", brief=True)
    assert result.verdict == "fail"
    assert {mismatch.kernel for mismatch in result.mismatches} == {fault.partition(":")[0]}


def test_what_stays_inconclusive_says_what_was_verified_and_what_to_try(train_on, workload):
    without_eager = replace(sim(), modes=("to_static",))
    result = train_on(workload("deep"), mode="to_static", precision="O2-bfloat16", backend=without_eager, brief=True)
    assert result.verdict == "inconclusive"
    assert result.notes[-2].startswith("verified: ") and "--parity-op" in result.notes[-1]


def test_a_reference_model_stands_in_for_one_that_only_the_device_can_run(train_on, workload):
    with pytest.raises(UsageError, match="even on the CPU"):
        train_on(workload("Fused"))
    honest = train_on(workload("Fused", "Unfused"))
    assert honest.verdict == "pass", honest.describe()
    assert train_on(workload("Fused", "Unfused"), "mean:scale,factor=1.01").verdict == "fail"
    with pytest.raises(UsageError, match="has no parameter"):
        train_on(workload("Fused", "deep"))
