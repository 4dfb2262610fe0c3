"""The call that has worked, and by which a poisoned process is told from a sound one."""

import pytest

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.calls.answers import is_poisoned
from parity.cases.ops import catalogue
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck


@pytest.fixture
def worker(pool):
    worker = pool.worker(Target(sim(), "eager", "float32"))
    before, worker.canary = worker.canary, None
    yield worker
    worker.canary = before


def check(pool, name, dtype):
    execute(OpCheck(name=name, op=catalogue()[name], target=Target(sim(), "eager", dtype)), pool)


def test_an_op_with_many_right_answers_is_no_canary(pool, worker):
    check(pool, "sample_neighbors", "int64")
    assert worker.canary is None


def test_a_canary_that_differs_in_a_new_process_too_is_given_up(pool, worker):
    check(pool, "tanh", "float32")
    request, values = worker.canary
    worker.canary = request, [-value for value in values]
    assert not is_poisoned(worker)
    assert worker.canary is None
