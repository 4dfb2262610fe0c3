import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.backends.sim.backend import sim
from parity.cases.workloads import catalogue
from parity.checks.base import execute
from parity.checks.training.check import TrainingCheck
from parity.settings import Settings


@pytest.fixture(scope="session")
def shipped_workload():
    eager = [entry for entry in catalogue(Settings()) if "eager" in entry.modes]
    entries = {(entry.workload.name, entry.variant): entry.workload for entry in eager}
    return lambda name, variant="": entries[name, variant]


@pytest.fixture
def train_on(pool):
    """Runs a workload on sim with the given faults, or on another backend."""

    def train(workload, faults=None, mode="eager", precision="float32", backend=None, **fields):
        backend = cpu(Settings()) if backend == "cpu" else backend or sim(faults=faults)
        fields = {"kind": "train", "name": workload.name, **fields}
        return execute(TrainingCheck(target=Target(backend, mode, precision), workload=workload, **fields), pool)

    return train
