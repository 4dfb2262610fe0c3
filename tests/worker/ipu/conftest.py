from pathlib import Path

import pytest

from parity.backends.ipu import ipu
from parity.backends.sim.backend import stand_in
from parity.settings import Settings


@pytest.fixture(scope="session")
def simulated():
    return lambda faults=None: stand_in(ipu(Settings()), faults=faults)


@pytest.fixture
def script(pool, simulated):
    def call(name, **arguments):
        with pool.case(), pool.fresh(simulated()) as worker:
            worker.call("site:addsitedir", sitedir=str(Path(__file__).parent))
            return worker.call(f"ipu_scripts:{name}", **arguments)

    return call
