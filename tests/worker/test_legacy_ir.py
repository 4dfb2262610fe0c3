from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.ops import catalogue
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck


def test_eager_ops_still_work_in_a_process_that_has_built_a_legacy_program(pool):
    """Real hardware keeps one process for both, and Paddle counts an eager tensor as a legacy `Variable`."""
    backend = sim(faults="")
    pool.worker(backend).call("parity.worker.legacy_ir:restore_builders")
    check = OpCheck(name="tanh", op=catalogue()["tanh"], target=Target(backend, "eager", "float32"))
    assert execute(check, pool).verdict == "pass"
