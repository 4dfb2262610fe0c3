"""The suite runs these workloads on an honest device; here each meets a fault in a kernel that is its own."""

from dataclasses import replace

import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.backends.sim.backend import sim
from parity.cases.workloads import catalogue
from parity.checks.base import execute
from parity.checks.training.check import TrainingCheck
from parity.errors import UsageError
from parity.settings import Settings

WORKLOADS = {
    "-".join(filter(None, [check.workload.name, check.variant])): check.workload for check in catalogue(Settings())
}

DRIFTING = """
import paddle

def optimizer(parameters):
    return paddle.optimizer.Adam(0.001 * (1 + paddle.distributed.get_rank()), parameters=parameters)
"""


def train(pool, workload, backend, mode):
    target = Target(backend, mode, "float32")
    return execute(TrainingCheck(kind="train", name=workload.name, target=target, workload=workload), pool)


@pytest.mark.parametrize(
    ("name", "mode", "fault", "tensor"),
    [
        ("resnet", "static", "batch_norm:attribute,name=momentum,value=0.89", "buffer/stem.1._mean"),
        ("resnet", "static", "momentum:attribute,name=regularization_coeff,value=0", "velocity/stem.0.weight"),
        ("losses-label_smoothing", "static", "label_smooth:attribute,name=epsilon,value=0.1", "loss"),
        ("losses-mixup", "static", "multiply:scale,factor=1.01", "loss"),
        ("losses-distillation", "static", "softmax_grad:scale,factor=1.01", "grad/student.heads.0.weight"),
        ("losses-three_heads", "static", "pool2d_grad:scale,factor=1.01", "grad/stem.0.weight"),
        ("ngram", "static", "embedding_grad:scale,factor=1.01", "grad/embedding.weight"),
        ("data_parallel", "eager", "conv2d_grad:scale,factor=1.01,output=filter_grad", "grad/features.0.weight"),
    ],
)
def test_a_planted_fault_fails_it(pool, name, mode, fault, tensor):
    result = train(pool, WORKLOADS[name], sim(faults=fault), mode)
    assert result.verdict.value == "fail"
    assert tensor in {mismatch.tensor for mismatch in result.mismatches}, result.message


def test_ranks_whose_weights_drift_apart_fail(pool, tmp_path):
    (tmp_path / "drifting.py").write_text(DRIFTING)
    optimizer = {"file": str(tmp_path / "drifting.py"), "name": "optimizer"}
    result = train(pool, replace(WORKLOADS["data_parallel"], optimizer=optimizer), cpu(Settings()), "eager")
    assert result.verdict.value == "fail"
    assert "rank 1 holds another value than rank 0" in result.message


def test_a_batch_must_divide_among_the_ranks(pool):
    with pytest.raises(UsageError, match="among 3 ranks"):
        train(pool, replace(WORKLOADS["data_parallel"], options={"ranks": 3}), cpu(Settings()), "eager")
