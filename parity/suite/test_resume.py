"""A run that is saved, and loaded in a new process, goes on as if it had never stopped."""

import pytest

from parity.checks.training.check import TrainingCheck
from parity.checks.training.plan import plan_resume
from parity.fixture import Parity
from parity.plugin.collection import each


@pytest.mark.resume
@each(plan_resume)
def test_resume(parity: Parity, check: TrainingCheck) -> None:
    parity.run(check)
