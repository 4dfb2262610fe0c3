"""Generated chains of ops, and histories of calls to them, against a truth of our own."""

import pytest

from parity.checks.programs.check import ProgramCheck
from parity.checks.programs.plan import plan_programs
from parity.fixture import Parity
from parity.plugin.collection import each


@pytest.mark.program
@each(plan_programs)
def test_program(parity: Parity, check: ProgramCheck) -> None:
    parity.run(check)
