"""The judge of one call, and the counts that keep any record or launch from being lost."""

import numpy as np
import pytest

from parity.calls.judge import judge
from parity.calls.record import Call, Reason, Status
from parity.calls.summary import Summary
from parity.calls.truth import NoAnswer
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.checks.launch_count import LaunchCount
from parity.judge.arithmetic import Arithmetic
from parity.judge.compare import Expected
from parity.protocol.devices import Launch
from parity.protocol.ops import Answer
from parity.protocol.recording import Tally

X = np.float32([1, 2, 3])
CALL = Call(catalogue()["abs"], Sample("typical", "float32", (Array(X),)), Arithmetic())
TANH = Launch("tanh", "float32", on_device=True)


def truth(values=X):
    return [Expected("output", "float32", values.astype("float64"), np.full(3, 1e-6))]


def times(factor):
    return Answer([X * np.float32(factor)])


@pytest.mark.parametrize(
    ("answer", "cpu", "missing_kernel", "status"),
    [
        (times(1), [times(2)], None, Status.RIGHT),
        (times(2), None, None, Status.WRONG),
        (times(2), [times(1)], None, Status.WRONG),
        (times(2), [times(3)], None, Status.WRONG),
        (times(2), [times(2)], None, Status.INHERITED),
        (times(2), [times(1)], "abs", Status.MISSING_KERNEL),
        (Answer(crashed="it died"), [times(1)], None, Status.WRONG),
        (Answer(unsupported="no such op"), None, None, Status.NOT_JUDGED),
    ],
)
def test_the_cpu_and_the_launches_only_say_whose_fault_it_is(answer, cpu, missing_kernel, status):
    assert judge(CALL, truth(), answer, cpu, missing_kernel).status is status


def test_a_call_with_no_truth_is_not_judged_unless_it_crashes():
    assert judge(CALL, NoAnswer.UNDEFINED, times(1)).reason is Reason.NO_TRUTH
    assert judge(CALL, NoAnswer.UNDEFINED, Answer(crashed="it died")).status is Status.WRONG


@pytest.mark.parametrize(("factor", "is_slight"), [(1.00001, True), (1.1, False)])
def test_a_shared_error_is_slight_only_in_the_last_digits(factor, is_slight):
    (mismatch,) = judge(CALL, truth(), times(factor), [times(factor)]).mismatches
    assert mismatch.slight is is_slight


def test_a_planned_call_with_no_record_leaves_the_evidence_undecided():
    summary = Summary([judge(CALL, truth(), times(1))])
    assert (summary.evidence(1).undecided, summary.evidence(3).undecided) == ([], ["2 of its 3 samples have no result"])


def test_a_tensor_is_conclusive_once_zeros_would_have_failed():
    summary = Summary([judge(CALL, truth(X * 0), times(0))])
    assert summary.vague == ["output"]
    summary.add(judge(CALL, truth(), times(1)))
    assert summary.is_conclusive


def test_a_summary_keeps_few_mismatches_and_the_worst_among_them():
    summary = Summary(judge(CALL, truth(), times(9 if call == 50 else 2)) for call in range(100))
    assert [mismatch.error for mismatch in summary.evidence().wrong] == [3, 24]


def test_a_surplus_in_one_step_or_process_hides_no_gap_in_another():
    count = LaunchCount()
    count.claim([TANH] * 3, "first", was_judged=True)
    count.close_step(Tally(0, [(TANH, 1)], {}), "second")
    count.close_step(Tally(0, [(TANH, 2)], {}), "first")
    count.close_step(Tally(1, [(TANH, 1)], {}), "first")
    assert count.gaps == {TANH: 2}
