"""The collectives and point-to-point calls of `paddle.distributed`, on several ranks, against NumPy."""

import pytest

from parity.checks.collectives.check import CollectiveCheck
from parity.checks.collectives.plan import plan_collectives
from parity.fixture import Parity
from parity.plugin.collection import each


@pytest.mark.collective
@each(plan_collectives)
def test_collective(parity: Parity, check: CollectiveCheck) -> None:
    parity.run(check)
