"""Ways for a broken device or run to exit 0. Each is a row, with the status and the words that it must give."""

import contextlib
import itertools
import json
import os
import resource
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.declare import Op, roughly, tensor
from parity.cases.generators import samples
from parity.cases.ops import catalogue
from parity.cases.training_code import pack
from parity.cases.workloads import catalogue as workloads
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck
from parity.checks.training.check import TrainingCheck
from parity.known.entries import load
from parity.known.update import update
from parity.report.document import Report
from parity.runner.pool import WorkerPool
from parity.settings import Settings
from parity.verdict.exit import Asked, Run, exit_status

TANH = ("--parity-op=tanh", "--parity-mode=eager", "--parity-report=report")
TWO_TESTS = """
import os, numpy as np, pytest

@pytest.fixture
def machine(request):
    if request.node.name.startswith("test_second") and os.environ.get("TROUBLE"):
        os.kill(os.getpid(), 9) if os.environ["TROUBLE"] == "kill" else 1 / 0

pytestmark = pytest.mark.parity(modes="eager", precisions="fp32")

def test_first(parity):
    parity.op("tanh", np.tanh, grad=False)

def test_second(parity, machine):
    parity.op("sin", np.sin, grad=False)
"""
MASKED = """
import numpy as np, paddle

class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = paddle.nn.Embedding(9, 5)

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        logits = self.words(input_ids)
        return logits if labels is None else paddle.nn.functional.cross_entropy(logits, labels)

BATCHES = [{"labels": np.arange(6) % 5, "input_ids": np.arange(6)}]

def build():
    return Model(), BATCHES

def test_model(parity):
    parity.train(Model, BATCHES, steps=2)
"""


@dataclass
class Bench:
    """Checks in this process, and whole commands in a user's folder."""

    pool: WorkerPool
    project: object
    patch: pytest.MonkeyPatch

    def set(self, **settings):
        self.patch.setattr(self.pool, "settings", Settings(**settings))

    def run(self, check, accepted=None):
        """With `accepted`, that run's failures are known."""
        known = None
        if accepted:
            assert accepted.verdict.failed
            update(self.project.path / "known.toml", [accepted], accept=True, prune=False, reason=None)
            known = load(self.project.path / "known.toml")
        try:
            return execute(check, self.pool, known)
        finally:
            self.pool.worker(check.target).close()

    def after_accepting(self, first, second):
        accepted = self.run(first)
        assert self.run(first, accepted).verdict == "known"
        return self.run(second, accepted)


def op(declared, faults="", backend=None, variant="", sample=None, dtype="float32", **fields):
    declared = catalogue()[declared] if isinstance(declared, str) else declared
    drawn = samples(declared, dtype, grad=bool(variant))
    given = tuple(drawn_sample for drawn_sample in drawn if drawn_sample.name == sample) if sample else None
    target = Target(backend or sim(faults=faults), "eager", dtype)
    return OpCheck(name=declared.name, op=declared, target=target, variant=variant, given=given, **fields)


def training(faults="", backend=None, mode="eager"):
    workload = next(workload.workload for workload in workloads(Settings()) if workload.workload.name == "conv_softmax")
    target = Target(backend or sim(faults=faults), mode, "float32")
    short = replace(workload, steps=14, resume_at=None)
    return TrainingCheck(kind="train", name="conv_softmax", target=target, workload=short, brief=True)


def second_fault(first, second, mode="eager"):
    return lambda bench: bench.after_accepting(training(first, mode=mode), training(second, mode=mode))


def second_fallback(bench):
    bench.set(strict=True)
    return bench.after_accepting(*(training(backend=sim(without=missing)) for missing in ("softmax", "softmax,conv2d")))


def fault_that_only_the_search_finds(bench):
    bench.patch.setattr("parity.checks.ops.search.cache_dir", lambda: bench.project.path)
    bench.set(level="full")
    small = Op("exp", np.exp, lambda n=4: tensor(n), without=dict.fromkeys(["tile:*", "large:*", "long:*"], "searched"))
    return bench.after_accepting(op(small, "exp:bias"), op(small, "exp:bias;exp:scale,above=40"))


