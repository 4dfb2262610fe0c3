"""The optimizers' definitions give hand-worked values, and these families fail on what they are there to catch."""

import numpy as np
import pytest

from parity.backends.base import Target
from parity.backends.sim import build
from parity.backends.sim.backend import sim
from parity.cases.ops import catalogue, dropout, optimizers, random
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck
from parity.judge.distributions import has_unit_variance, independent
from parity.judge.tracked import Tracked
from parity.result import Verdict

RANDOM = np.random.default_rng(0)


def test_momentum_rescales_the_gradient():
    new = optimizers.momentum(0.0, 1.0, 1.0, velocity=0.0, mu=0.9, nesterov=False, decay=0.0, rescale=0.25)
    assert new == {"param": -0.25, "velocity": 0.25}


def test_the_first_step_of_adamw_is_the_rate_times_its_ratio():
    state = {"first": 0.0, "second": 0.0, "beta1": 0.9, "beta2": 0.999, "beta1_pow": 0.9, "beta2_pow": 0.999}
    new = optimizers.adamw(1.0, 0.1, decay=0.0, ratio=0.5, grad=7.0, epsilon=0.0, shared_pow=False, **state)
    assert new["param"] == pytest.approx(0.95)


def test_draws_that_repeat_or_lean_on_their_neighbours_are_not_independent():
    draws = RANDOM.random(4096)
    assert independent(draws) and independent(draws < 0.2)
    assert not independent(np.tile(draws[:2048], 2))
    assert not independent(np.repeat(draws[:2048], 2))


def test_a_deviation_that_is_one_percent_off_shows():
    draws = RANDOM.standard_normal(1 << 19)
    assert has_unit_variance(draws) and not has_unit_variance(1.01 * draws)


def _broken(claims):
    return {name for name, claim in claims.items() if not isinstance(claim, tuple) and not np.all(claim)}


def test_dropout_at_another_rate_or_along_other_axes_is_caught():
    x = Tracked(np.ones((64, 64)))
    out = Tracked(2.0 * (RANDOM.random((64, 64)) < 0.5))
    assert not _broken(dropout.dropout(out, x, p=0.5))
    assert _broken(dropout.dropout(out, x, p=0.4)) == {"distribution"}
    assert "one decision for each" in _broken(dropout.dropout(out, x, p=0.5, axis=0))


def test_a_permutation_must_be_whole_and_shuffled():
    shuffled = RANDOM.permutation(4096)
    assert not _broken(random.permutation(shuffled, None))
    assert _broken(random.permutation(np.arange(4096), None)) == {"ascents", "mixing"}
    assert _broken(random.permutation(np.maximum(shuffled, 1), None)) == {"each once"}


@pytest.mark.parametrize(
    ("name", "dtype", "fault"),
    [
        ("rand", "float32", "uniform:scale,factor=1.01"),
        ("randn", "float32", "gaussian:scale,factor=1.01"),
        ("dropout", "float16", "dropout:scale,factor=1.01"),
        ("dropout.backward", "float32", "dropout_grad:scale,factor=1.01"),
        ("adam", "float32", "adam:attribute,name=epsilon,value=1e-6"),
        ("adam.master", "bfloat16", "adam:bias_correction"),
        ("sgd.master", "float16", "sgd:no_update"),
        ("check_finite_and_unscale.half", "float16", "check_finite_and_unscale:scale,factor=1.01"),
        ("update_loss_scaling", "float32", "update_loss_scaling:attribute,name=decr_ratio,value=0.5"),
    ],
)
def test_a_planted_fault_fails(pool, name, dtype, fault):
    check = OpCheck(name=name, op=catalogue()[name], target=Target(sim(), "eager", dtype))
    assert not execute(check, pool).verdict.failed
    worker = pool.worker(sim())
    worker.call("parity.worker.planting:plant", library=build.LIBRARY, faults=fault)
    try:
        assert execute(check, pool).verdict is Verdict.FAIL
    finally:
        worker.call("parity.worker.planting:plant", library=build.LIBRARY, faults="")
