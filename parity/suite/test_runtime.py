"""A device's copies, streams, events, memory and threads; and each kernel on each further card."""

import pytest

from parity.checks.runtime.check import RuntimeCheck
from parity.checks.runtime.plan import CardCheck, plan_further_cards, plan_runtime
from parity.fixture import Parity
from parity.plugin.collection import each


@pytest.mark.runtime
@each(plan_runtime)
def test_runtime(parity: Parity, check: RuntimeCheck) -> None:
    parity.run(check)


@pytest.mark.runtime
@each(plan_further_cards)
def test_card(parity: Parity, check: CardCheck) -> None:
    parity.run(check)
