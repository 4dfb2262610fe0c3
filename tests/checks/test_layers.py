from dataclasses import replace

import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.backends.sim import build
from parity.backends.sim.backend import sim
from parity.cases.layers import LAYERS
from parity.checks.base import execute
from parity.checks.layers import check_of, plan_layers
from parity.checks.selection import Selection
from parity.result import Verdict
from parity.settings import Settings

BY_NAME = {layer.api: layer for layer in LAYERS}


@pytest.fixture
def run(pool):
    def plant(faults):
        pool.worker(sim()).call("parity.worker.planting:plant", library=build.LIBRARY, faults=faults)

    def run(name, variant="train", faults="", precision="float32"):
        plant(faults)
        return execute(check_of(BY_NAME[name], variant, Target(sim(), "eager", precision)), pool)

    yield run
    plant("")


@pytest.mark.parametrize(
    ("name", "variant", "fault", "wrong", "right"),
    [
        ("Conv2D", "train", "conv2d:scale,factor=1.01", "output 0", "grad/weight"),
        ("Conv2D", "train", "conv2d_grad:scale,factor=1.01,output=filter_grad", "grad/weight", "output 0"),
        ("MaxPool2D", "eval", "pool2d_grad:scale,factor=1.01", "grad/input 0", "output 0"),
        ("BatchNorm2D", "train", "batch_norm:attribute,name=momentum,value=0.9", "buffer/_mean", "output 0"),
        ("BatchNorm1D", "eval", "batch_norm:attribute,name=epsilon,value=0.01", "output 0", "buffer/_mean"),
        ("Dropout", "train", "dropout_grad:scale,factor=1.01", "grad/input 0", "output 0"),
        ("LSTM", "eval", "rnn:scale,factor=1.01", "output 0", "grad/input 0"),
        ("TransformerEncoderLayer", "train", "softmax_grad:scale,factor=1.01", "grad/input 0", "output 0"),
    ],
)
def test_a_planted_fault_fails_in_the_tensor_that_it_spoils(run, name, variant, fault, wrong, right):
    assert run(name, variant).verdict is Verdict.PASS
    result = run(name, variant, fault)
    tensors = [mismatch.tensor for mismatch in result.mismatches]
    assert result.verdict is Verdict.FAIL
    assert wrong in tensors and right not in tensors


def test_half_precision_is_judged_and_proved(run):
    honest = run("LayerNorm", precision="float16")
    assert honest.verdict is Verdict.PASS and honest.placement.device["layer_norm"] == ["float16"]
    assert run("LayerNorm", faults="layer_norm:scale,factor=1.05", precision="float16").verdict is Verdict.FAIL


def test_the_kernels_around_a_layer_are_no_proof_that_it_ran(pool):
    backend = sim(without="gelu,gelu_grad")
    result = execute(check_of(BY_NAME["GELU"], "train", Target(backend, "eager", "float32")), pool)
    pool.worker(backend).close()
    assert result.verdict is Verdict.FALLBACK
    assert "multiply" in result.placement.device and "gelu" in result.message


@pytest.mark.parametrize("mode", ["to_static", "static"])
def test_a_layer_runs_as_a_graph(pool, mode):
    result = execute(check_of(BY_NAME["BatchNorm2D"], "train", Target(cpu(pool.settings), mode, "float32")), pool)
    assert result.verdict is Verdict.PASS, result.describe()


def test_quick_tries_every_layer_in_both_modes_and_full_every_target():
    selection = Selection(Settings(), [cpu(Settings())])
    quick = list(plan_layers(selection))
    assert len(LAYERS) >= 40
    assert sorted((check.name, check.variant) for check in quick) == sorted(
        (layer, y) for layer in BY_NAME for y in ("train", "eval")
    )
    full = plan_layers(replace(selection, settings=Settings(level="full")))
    assert {check.target.mode for check in full} == {"eager", "to_static", "static"}
