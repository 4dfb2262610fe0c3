from dataclasses import replace

import pytest

from parity.backends.sim.backend import sim
from parity.cases.runtime import SMALL
from parity.checks.runtime.check import RuntimeCheck
from parity.checks.selection import Selection
from parity.report.findings import findings
from parity.runner.cards import further_cards
from parity.runner.pool import WorkerPool
from parity.session import Session
from parity.settings import Settings


@pytest.fixture(scope="package")
def smoke_pool():
    with WorkerPool(Settings(level="smoke", timeout=60)) as pool:
        yield pool


@pytest.fixture
def run(smoke_pool):
    """Runs the checks of some plans on a sim with these faults. Returns their results, and the findings' titles."""

    def run(*plans, faults="", largest=SMALL, only=lambda check: True, schedule=0, devices="2", **switches):
        backend, session = sim(faults=faults, devices=devices, **switches), Session(smoke_pool)
        honest = smoke_pool.facts(sim(devices=devices, **switches))
        backend = replace(backend, late_env={**backend.late_env, "PARITY_SIM_SCHEDULE": str(schedule)})
        smoke_pool._facts[backend] = honest
        cards = {backend: further_cards(smoke_pool, backend)}
        selection = Selection(smoke_pool.settings, [backend], {backend: honest.kernels}, cards)
        checks = [check for plan in plans for check in plan(selection) if only(check)]
        checks = [replace(check, largest=largest) if isinstance(check, RuntimeCheck) else check for check in checks]
        try:
            results = [session.run(check) for check in checks]
        finally:
            smoke_pool.turn_to(backend, keeps_ranks=False)
            smoke_pool.worker(backend).close()
            smoke_pool.hanging.clear()
        return results, [finding.title.removesuffix(" (simulated)") for finding in findings(results)]

    return run
