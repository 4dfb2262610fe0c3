from dataclasses import replace

import numpy as np
import pytest

from parity.backends.base import Target
from parity.backends.ipu import ipu
from parity.cases.training import shipped
from parity.cases.workloads.conv_softmax import CONV_SOFTMAX
from parity.cases.workloads.resnet import resnet
from parity.checks.base import execute
from parity.checks.training.check import TrainingCheck
from parity.checks.training.job import prepare
from parity.errors import UsageError
from parity.settings import Settings

SHORT = replace(CONV_SOFTMAX, steps=6, resume_at=3)


@pytest.fixture
def train(pool, simulated):
    def train(mode, precision="float32", faults=None, workload=SHORT, backend=None):
        target = Target(backend or simulated(faults), mode, precision)
        return execute(TrainingCheck(kind="train", name=workload.name, target=target, workload=workload), pool)

    return train


@pytest.fixture
def job(pool, simulated):
    def job(mode="to_static", precision="float32", workload=SHORT, **options):
        with pool.case():
            return prepare(replace(workload, options={"ipu": options}), Target(simulated(), mode, precision), pool)

    return job


@pytest.mark.parametrize("mode", ["to_static", "static"])
def test_it_trains_in_float16_and_says_what_it_could_not_see(train, mode):
    result = train(mode, "float16")
    assert (result.verdict.value, result.simulated) == ("pass", True), result.message
    assert result.placement.device["conv2d"] == result.placement.device["identity_loss"] == ["float16"]
    assert result.details["gradients"] == "inferred"
    assert any("static mode tests the optimizer's resume" in note for note in result.notes) == (mode == "to_static")


def test_batch_norm_a_schedule_and_evaluation_survive_recompiling(train):
    result = train("static", "float16", workload=resnet(4))
    assert result.verdict.value == "pass", result.message
    assert len(result.details["metrics"]) == 2


@pytest.mark.parametrize(
    ("mode", "fault", "tensor"),
    [
        ("to_static", "conv2d_grad:scale,factor=2,output=filter_grad", "grad/conv.weight"),
        ("static", "conv2d:scale,factor=1.01", "grad/conv.weight"),
        ("static", "adam:attribute,name=epsilon,value=1e-4", "param/conv.weight"),
        ("static", "adam:attribute,name=beta2,value=0.99", "moment2/conv.weight"),
    ],
)
def test_a_planted_fault_fails_it_though_no_gradient_is_shown(train, mode, fault, tensor):
    result = train(mode, faults=fault)
    assert result.verdict.value == "fail"
    assert tensor in {mismatch.tensor for mismatch in result.mismatches}


def test_a_kernel_that_raises_inside_the_session_fails_the_run(train):
    result = train("to_static", faults="softmax:raise")
    assert result.verdict.value == "fail"
    assert "softmax" in result.message


def test_the_patch_is_released_even_when_compilation_fails(script, job):
    nesterov = shipped("common:optimizer", kind="Momentum", use_nesterov=True)
    seen = script("patches_around", job=job(workload=replace(SHORT, optimizer=nesterov)))
    assert (seen["during"], seen["after"]) == (True, False)
    assert seen["raised"].startswith("Unsupported")
    assert "nesterov" in seen["raised"]


def test_options_reach_the_native_strategy(script, job):
    asked = {"micro_batch": 8, "num_ipus": 2, "pipelining": True, "half_partials": True}
    options = script("native_options", job=job("to_static", "float16", **asked))["options"]
    expected_options = {"micro_batch_size": 8, "accumulation_factor": 4, "num_ipus": 2, "partials_type_matmuls": "half"}
    expected_options |= dict.fromkeys(
        ["enable_fp16", "enable_pipelining", "enable_manual_shard", "need_avg_shard"], True
    )
    assert {name: options[name] for name in expected_options} == expected_options


def test_stochastic_rounding_moves_some_weights_by_one_step(script, job):
    nearest, stochastic = (
        script("native_options", job=job("static", "float16", stochastic_rounding=on))["state"]["param/conv.weight"]
        for on in (False, True)
    )
    assert nearest.dtype == np.float16
    assert np.abs(nearest.view(np.int16) - stochastic.view(np.int16)).max() == 1


@pytest.mark.parametrize("mode", ["to_static", "static"])
def test_micro_batches_with_batch_norm_match_the_reference(train, mode):
    workload = replace(resnet(2), resume_at=None, options={"ipu": {"micro_batch": 4}})
    result = train(mode, workload=workload)
    assert result.verdict.value == "pass", result.message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatch": 4}, "Did you mean 'micro_batch'"),
        ({"micro_batch": 5}, "must divide"),
        ({"num_ipus": 0}, "at least 1"),
        ({"pipelining": "yes"}, "True or False"),
        ({"pipelining": True, "num_ipus": 2}, "there are 2 and 1"),
    ],
)
def test_a_bad_option_is_a_usage_error(job, options, message):
    with pytest.raises(UsageError, match=message):
        job(**options)


def test_the_real_backend_runs_on_a_paddle_whose_core_is_an_ipu_build(train, simulated, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import paddle\nfrom parity.worker.ipu.simulated.core import install\n"
        f"install(paddle.CustomPlace({simulated().device!r}, 0))\n"
    )
    backend = replace(ipu(Settings()), env={**simulated().env, "PYTHONPATH": str(tmp_path)}, forkable=True)
    result = train("static", backend=backend)
    assert (result.verdict.value, result.device, result.simulated) == ("pass", "ipu", False), result.message


@pytest.mark.parametrize(("value", "emulated"), [("1", True), ("true", True), ("0", False), ("", False)])
def test_poplars_emulator_is_labelled_simulated(monkeypatch, value, emulated):
    monkeypatch.setenv("POPLAR_IPUMODEL", value)
    assert ipu(Settings()).simulated is emulated
