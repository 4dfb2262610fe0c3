"""The shipped workloads train on the device as they do on the reference."""

import pytest

from parity.checks.training.check import TrainingCheck
from parity.checks.training.plan import plan_training
from parity.fixture import Parity
from parity.plugin.collection import each


@pytest.mark.train
@each(plan_training)
def test_training(parity: Parity, check: TrainingCheck) -> None:
    parity.run(check)
