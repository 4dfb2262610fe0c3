"""A device that is partial, has several faults at once, and has arithmetic of its own."""

import contextlib
import json
from dataclasses import replace

import pytest

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.ops import catalogue
from parity.checks.base import execute
from parity.checks.layers import plan_layers
from parity.checks.ops.check import OpCheck
from parity.checks.selection import Selection
from parity.checks.training.plan import plan_resume
from parity.diagnose.doctor import Doctor
from parity.report.findings import findings
from parity.settings import Settings


@pytest.fixture
def run(pool):
    """Checks in a row on one device. Each is an op, as `NAME[_grad][@DTYPE][/MODE]`, or a layer."""

    def run(names, device):
        doctor, results = Doctor(pool), []
        with contextlib.closing(pool.worker(device)):
            for name in names.split():
                check = check_of(name, device)
                results.append(replace(doctor.diagnose(check, execute(check, pool)), id=name))
        return results

    return run


def check_of(name, device):
    name, _, mode = name.partition("/")
    name, _, dtype = name.partition("@")
    if name.removesuffix("_grad") not in catalogue():
        return next(layer for layer in plan_layers(Selection(Settings(), [device])) if layer.name == name)
    op, target = catalogue()[name.removesuffix("_grad")], Target(device, mode or "eager", dtype or "float32")
    return OpCheck(name=op.name, op=op, variant="grad" * name.endswith("_grad"), target=target)


def told(results):
    return [
        (finding.blame.subject, finding.blame.cause, " ".join(result.id for result in finding.results))
        for finding in findings(results)
    ]


CASES = {
    "a forward kernel that raises only now and then": ("exp:raise,above=100,every=2", "exp_grad", "exp", "raises"),
    "a helper that raises": ("fill:raise", "slice_grad diagonal_grad", "fill", "raises"),
    "a helper that is wrong": ("contiguous:scale", "sin cos", "contiguous", "a constant factor"),
    "a helper that writes back": (
        "strided_copy:scale",
        "add Tensor.fill_ diff_grad",
        "strided_copy",
        "layout or strides",
    ),
    "a helper that makes scalars": ("full:scale", "Tensor.__rpow__ lerp dropout1d", "full", "a constant factor"),
    "a helper that crashes": ("strided_copy:crash", "add multiply", "strided_copy", "crashes"),
    "a part of a composite": ("uniform:same_draws", "dropout2d", "uniform", "the same draws at each call"),
    "the kernel of a bias": ("add_grad:scale", "conv3d_grad", "add_grad", "a constant factor"),
    "a changed input": ("log1p:overwritten_input", "logaddexp_grad", "log1p", "changes its input"),
    "a changed input and a bug of the CPU": (
        "logsigmoid:overwritten_input",
        "log_sigmoid",
        "logsigmoid",
        "changes its input",
    ),
    "a layer that raises": ("softmax:raise", "MultiHeadAttention", "softmax", "raises"),
    "an output that is never written": ("tanh:unwritten", "tanh", "tanh", "output never written"),
}


@pytest.mark.parametrize("case", CASES)
def test_what_one_kernel_breaks_is_one_finding(run, case):
    fault, names, kernel, cause = CASES[case]
    results = run(names, sim(faults=fault))
    assert told(results) == [(kernel, cause, names)]
    assert {result.kernel for result in results} == {kernel}


@pytest.mark.parametrize(
    ("faults", "names", "causes"),
    [
        ("exp:bias;exp:crash,above=60000", "exp", {"a constant factor", "crashes"}),
        ("exp:bias;exp:swallow_nan", "exp", {"a constant factor", "NaN or infinity handling"}),
        ("abs@float32:tail;abs@float16:scale", "abs abs@float16", {"only the tail", "a constant factor"}),
        ("abs:scale", "abs abs@float16 abs@int64", {"a constant factor"}),
    ],
)
def test_each_fault_of_a_kernel_is_a_finding(run, faults, names, causes):
    assert sorted(cause for _, cause, _ in told(run(names, sim(faults=faults)))) == sorted(causes)


@pytest.mark.parametrize("later", [0, 3])
def test_a_sticky_error_fails_only_the_call_that_made_it(run, later):
    results = run("cos tanh sin exp", sim(faults=f"tanh:sticky,above=1000,later={later}"))
    assert told(results) == [("tanh", "raises, and so does every later call", "tanh")]


def test_a_kernel_that_damages_the_process_is_blamed_for_the_later_crash(run):
    results = run("cos tanh sin exp abs erf", sim(faults="tanh:overrun"))
    assert results[1].verdict == "pass"
    assert [blame[:2] for blame in told(results)] == [("tanh", "damages the process, and a later call fails")]


def test_a_copy_that_damages_the_process_is_blamed_for_the_graphs_that_crash(run):
    results = run(
        "tanh/static cos_grad/static sin exp/static", sim(faults="memcpy_d2h:overrun,later=9", transfers="own")
    )
    assert [blame[:2] for blame in told(results)] == [("memcpy_d2h", "crashes")]


