"""Every op of the catalogue, forward and gradient, against its definition."""

import pytest

from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import plan_ops
from parity.fixture import Parity
from parity.plugin.collection import each


@pytest.mark.op
@each(plan_ops)
def test_op(parity: Parity, check: OpCheck) -> None:
    parity.run(check)
