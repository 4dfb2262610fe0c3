"""Ways for a user's own script, model or op to exit 0 on a wrong device. Each is a row, as in `test_false_greens`."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from parity.backends.sim.backend import sim

SCRIPTS = Path(__file__).with_name("scripts.py")
NO_PRODUCTS = {"PARITY_SIM_WITHOUT": "matmul,matmul_grad,fc"}
OWN_TESTS = """
import numpy as np, paddle, pytest
from scripts import X, group_norm

pytestmark = pytest.mark.parity(modes="eager", precisions="fp32")

def test_model(parity):
    parity.train(group_norm, [X], loss=lambda output: output.square().mean(), steps=2)

def test_op(parity):
    parity.op(lambda x: paddle.tanh(x), np.sin, grad=False)
"""


def python(script):
    return [sys.executable, str(SCRIPTS), *shlex.split(script)]


def watch(script, faults="", *options, **env):
    arguments = ("watch", "--device=sim", *options, "--", *python(script))
    return lambda project: project.parity(*arguments, PARITY_SIM_FAULTS=faults, **env)


def piped(script, faults="", *options):
    arguments = ("watch", "--device=sim", *options, "--", "sh", "-c", f"{shlex.join(python(script))} | cat")
    return lambda project: project.parity(*arguments, PARITY_SIM_FAULTS=faults)


def model(command, name, faults="", *options, **env):
    arguments = (command, f"{SCRIPTS}:{name}", "--input=4,3,6,6", "--device=sim", *options)
    return lambda project: project.parity(*arguments, PARITY_SIM_FAULTS=faults, **env)


def own_test(name):
    def scenario(project):
        project.write("scripts.py", SCRIPTS.read_text())
        project.write("test_own.py", OWN_TESTS)
        return project.pytest("-m", "sim", "-k", name)

    return scenario


def accept(project, scenario, status):
    """Run the scenario, list what it finds as known, and see that it is then green."""
    assert scenario("--report=report")(project).returncode == status
    assert project.parity("known", "update", "report", "--file=known.toml").returncode == 0
    rerun = scenario("--known=known.toml")(project)
    assert rerun.returncode == 0, rerun.stdout


def after_accepting(first, second, status=1):
    def scenario(project):
        accept(project, first, status)
        return second("--known=known.toml")(project)

    return scenario


def killed_while_a_kernel_hangs(project):
    sim()
    command = [sys.executable, "-m", "parity", "watch", "--device=sim", "--record=rec", "--", *python("train")]
    env = {**os.environ, "PARITY_SIM_FAULTS": "tanh_grad:hang", "PARITY_SIM_LOG": "launches"}
    recorder = subprocess.Popen(command, cwd=project.path, env=env, start_new_session=True)
    launches = project.path / "launches"
    while recorder.poll() is None and not (launches.exists() and "tanh_grad" in launches.read_text()):
        time.sleep(0.1)
    os.killpg(recorder.pid, signal.SIGKILL)
    recorder.wait()
    return project.parity("watch", "--from=rec")


def copied_in_part(project):
    project.write("two.sh", f"{shlex.join(python('stray_op'))}; {shlex.join(python('stray_op'))}")
    assert project.parity("watch", "--device=sim", "--record=rec", "--", "sh", "two.sh").returncode == 0
    next((project.path / "rec").glob("*.calls")).unlink()
    return project.parity("watch", "--from=rec")


DOUBLED = "conv2d:scale"
AS_ON_CPU = "Paddle's CPU is wrong in the same way"
ROWS = {
    "a graph in Paddle 2's IR": (watch("static_program", DOUBLED, FLAGS_enable_pir_api="0"), 5, "a static program"),
    "the first steps overflow": (watch("overflowing 5", "momentum:no_update", "--stop"), 1, "kernel momentum"),
    "every step overflows": (watch("overflowing 8", "momentum:no_update"), 5, "every watched step overflowed"),
    "a kernel first runs in evaluation": (watch("evaluation", "softmax:scale"), 1, "kernel softmax"),
    "a frozen layer is unfrozen later": (watch("unfrozen_later", "conv2d_grad:zero"), 1, "kernel conv2d_grad"),
    "later calls that resemble earlier ones": (
        watch("lookalikes_later", "exp:scale;concat@float32:scale"),
        1,
        "inputs): exp, concat",
    ),
    "a gradient kernel writes to a weight": (
        watch("train", "matmul_grad:overwritten_input,input=y"),
        1,
        "kernel matmul_grad",
    ),
    "an update writes to its rate": (watch("train", "sgd:overwritten_input,input=learning_rate"), 1, "kernel sgd"),
    "wrong indices beside right values": (
        watch("indices", "kthvalue:garbled,output=indices;max_pool2d_with_index:garbled,output=mask"),
        1,
        "inputs): kthvalue, max_pool2d_with_index",
    ),
    "zeros between the slopes of a kink": (watch("on_kinks", "grid_sample_grad:zero,output=1"), 5, "zeros pass"),
    "a second result that has no truth": (watch("unjudged_indices"), 5, "only the first of its results"),
    "a dropout drops everything, in watch": (watch("train_with_dropout", "dropout:zero"), 1, "the share that it drops"),
    "a dropout drops everything, in check": (
        model("check", "with_dropout", "dropout:zero;dropout_grad:zero", "--mode=eager", "--dtype=fp32"),
        1,
        "the share that it drops",
    ),
    "the shell turns off the log": (watch("train", "tanh:scale", GLOG_minloglevel="2"), 1, "kernel tanh"),
    "a stray op beside a model on the CPU": (watch("on_the_cpu"), 5, "the model ran on the CPU: conv2d"),
    "no product on the device, in watch": (watch("train_linears", **NO_PRODUCTS), 5, "ran on the CPU: matmul"),
    "no product on the device, in check": (model("check", "linears", **NO_PRODUCTS), 5, "matmul fell back"),
    "no product on the device, in infer": (model("infer", "linears", **NO_PRODUCTS), 5, "fell back to the CPU"),
    "a crash behind a pipe": (piped("train", "tanh_grad:crash"), 1, "the script died in tanh_grad"),
    "the same, after the watched steps": (
        piped("train", "tanh_grad:crash,after=3"),
        1,
        "the script died in tanh_grad",
    ),
    "the same, while only recording": (piped("train", "tanh_grad:crash", "--record=rec"), 1, "died in tanh_grad"),
    "an exception behind a pipe": (piped("uncaught"), 1, "ended in ValueError: no more data"),
    "a recording that was killed": (killed_while_a_kernel_hangs, 1, "unfinished, and ends in tanh_grad"),
    "a recording that was copied in part": (copied_in_part, 1, "bytes that were recorded"),
    "the CPU shares it, in watch": (watch("train_group_norm"), 1, "Paddle's CPU kernel has the same fault"),
    "the CPU shares it, in check": (model("check", "group_norm"), 1, "kernel group_norm_grad"),
    "the CPU shares it, in a user's test": (own_test("test_model"), 1, AS_ON_CPU),
    "the CPU shares it, in a user's op": (own_test("test_op"), 1, AS_ON_CPU),
    "all true outputs are zero": (model("infer", "Dead", "relu:zero"), 5, "every true output is zero"),
    "a sixth wrong call, after five known ones": (
        after_accepting(
            lambda *options: watch("six_calls", "exp:scale", *options),
            lambda *options: watch("six_calls", "exp:scale;exp:scale,after=5", *options),
        ),
        1,
        "worse than",
    ),
    "a fault beside an accepted gap": (
        after_accepting(
            lambda *options: watch("unjudged_indices", "", *options),
            lambda *options: watch("unjudged_indices", "exp:scale", *options),
            status=5,
        ),
        1,
        "kernel exp",
    ),
    "another gap than the accepted one": (
        after_accepting(
            lambda *options: model("infer", "Dead", "", *options),
            lambda *options: model("infer", "Dead", "", *options, "--dtype=fp32,fp16"),
            status=5,
        ),
        5,
        "float16 was not put to the test",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS)
def test_it_is_red(row, project):
    scenario, status, words = ROWS[row]
    seen = scenario(project)
    assert (seen.returncode, words in seen.stdout) == (status, True), seen.stdout


@pytest.mark.slow
@pytest.mark.parametrize("script", ["evaluation", "overflowing 5", "indices", "tied_weights", "on_kinks"])
def test_an_honest_device_has_no_gap(script, project):
    seen = watch(script)(project)
    assert seen.returncode == 0, seen.stdout
