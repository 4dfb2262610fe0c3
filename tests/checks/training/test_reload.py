from dataclasses import replace

import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.backends.sim.backend import sim
from parity.cases.training import shipped
from parity.cases.training_code import pack
from parity.cases.workloads.resume import OPTIMIZERS, PLAIN, SCHEDULERS, STATE
from parity.checks.training.job import prepare
from parity.errors import ParityError
from parity.settings import Settings

LOOP = "parity.worker.training.loop:train"


def test_every_optimizer_and_scheduler_that_paddle_exports_is_listed():
    import paddle

    assert set(paddle.optimizer.__all__) <= {"Optimizer", *OPTIMIZERS}
    assert set(paddle.optimizer.lr.__all__) <= {"LRScheduler", *SCHEDULERS}


def test_a_scheduler_that_forgets_its_place_is_found(train_on, shipped_workload):
    result = train_on(shipped_workload("scheduler", "CosineAnnealingWarmRestarts"), backend="cpu")
    assert [(mismatch.tensor, mismatch.step) for mismatch in result.mismatches] == [("rate/0", 4)]
    assert result.mismatches[0].note == "it is 0.0853553, not 0.1"


def test_state_that_a_second_save_would_lose_is_found(train_on, shipped_workload):
    def like_paddle_2_6(parameters):
        import paddle

        optimizer = paddle.optimizer.Adam(0.01, parameters=parameters)
        state_dict = optimizer.state_dict
        optimizer.state_dict = lambda: state_dict() if optimizer._accumulators else {}
        return optimizer

    workload = replace(shipped_workload("optimizer", "Adam"), optimizer=pack(like_paddle_2_6, "optimizer", True))
    result = train_on(workload, backend="cpu")
    assert result.mismatches[0].tensor == "optimizer0.pdopt/linear_0.w_0_moment1_0"


def test_a_lost_random_state_is_found(train_on):
    def model():
        import paddle

        if paddle.get_device() != "cpu":  # the reference's process outlives this test
            paddle.set_rng_state = lambda state: None
        return paddle.nn.Sequential(paddle.nn.Linear(6, 8), paddle.nn.Dropout(0.5), paddle.nn.Linear(8, 3))

    result = train_on(replace(PLAIN, model=pack(model, "model", True)))
    assert [mismatch.tensor for mismatch in result.mismatches] == ["random state"]


@pytest.mark.parametrize("side", ["saver", "loader"])
def test_a_checkpoint_crosses_between_the_device_and_the_cpu(train_on, side):
    assert train_on(STATE, **{side: cpu(Settings())}).verdict == "pass"
    result = train_on(STATE, "batch_norm:scale,factor=1.005", **{side: cpu(Settings())})
    assert (result.verdict, result.mismatches[0].step) == ("fail", 3 if side == "saver" else 0)


def test_an_exported_program_is_judged(train_on, shipped_workload):
    assert train_on(shipped_workload("jit")).verdict == "pass"
    result = train_on(shipped_workload("jit"), loader=sim(faults="tanh:scale,factor=1.005"))
    assert (result.verdict, result.mismatches[0].step) == ("fail", 3)


def truncate(file):
    file.write_bytes(file.read_bytes()[:100])


@pytest.mark.parametrize(
    ("damage", "change", "message"),
    [
        (lambda folder: truncate(folder / "model.pdparams"), {}, "model.pdparams is truncated or damaged"),
        (lambda folder: (folder / "optimizer0.pdopt").unlink(), {}, "optimizer0.pdopt is missing"),
        (lambda folder: None, {"model": STATE.model}, "does not match the model: it lacks 1.weight"),
        (lambda folder: None, {"optimizer": shipped("common:optimizer", kind="Momentum")}, "not match the optimizer"),
    ],
)
def test_a_bad_checkpoint_gets_a_clear_error(pool, tmp_path, damage, change, message):
    target = Target(cpu(Settings()), "eager", "float32")
    with pool.case(), pool.fresh(target.backend) as worker:
        list(worker.stream(LOOP, job=prepare(PLAIN, target, pool), start=0, stop=1, save=str(tmp_path)))
        damage(tmp_path)
        job = prepare(replace(PLAIN, **change), target, pool)
        with pytest.raises(ParityError, match=message):
            list(worker.stream(LOOP, job=job, start=1, stop=2, load=str(tmp_path)))