def test_an_unwritten_output_is_not_put_down_to_the_fallback_that_trips_over_it(run):
    results = run("MultiHeadAttention", sim(without="softmax,scale", faults="matmul:unwritten"))
    assert told(results) == [("matmul", "output never written", "MultiHeadAttention")]


def test_what_goes_wrong_for_want_of_a_kernel_is_a_fallback_that_names_it(run):
    results = run("reshape squeeze slice_grad", sim(without="set_value,strided_copy"))
    assert [result.verdict for result in results] == ["fallback"] * 3
    assert {finding.blame.action for finding in findings(results)} == {"register"}
    assert [(kernel, ids) for kernel, _, ids in told(results)] == [
        ("set_value", "reshape squeeze"),
        ("strided_copy", "slice_grad"),
    ]


@pytest.mark.parametrize(
    ("without", "name"),
    [
        ("greater_equal,scale", "dropout1d@float16"),
        ("index_elementwise_put_with_tensor_grad", "setitem.tensors_grad@float16"),
    ],
)
def test_what_the_cpu_does_wrong_in_a_fallback_is_no_fault_of_the_device(run, without, name):
    assert run(name, sim(without=without))[0].verdict in ("fallback", "unsupported")


def test_an_empty_tensor_that_the_fallbacks_copy_refuses_is_no_fault_of_the_next_kernel(run, pool, monkeypatch):
    monkeypatch.setattr(pool, "settings", Settings(level="full"))
    assert run("l1_loss_grad/static", sim(without="subtract,subtract_grad"))[0].verdict == "fallback"


def test_a_missing_kernel_excuses_no_fault_beside_it(run):
    assert run("sinc", sim(without="where", faults="sin:scale"))[0].kernel == "sin"


@pytest.mark.parametrize(
    ("without", "faults", "verdict"),
    [("momentum", "", "fallback"), ("momentum", "matmul_grad:scale", "fail"), ("full", "", "fallback")],
)
def test_an_update_that_the_fallback_loses_is_no_fault_and_hides_none(pool, without, faults, verdict):
    selection = Selection(Settings(modes=("static",), precisions=("float32",)), [sim(without=without, faults=faults)])
    result = execute(next(check for check in plan_resume(selection) if check.variant == "Momentum"), pool)
    assert (result.verdict, result.blames[0].subject) == (verdict, without)


def test_the_failures_of_one_trait_are_one_finding_and_pass_once_it_is_declared(run, pool, monkeypatch):
    device, names = (
        sim(faults="*:flush_subnormals;cos:scale"),
        "log multiply@float16 sign max_pool2d.mask batch_norm.eval cos",
    )
    assert told(run(names, device)) == [
        ("cos", "a constant factor", "cos"),
        ("flush_to_zero", "flushed subnormals", "log multiply@float16 sign max_pool2d.mask batch_norm.eval"),
    ]
    monkeypatch.setattr(pool, "settings", Settings(arithmetic=("flush_to_zero",)))
    declared = run(names, device)
    assert [result.verdict for result in declared[:3]] == ["pass"] * 3
    assert [(result.id, result.verdict) for result in declared if result.verdict.failed] == [("cos", "fail")]


@pytest.mark.slow
def test_a_loop_that_narrow_integers_keep_from_ending_is_put_down_to_them(run, pool, monkeypatch):
    monkeypatch.setattr(pool, "settings", Settings(timeout=5))
    assert [
        blame[0] for blame in told(run("gcd@int64", sim(faults="*:narrow", without="abs,any,equal,less_than")))
    ] == ["narrow_int64"]


def test_findings_are_ranked_told_once_and_can_be_gated(project):
    options = ["run", "-m", "sim", "--parity-mode=eager", "--parity-report=report", "--parity-gate=ordinary"]
    faults = {"PARITY_SIM_FAULTS": "cos:swallow_nan;tan:scale"}
    run = project.parity(*options, "--parity-op=cos,tan", "--parity-dtype=fp32,fp16", **faults)
    assert (run.returncode, run.stdout.count("FAILED "), "2 failed" in run.stdout) == (1, 1, True), run.stdout
    assert run.stdout.splitlines()[-4:-2] == ["what to do:", "  fix first (wrong on ordinary inputs): tan"]
    listed = json.loads((project.path / "report/report.json").read_text())["findings"]
    assert [(finding["kernel"], finding["severity"], len(finding["results"])) for finding in listed] == [
        ("tan", "ordinary", 2),
        ("cos", "edge", 2),
    ]

    run = project.parity(*options, "--parity-op=cos", "--parity-dtype=fp32", "--parity-shard=1/1", **faults)
    assert (run.returncode, project.results()[0]["verdict"], "kernel cos" in run.stdout) == (0, "fail", True)
    assert project.parity("merge", "report").returncode == 0
