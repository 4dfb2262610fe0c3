"""The deciding function, and the one that gives the exit status, with no Paddle."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.checks.seeding import only_the_seed
from parity.known.entries import entry_of
from parity.protocol.devices import Placement
from parity.result import Failure, Mismatch, Subject
from parity.verdict.decide import decide
from parity.verdict.evidence import Evidence, OfKernels, OfModel
from parity.verdict.exit import Asked, Run, exit_status

SUBJECT = Subject("matmul", "op", "", "npu", "eager", "float32", "3.3.1")
RANKS = {"pass": 0, "inherited": 1, "known": 1, "fallback": 2, "unsupported": 2, "inconclusive": 2}
KERNELS = ["matmul", "add", "cast"]
WRONG = [failure for failure in Failure if failure.of_device or failure is Failure.ERROR]

kernels = st.dictionaries(st.sampled_from(KERNELS), st.just(["float32"]))
mismatches = st.builds(
    Mismatch,
    st.sampled_from(["output", "call"]),
    st.sampled_from([1e-3, 1.0, float("inf")]),
    st.just(1e-6),
    st.none() | st.integers(0, 2),
    st.sampled_from(["typical", "nan"]),
    failure=st.sampled_from(WRONG),
    kernel=st.none() | st.sampled_from(KERNELS),
)
reasons = st.lists(st.just("why"), max_size=1)
evidences = st.builds(
    Evidence,
    right=st.integers(2, 3),
    wrong=st.lists(mismatches, max_size=2),
    inherited=st.lists(mismatches, max_size=1),
    missing_kernel=st.lists(mismatches, max_size=1),
    not_run=reasons,
    undecided=reasons,
    placement=st.builds(Placement, kernels, kernels),
    under_test=st.sampled_from([OfKernels(), OfKernels(["matmul"]), OfModel()]),
)
tables = st.fixed_dictionaries(
    {"name": st.just("matmul"), "reason": st.just("r"), "failure": st.lists(st.sampled_from(Failure), min_size=1)},
    optional={
        "sample": st.just("nan"),
        "kernel": st.sampled_from(KERNELS),
        "error": st.just(0.5),
        "step": st.integers(0, 2),
        "from_step": st.integers(0, 2),
    },
)
known = st.lists(tables.map(lambda table: entry_of(table, "here")), max_size=3)


def rank(evidence, entries=(), strict=False):
    return RANKS.get(decide(SUBJECT, evidence, entries, strict).verdict, 3)


def worse(evidence, mismatch, kernel):
    """Each way for one right sample to go wrong or missing, or for an error to grow."""
    fewer = replace(evidence, right=evidence.right - 1)
    yield replace(fewer, wrong=[*evidence.wrong, mismatch])
    yield replace(fewer, wrong=[mismatch, *evidence.wrong])
    yield replace(fewer, inherited=[*evidence.inherited, mismatch])
    yield replace(fewer, missing_kernel=[*evidence.missing_kernel, mismatch])
    yield replace(fewer, not_run=[*evidence.not_run, "no kernel"])
    yield replace(fewer, undecided=[*evidence.undecided, "too wide"])
    yield replace(evidence, wrong=[replace(wrong, error=wrong.error * 1e4) for wrong in evidence.wrong])
    yield replace(evidence, wrong=evidence.wrong + evidence.inherited, inherited=[])
    if kernel in evidence.placement.launched:
        yield replace(evidence, placement=evidence.placement | Placement({}, {kernel: ["float32"]}))


@only_the_seed()
@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(evidences, known, st.booleans(), mismatches, st.sampled_from(KERNELS))
def test_more_wrong_or_more_missing_evidence_never_improves_a_verdict(evidence, entries, strict, mismatch, kernel):
    before = rank(evidence, entries, strict)
    assert all(rank(worsened, entries, strict) >= before for worsened in worse(evidence, mismatch, kernel))
    assert rank(evidence, entries[1:], strict) >= before
    assert rank(evidence, (), strict=True) >= rank(evidence)


@only_the_seed()
@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(evidences, known, st.booleans())
def test_a_pass_ran_on_the_device_and_nothing_else_happened(evidence, entries, strict):
    if decide(SUBJECT, evidence, entries, strict).verdict == "pass":
        assert evidence.placement.device
        assert not (
            evidence.wrong or evidence.inherited or evidence.missing_kernel or evidence.not_run or evidence.undecided
        )
    assert decide(SUBJECT, replace(evidence, placement=Placement()), entries, strict).verdict != "pass"


def test_no_evidence_is_no_pass():
    assert decide(SUBJECT, Evidence()).verdict == "unsupported"


@pytest.mark.parametrize(
    ("device", "fallback", "precision", "verdict"),
    [
        ({}, {"matmul": ["float32"]}, "float32", "fallback"),
        ({"adam": ["float32"], "full": ["float32"]}, {"matmul": ["float32"]}, "float32", "fallback"),
        ({"adam": ["float32"]}, {}, "float32", "inconclusive"),
        ({"cast": ["float16"], "matmul": ["float32"]}, {}, "O1", "unsupported"),
        ({"relu": ["float16"], "matmul": ["float32"]}, {}, "O2", "unsupported"),
        ({"relu": ["float16"]}, {"matmul": ["float32"]}, "O2", "fallback"),
        ({"matmul": ["float16"]}, {}, "O2-bfloat16", "unsupported"),
        ({"matmul": ["float16"], "softmax": ["float32"]}, {"tanh": ["float32"]}, "O1", "pass"),
    ],
)
def test_a_pass_needs_the_model_on_the_device_in_its_precision(device, fallback, precision, verdict):
    evidence = Evidence(right=1, placement=Placement(device, fallback), under_test=OfModel())
    assert decide(SUBJECT._replace(precision=precision), evidence).verdict == verdict


def test_garbage_on_the_cpu_excuses_no_device():
    entry = entry_of({"name": "matmul", "backend": "cpu", "reason": "r", "repeatable": False}, "here")
    assert decide(SUBJECT, Evidence(right=1, wrong=[Mismatch("output", 1e30)]), [entry]).verdict == "fail"


@pytest.mark.parametrize(
    ("verdicts", "asked", "status"),
    [
        ({"npu": "pass"}, Asked(["npu"]), 0),
        ({"npu": "known"}, Asked(["npu"]), 0),
        ({"npu": "error"}, Asked(), 1),
        ({"cpu": "inconclusive"}, Asked(), 5),
        ({"cpu": "pass", "npu": "inconclusive"}, Asked(), 5),
        ({"cpu": "pass", "sim": "fallback"}, Asked(), 0),
        ({"cpu": "pass"}, Asked(["npu"], {"npu": "no card"}), 5),
        ({"cpu": "fail"}, Asked(["npu"], {"npu": "no card"}), 1),
        ({}, Asked(), 5),
        ({}, Asked(shard=True), 0),
    ],
)
def test_the_exit_status(make_result, verdicts, asked, status):
    results = [make_result(verdict, backend=backend) for backend, verdict in verdicts.items()]
    assert exit_status(Run(results, asked)).status == status
    assert exit_status(Run(results, asked, errors=["a fixture raised"])).status == 1