def sample_newer_than_its_entry(bench):
    bench.project.write("known.toml", '[[known]]\nname="tanh"\nreason="r"\nerrors={"typical / output"=1e-3}')
    check = op("tanh", "tanh:zero", sample="exponents")
    with contextlib.closing(bench.pool.worker(check.target)):
        return execute(check, bench.pool, load(bench.project.path / "known.toml"))


def vague(strict):
    def scenario(bench):
        bench.set(strict=strict)
        return bench.run(op(Op("tanh", lambda x: roughly(np.tanh(x), 1.0))))

    return scenario


def partly_on_the_cpu(bench):
    def tanh(x):
        return x.astype("float64").tanh().astype("float32") if x.size > 200 else x.tanh()

    return bench.run(op(Op("tanh", np.tanh, run=pack(tanh, "op", same_interpreter=True))))


def declared_for_another_kernel(bench):
    bench.set(arithmetic=("conv2d*:tf32",))
    assert bench.run(training("conv2d:tf32;conv2d_grad:tf32")).verdict == "pass"
    bench.set(arithmetic=("matmul:tf32",))
    return bench.run(training("conv2d:tf32;conv2d_grad:tf32"))


def command(*arguments, **env):
    return lambda bench: bench.project.parity("run", *arguments, **env)


def kernels_of_views(bench):
    """Each is named, and its reproducer fails only while the fault is there."""
    names = ["slice", "strided_slice", "transpose", "multiply_double_grad"]
    faults = ";".join(f"{name}:scale" for name in names)
    options = ("-m", "sim", "--parity-level=smoke", "--parity-report=report")
    selected = "(slice-sim or transpose-sim or multiply-double) and float32 and not conv"
    run = bench.project.parity("run", *options, "-k", selected, PARITY_SIM_FAULTS=faults)
    findings = json.loads((bench.project.path / "report/report.json").read_text(encoding="utf-8"))["findings"]
    assert sorted(finding["kernel"] for finding in findings) == sorted(names)
    for name, planted in itertools.product(names[2:], (faults, "")):
        script = [sys.executable, bench.project.path / f"report/repro/{name}_sim.py"]
        shown = subprocess.run(script, env={**os.environ, "PARITY_SIM_FAULTS": planted}, capture_output=True)
        assert (shown.returncode, b"want" in shown.stdout) == (bool(planted), True), shown.stderr
    return run


