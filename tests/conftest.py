import pytest

from parity.runner.lab import Lab


@pytest.fixture(scope="session")
def lab():
    with Lab() as lab:
        yield lab
