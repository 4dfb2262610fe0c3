import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.backends.sim.backend import sim
from parity.cases.ops import catalogue
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck


@pytest.fixture
def check(pool):
    """Run one op check: on sim with these faults, or on the CPU if there are none."""

    def run(op, faults=None, dtype="float32", mode="eager", variant="", pool=pool, backend=None, given=None):
        op = catalogue()[op] if isinstance(op, str) else op
        backend = backend or (cpu(pool.settings) if faults is None else sim(faults=faults))
        target = Target(backend, mode, dtype)
        try:
            return execute(OpCheck(name=op.name, op=op, target=target, variant=variant, given=given), pool)
        finally:
            if faults:
                pool.worker(backend).close()

    return run
