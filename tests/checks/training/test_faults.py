"""Planted faults fail, by the tensor that they spoil, and the honest device passes."""

from dataclasses import replace

import pytest

from parity.backends.sim.backend import sim
from parity.cases.training_code import pack
from parity.cases.workloads.conv_softmax import CONV_SOFTMAX
from parity.cases.workloads.resume import PLAIN
from parity.judge.training.rounding import Tolerance

SHORT = replace(CONV_SOFTMAX, steps=12, resume_at=6)


def forgetful_adam(parameters):
    import paddle

    optimizer = paddle.optimizer.Adam(0.01, parameters=parameters)
    optimizer.set_state_dict = lambda state: None
    return optimizer


def wrong(result):
    assert result.verdict == "fail", result.describe()
    return {mismatch.tensor for mismatch in result.mismatches}


@pytest.mark.parametrize(
    ("faults", "tensor"),
    [
        ("conv2d_grad:scale,factor=2,output=filter_grad", "grad/conv.weight"),
        ("conv2d_grad:scale,factor=32,output=filter_grad", "grad/conv.weight"),
        ("adam:attribute,name=epsilon,value=1e-4", "param/conv.weight"),
        ("adam:attribute,name=beta2,value=0.99", "moment2/conv.weight"),
        ("conv2d:scale,factor=1.01", "loss"),
        ("softmax:scale,factor=1.005", "loss"),
    ],
)
@pytest.mark.slow
def test_a_fault_that_paddles_rule_misses_fails_at_the_first_step(train_on, faults, tensor):
    result = train_on(CONV_SOFTMAX, faults)
    assert tensor in wrong(result)
    assert result.mismatches[0].step == 0
    assert result.details["paddle_rule"]["passed"]


def test_optimizer_state_lost_at_the_reload_is_named(train_on):
    result = train_on(replace(CONV_SOFTMAX, optimizer=pack(forgetful_adam, "optimizer", True)))
    assert "moment1/conv.weight" in wrong(result)
    assert (result.mismatches[0].step, result.mismatches[0].note) == (100, "it was lost at the reload")
    assert result.details["paddle_rule"]["passed"]


def test_no_update_after_the_reload_fails(train_on):
    result = train_on(CONV_SOFTMAX, loader=sim(faults="adam:no_update"))
    assert "param/conv.weight" in wrong(result)
    assert result.mismatches[0].step == 100
    assert result.details["paddle_rule"]["passed"]


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16", "O1", "O2", "O1-bfloat16", "O2-bfloat16"])
def test_the_honest_device_passes_and_a_doubled_gradient_does_not(train_on, precision):
    result = train_on(SHORT, precision=precision)
    assert result.verdict == "pass", result.describe()
    curves = result.details["curves"]
    assert len(curves["device"]) == 12
    assert ((curves["low"] <= curves["device"]) & (curves["device"] <= curves["high"])).all()
    assert result.details["timing"]["samples_per_second"] > 0
    doubled = train_on(replace(SHORT, resume_at=None), "conv2d_grad:scale,factor=2", precision=precision)
    assert "grad/conv.weight" in wrong(doubled)


@pytest.mark.parametrize(
    ("name", "variant", "faults", "mode", "precision", "tensor"),
    [
        ("lenet", "", "pool2d_grad:scale,factor=1.005", "eager", "float32", "grad/features.0.weight"),
        ("recognition", "", "sgd:scale,factor=1.0001", "eager", "O1", "param/centres"),
        ("recognition", "multi_label", "gelu_grad:scale,factor=1.005", "eager", "float32", "grad/trunk.0.weight"),
        ("sentiment", "conv", "embedding_grad:scale,factor=1.005", "to_static", "float32", "grad/embedding.weight"),
        ("sentiment", "lstm", "rnn:scale,factor=1.005", "eager", "float32", "grad/head.weight"),
        ("transformer", "", "adamw:attribute,name=coeff,value=0", "eager", "O2-bfloat16", "master/head.weight"),
        ("transformer", "dropout", "dropout_grad:scale,factor=1.005", "eager", "float32", "grad/mix.weight"),
    ],
)
def test_each_workload_fails_on_a_fault(train_on, shipped_workload, name, variant, faults, mode, precision, tensor):
    workload = replace(shipped_workload(name, variant), steps=2, resume_at=None)
    assert tensor in wrong(train_on(workload, faults, mode, precision))


def test_a_fault_in_one_late_call_is_found_at_its_step(train_on):
    result = train_on(replace(CONV_SOFTMAX, steps=30, resume_at=None), "softmax_grad:scale,factor=1.005,after=23")
    assert (result.verdict, result.mismatches[0].step) == ("fail", 23)


def test_a_fault_that_shows_only_in_evaluation_fails(train_on, shipped_workload):
    workload = replace(shipped_workload("lenet"), steps=2, resume_at=None)
    assert "held-out/output" in wrong(train_on(workload, "relu:scale,factor=1.005,after=4"))


def test_a_forced_overflow_skips_steps_and_shrinks_the_scale(train_on, shipped_workload):
    result = train_on(shipped_workload("recognition", "overflow"), precision="O2")
    assert result.verdict == "pass", result.describe()
    assert result.details["skipped_steps"] == [0, 1, 2, 3]
    assert result.details["series"]["scaler/scale"][:4] == [2**24, 2**18, 2**18, 2**12]


def test_an_overflow_that_the_model_cannot_have_caused_fails(train_on):
    result = train_on(SHORT, "conv2d_grad:scale,factor=1e9", precision="O1")
    assert "grad/conv.weight" in wrong(result)


def test_a_fixed_rule_replaces_the_budgets(train_on):
    faults = "conv2d_grad:scale,factor=1.005"
    assert train_on(SHORT, faults, tolerance=Tolerance(rtol=0.05, atol=1e-3)).verdict == "pass"
    assert train_on(SHORT, faults, tolerance=Tolerance(rtol=1e-4, atol=0)).verdict == "fail"
    assert train_on(SHORT, faults, tolerance=Tolerance(rtol=0, atol=100)).verdict == "inconclusive"


@pytest.mark.parametrize("kind", ["SGD", "Momentum", "Adam"])
def test_hidden_gradients_are_inferred(train_on, shipped_workload, kind):
    blind = replace(shipped_workload("optimizer", kind), options={"hide_gradients": True}, resume_at=None)
    result = train_on(blind)
    assert (result.verdict, result.details["gradients"]) == ("pass", "inferred")
    assert "grad/0.weight" in wrong(train_on(blind, "tanh_grad:scale,factor=1.005"))


def test_a_run_that_left_the_device_is_no_pass(train_on):
    kernels = "matmul,matmul_grad,add,add_grad,tanh,tanh_grad,mean,mean_grad,mean_all,mean_all_grad"
    kernels += ",cross_entropy_with_softmax,cross_entropy_with_softmax_grad"
    result = train_on(replace(PLAIN, resume_at=None), backend=sim(without=kernels))
    assert result.verdict == "fallback", result.describe()


def test_amp_that_computes_in_float32_is_no_pass(train_on):
    listed = {"auto_cast": {"custom_black_list": ["matmul_v2", "elementwise_add", "linear_v2"]}}
    assert train_on(replace(PLAIN, options=listed), precision="O1").verdict == "unsupported"
    assert train_on(PLAIN, precision="O1", backend="cpu").verdict == "unsupported"
    assert train_on(PLAIN, precision="O1-bfloat16", backend="cpu").verdict == "unsupported"
