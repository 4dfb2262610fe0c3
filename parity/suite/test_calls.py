"""The calls that `--parity-cases` lists, each against its op's definition or the CPU in float64."""

import pytest

from parity.checks.call_lists import Calls, plan_calls
from parity.fixture import Parity
from parity.plugin.collection import each


@pytest.mark.op
@each(plan_calls)
def test_calls(parity: Parity, check: Calls, request: pytest.FixtureRequest) -> None:
    failures = []
    for call in check.checks():
        try:
            parity.run(call)
        except pytest.fail.Exception as failure:
            failures.append(str(failure))
            if request.session.shouldfail:  # the device has stopped working
                break
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