def full_disk(bench):
    """No file can grow past 2 KB."""
    sim()
    return subprocess.run(
        [sys.executable, "-B", "-m", "parity", "run", "-m", "sim", *TANH[:2], "-s", "-p", "no:cacheprovider"],
        cwd=bench.project.path,
        env={**os.environ, "PYTHONPATH": ""},  # A shared import would not have the limit.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def broken_plugin(bench):
    bench.project.write("plugins/libmydev.so", "not a library")
    return bench.project.parity("run", *TANH, "-k", "cpu", CUSTOM_DEVICE_ROOT=str(bench.project.path / "plugins"))


def labels_by_keyword(*arguments):
    def scenario(bench):
        bench.project.write("test_model.py", MASKED)
        return bench.project.run(*arguments, PARITY_SIM_FAULTS="cross_entropy_with_softmax:zero")

    return scenario


def continued(first, second, arguments=()):
    def scenario(bench):
        bench.project.write("test_ops.py", TWO_TESTS)
        common = ("-m", "sim", "--parity-report=report", "--parity-continue")
        bench.project.pytest(*common, **first)
        return bench.project.pytest(*common, *arguments, **second)

    return scenario


def killed_before_its_first_result(bench):
    Report({"settings": {"shard": [1, 1]}}, [bench.run(op("tanh"))]).save(bench.project.path / "report")
    bench.project.write("test_ops.py", "import os\nos.kill(os.getpid(), 9)")
    assert bench.project.pytest("--parity-report=report").returncode == -9
    return bench.project.parity("merge", "report")


def merged(*second, **env):
    def scenario(bench):
        bench.project.write("test_ops.py", TWO_TESTS)
        for index, more in ((1, ()), (2, second)):
            bench.project.pytest("-m", "cpu", f"--parity-shard={index}/2", f"--parity-report={index}", *more, **env)
        return bench.project.parity("merge", "1", "2")

    return scenario


def compared(first, second):
    def scenario(bench):
        for folder, faults in (("old", first), ("new", second)):
            Report({}, [bench.run(op("tanh", faults, sample="typical"))]).save(bench.project.path / folder)
        return bench.project.parity("diff", "old", "new")

    return scenario


def mistyped_setting(bench):
    bench.project.write("pytest.ini", "[pytest]\nparity_devcie = npu\n")
    return bench.project.parity("run", *TANH)


SCALED = "conv2d_grad:scale,factor=1.001"
FP32 = "--parity-dtype=fp32"
ROWS = {
    "a fault after a known one": (second_fault(SCALED, f"{SCALED};adam:no_update,after=10"), 1, "in the update"),
    "a known fault that grows later": (second_fault(SCALED, f"{SCALED};conv2d_grad:scale,after=10"), 1, "worse than"),
    "another kernel's crash": (second_fault("adam:crash", "softmax:crash"), 1, "after launching softmax"),
    "another kernel's crash at a later step": (
        second_fault("softmax:crash,after=3", "softmax_grad:crash,after=3"),
        1,
        "step 3: the worker died of SIGSEGV, after launching softmax_grad",
    ),
    "another kernel's crash in a graph": (
        second_fault("adam:crash", "softmax:crash", "static"),
        1,
        "launching softmax",
    ),
    "a known crash at another step": (second_fault("softmax:crash,after=5", "softmax:crash,after=2"), 1, "step 2"),
    "another kernel's exception": (second_fault("adam:raise,text=no", "softmax:raise,text=no"), 1, "kernel: softmax"),
    "wrong numbers before a known crash": (
        second_fault("softmax:crash,after=5", f"softmax:crash,after=5;{SCALED}"),
        1,
        "grad/conv.weight",
    ),
    "another kernel's fallback": (second_fallback, 1, "conv2d fell back"),
    "a fault past a known one, in the search": (fault_that_only_the_search_finds, 1, "search:41"),
    "a registered kernel says that it is not found": (
        lambda bench: bench.run(op("exp", "exp:raise,above=1,text=kernel aclnnExp not found")),
        1,
        "aclnnExp not found",
    ),
    "a registered kernel says that of a dtype, in training": (
        lambda bench: bench.run(training("softmax:raise,after=2,text=unsupported data type")),
        1,
        "step 2: raised",
    ),
    "a helper kernel is missing": (
        lambda bench: bench.run(op("exp", backend=sim(without="contiguous"))),
        5,
        "not run: transposed",
    ),
    "the shell changes the log": (
        command("-m", "sim", *TANH, FP32, "--parity-strict", GLOG_log_prefix="0", PARITY_SIM_WITHOUT="tanh"),
        1,
        "tanh ran on the CPU",
    ),
    "the log cannot be written": (full_disk, 1, "placement cannot be seen on sim"),
    "every result is inconclusive": (vague(strict=False), 5, "would let zeros pass"),
    "the same, when strict": (vague(strict=True), 1, "would let zeros pass"),
    "a plug-in will not load": (broken_plugin, 5, "nothing ran on the hardware"),
    "a dtype that the device lacks": (
        command("-m", "sim", *TANH, "--parity-dtype=fp32,fp16", PARITY_SIM_DTYPES="float32"),
        5,
        "nothing ran on sim in float16: 2 unsupported (sim has no float16)",
    ),
    "garbage where the CPU has a listed bug": (
        lambda bench: bench.run(op("batch_norm", "batch_norm_grad:not_cleared", variant="grad", sample="frozen:3")),
        1,
        "frozen:3",
    ),
    "garbage where the CPU gives garbage": (
        lambda bench: bench.run(op("bmm", "bmm:not_cleared", sample="empty:3")),
        1,
        "empty:3",
    ),
    "zeros where Paddle's Python has a listed bug": (
        lambda bench: bench.run(
            op("cosine_similarity", "divide@float16:zero;multiply@float16:zero", sample="small", dtype="float16")
        ),
        1,
        "small, output",
    ),
    "a wrong op in a run that is known to be wrong": (
        second_fault("conv2d_grad:scale", "conv2d_grad:scale;softmax_grad:scale,factor=1.001"),
        1,
        "softmax_grad gradient 0",
    ),
    "an update writes to its learning rate": (
        lambda bench: bench.run(op("momentum", "momentum:overwritten_input,input=learning_rate")),
        1,
        "the call changed it",
    ),
    "a sample that is newer than its entry": (sample_newer_than_its_entry, 1, "exponents"),
    "another exception than the CPU's": (
        lambda bench: bench.run(op("linalg.multi_dot", "multi_dot:raise", variant="grad", sample="frozen:0")),
        1,
        "could not launch",
    ),
    "wrong values in the CPU's wrong shape": (
        lambda bench: bench.run(op("interpolate.area", "pool2d:scale", sample="data_format=NHWC")),
        1,
        "shape [",
    ),
    "the kernel ran partly on the CPU": (partly_on_the_cpu, 5, "tanh ran partly on the CPU"),
    "another kernel stood in": (
        lambda bench: bench.run(op(Op("tanh", np.tanh, kernel="exp"))),
        5,
        "exp was never launched: tanh stood in",
    ),
    "labels in a dict": (
        labels_by_keyword("pytest", "-m", "sim", FP32, "--parity-mode=eager"),
        1,
        "the loss is the model's output",
    ),
    "the same, for parity check": (labels_by_keyword("parity", "check", "test_model.py:build"), 1, "cross_entropy"),
    "going on from a finished run": (continued({}, {"PARITY_SIM_FAULTS": "tanh:scale"}), 1, "kept 0 results"),
    "going on with another device": (
        continued({"TROUBLE": "kill"}, {"PARITY_SIM_FAULTS": "tanh:scale"}),
        4,
        "device variables",
    ),
    "going on with other arithmetic": (
        continued({"TROUBLE": "kill"}, {}, ["--parity-arithmetic=tf32"]),
        4,
        "arithmetic",
    ),
    "an old report outlives a killed run": (killed_before_its_first_result, 4, "cut short"),
    "a test errors outside a check": (merged(TROUBLE="raise"), 1, "failed outside any check: ZeroDivisionError"),
    "shards with other options": (merged("--parity-arithmetic=tf32"), 4, "arithmetic"),
    "a failure becomes a crash": (compared("tanh:scale", "tanh:crash"), 1, "was fail, now crash"),
    "kernels that eager mode never launches, at smoke": (kernels_of_views, 1, "kernel transpose on sim"),
    "a mistyped setting": (mistyped_setting, 4, "Did you mean 'parity_device'"),
    "a mistyped marker": (command("-m", "cpu or nup", *TANH), 4, "Did you mean 'npu'"),
    "the arithmetic of a device that gives zeros": (
        lambda bench: bench.project.parity("arithmetic", "--device=sim", PARITY_SIM_FAULTS="*:zero"),
        1,
        "No declaration can explain this",
    ),
    "arithmetic declared for another kernel": (declared_for_another_kernel, 1, "tf32 in matmul"),
}


@pytest.mark.parametrize("row", ROWS)
def test_it_is_red(row, pool, project, monkeypatch):
    scenario, status, words = ROWS[row]
    seen = scenario(Bench(pool, project, monkeypatch))
    if not isinstance(seen, subprocess.CompletedProcess):
        seen = subprocess.CompletedProcess([], exit_status(Run([seen], Asked(["sim"]))).status, seen.describe(most=99))
    assert (seen.returncode, words in seen.stdout) == (status, True), seen.stdout
