from dataclasses import replace
from pathlib import Path

import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.backends.sim.backend import sim
from parity.cases.training import Data, Workload, batched, shipped
from parity.cases.workloads.resnet import resnet
from parity.checks.base import execute
from parity.checks.training.check import TrainingCheck
from parity.checks.training.job import prepare
from parity.errors import ParityError, UsageError
from parity.settings import Settings

LOOP = "parity.worker.training.loop:train"


def code(name):
    return {"file": str(Path(__file__).with_name("static_models.py")), "name": name}


SMALL = Workload(
    "small",
    model=code("Dropping"),
    loss=shipped("common:cross_entropy"),
    optimizer=shipped("common:optimizer", kind="Adam", learning_rate=0.01),
    data=lambda rng: Data(batched(8, rng.standard_normal((32, 6)), rng.integers(0, 3, (32, 1)))),
    steps=4,
    resume_at=2,
    scaler={"incr_every_n_steps": 3},
)


@pytest.fixture
def train(pool):
    def train(workload, precision="float32", backend=None):
        target = Target(backend or sim(), "static", precision)
        return execute(TrainingCheck(kind="train", name=workload.name, target=target, workload=workload), pool)

    return train


def fused(switch):
    return replace(resnet(2), resume_at=None, options={"build_strategy": {switch: True}})


def test_dropout_accumulation_clipping_and_two_schedules_are_judged_across_a_reload(train):
    result = train(replace(SMALL, optimizer=code("two_optimizers"), accumulate=2))
    assert result.verdict.value == "pass", result.message
    assert result.details["series"]["rate/0"] == pytest.approx([0.1, 0.05, 0.025, 0.0125])


@pytest.mark.parametrize(("precision", "dtype"), [("O1", "float16"), ("float16",) * 2, ("O2-bfloat16", "bfloat16")])
def test_half_precision_really_computes_in_it(train, precision, dtype):
    result = train(SMALL, precision)
    assert result.verdict.value == "pass", result.message
    assert result.placement.device["matmul"] == [dtype]


@pytest.mark.parametrize(("dynamic", "scales"), [(True, [1024, 1024, 2048, 2048]), (False, [1024] * 4)])
def test_the_loss_scale_follows_its_rule_across_a_reload(train, dynamic, scales):
    result = train(replace(SMALL, scaler={**SMALL.scaler, "use_dynamic_loss_scaling": dynamic}), "O2")
    assert result.verdict.value == "pass", result.message
    assert result.details["series"]["scaler/scale"] == scales


def test_an_overflow_skips_the_step_and_halves_the_scale(train):
    result = train(replace(SMALL, scaler={"init_loss_scaling": 2.0**20}, steps=8), "O1")
    assert result.verdict.value == "pass", result.message
    assert result.details["skipped_steps"][0] == 0
    assert result.details["series"]["scaler/scale"][0] == 2.0**19


def test_a_fusion_passes_with_proof_that_it_changed_the_graph(train):
    result = train(fused("fuse_elewise_add_act_ops"), backend=cpu(Settings()))
    assert result.verdict.value == "pass", result.message
    assert "fused_elemwise_add_activation" in result.placement.device
    assert "with 2 fused_elemwise_add_activation" in " ".join(result.notes)


def test_a_switch_that_changes_nothing_is_not_a_pass(train):
    result = train(fused("fuse_bn_act_ops"))
    assert result.verdict.value == "unsupported"
    assert "fuse_bn_act_ops changed nothing" in result.message


def test_a_mistyped_switch_is_a_usage_error(train):
    with pytest.raises(UsageError, match="Did you mean 'fuse_bn_act_ops'"):
        train(fused("fuse_bn_act"))


def test_a_model_that_cannot_be_traced_is_not_the_devices_fault(train):
    result = train(replace(SMALL, model=code("EagerOnly")))
    assert result.verdict.value == "unsupported"
    assert "cannot build this as a static program" in result.message


def test_a_truncated_checkpoint_gets_a_clear_error(pool, tmp_path):
    with pool.case():
        job = prepare(SMALL, Target(sim(), "static", "float32"), pool)
        with pool.fresh(sim()) as worker:
            list(worker.stream(LOOP, job=job, start=0, stop=1, save=str(tmp_path)))
        moments = tmp_path / "model.pdopt"
        moments.write_bytes(moments.read_bytes()[:100])
        with pool.fresh(sim()) as worker, pytest.raises(ParityError, match="checkpoint is damaged"):
            list(worker.stream(LOOP, job=job, start=1, stop=2, load=str(tmp_path)))
