import subprocess
import sys

import pytest

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.ops import catalogue
from parity.checks.ops.check import OpCheck
from parity.session import Session


@pytest.mark.parametrize(
    ("op", "variant", "fault", "said"),
    [
        ("tanh", "", "tanh:out_of_bounds", "4 bytes past the end"),
        ("mean_all", "", "mean_all:out_of_bounds", "4 bytes past the end"),
        ("tanh", "grad", "tanh_grad:out_of_bounds,by=-1", "4 bytes before the start"),
        ("sgd", "", "sgd:out_of_bounds", "past the end"),
        ("tanh", "grad", "tanh_grad:leak", "256 more bytes"),
    ],
)
def test_an_overrun_or_a_leak_fails_its_kernel(check, op, variant, fault, said):
    result = check(op, fault, variant=variant)
    assert (result.verdict, result.kernel) == ("fail", fault.partition(":")[0])
    assert any(said in mismatch.note for mismatch in result.mismatches), result.describe()


def test_guards_that_cannot_be_set_leave_the_check_inconclusive(check):
    assert check("tanh", "").verdict == "pass"
    result = check("tanh", "stream_wait_event:raise;record_event:raise")
    assert result.verdict == "inconclusive" and "a guarded call raised" in result.message


def test_an_overrun_is_charged_to_no_other_sample(check):
    result = check("add", "add:out_of_bounds")
    spoilt = {mismatch.sample for mismatch in result.mismatches if mismatch.tensor == "output"}
    assert (result.verdict, spoilt) == ("fail", set())


def test_a_result_that_is_never_written_holds_poison(check):
    result = check("relu", "relu:unwritten")
    assert result.faults[0].sample == "typical" and "got 6.17" in result.faults[0].note


@pytest.mark.parametrize(
    ("fault", "cause"), [("exp:out_of_bounds", "writes outside its result"), ("exp:leak", "leaks memory")]
)
def test_the_forward_kernel_is_blamed_in_a_check_of_its_gradient(fault, cause, pool):
    backend = sim(faults=fault)
    check = OpCheck(name="exp", op=catalogue()["exp"], target=Target(backend, "eager", "float32"), variant="grad")
    (blame,) = Session(pool).run(check).blames
    pool.worker(backend).close()
    assert (blame.subject, blame.cause) == ("exp", cause)
    script = subprocess.run([sys.executable, "-c", blame.script], env={"PARITY_SIM_FAULTS": fault}, capture_output=True)
    assert script.returncode == 1 and b"bytes" in script.stdout and b"Traceback" not in script.stderr
