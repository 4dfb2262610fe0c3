"""Every op of the catalogue, forward and gradient, against its definition."""

from collections.abc import Iterable

import pytest

from parity.bundles.replay import plan_recorded
from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import plan_ops
from parity.checks.selection import Selection
from parity.fixture import Parity
from parity.plugin.collection import each


def plan(selection: Selection) -> Iterable[OpCheck]:
    if selection.settings.cases:
        return ()
    return plan_recorded(selection) if selection.settings.bundle else plan_ops(selection)


@pytest.mark.op
@each(plan)
def test_op(parity: Parity, check: OpCheck) -> None:
    parity.run(check)
