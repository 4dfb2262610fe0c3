"""The shipped workloads train on the device as they do on the reference."""

import pytest

from parity.checks.training.plan import plan_training
from parity.plugin.collection import each


@pytest.mark.train
@each(plan_training)
def test_training(parity, check):  # type: ignore[no-untyped-def]
    parity.run(check)
