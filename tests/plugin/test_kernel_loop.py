"""What a kernel's developer sees: the table, the rerun command, reproducers on request, and the time left."""

import os
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

from parity.plugin.progress import Progress

ONE_DTYPE = ("--parity-device=sim", "--parity-mode=eager", "--parity-dtype=float32")


def line_with(start, output):
    return next(line.strip().removeprefix(start) for line in output.splitlines() if line.strip().startswith(start))


def test_a_failure_reruns_alone_with_its_cause_and_leaves_the_report_whole(project):
    faults = {"PARITY_SIM_FAULTS": "layer_norm:unstable_variance"}
    done = project.parity("run", *ONE_DTYPE, "--parity-op=layer_norm", "--parity-report=report", **faults)
    first = project.results()[0]
    assert (first["name"], first["verdict"]) == ("layer_norm", "fail")
    device, cpu = (first["details"]["ulps"][side] for side in ("device", "cpu"))
    assert device["worst_sample"] == "offset" and float(device["worst"]) > 10 * cpu["worst"] > 0
    assert line_with("FAIL ", done.stdout).startswith("layer_norm on sim")
    program, *arguments = shlex.split(line_with("rerun: ", done.stdout))
    rerun = project.run(program, *arguments, **faults)
    (alone,) = project.results("report/rerun")
    assert (project.results()[0], alone["cause"]) == (first, "one-pass variance")
    assert project.parity("known", "update", "report/rerun", "--prune").returncode == 4
    assert (rerun.returncode, alone["id"], alone["details"]["samples"]) == (1, first["id"], 1)


@pytest.mark.slow
def test_each_finding_of_one_check_has_a_line_that_reproduces_it(project):
    faults = {"PARITY_SIM_FAULTS": "erf:scale,factor=1.01;erf:swallow_nan;erf:raise,above=20000"}
    done = project.parity("run", *ONE_DTYPE, "--parity-op=erf", "-k", "not grad", "--parity-report=report", **faults)
    blames = project.results()[0]["blames"]
    assert len({blame["cause"] for blame in blames}) == len({blame["sample"] for blame in blames}) == 3
    for blame in blames:
        assert f"rerun: {blame['rerun']}\n" in done.stdout
        rerun = project.run(*shlex.split(blame["rerun"]), **faults)
        assert (rerun.returncode, blame["seen"] in rerun.stdout) == (1, True), rerun.stdout


@pytest.mark.slow
def test_an_inherited_result_is_explained_and_has_a_reproducer_on_request(project):
    done = project.parity("run", *ONE_DTYPE, "--parity-op=prod_grad")
    assert "match the mathematics" in done.stdout
    assert "zeros" in line_with("prod grad, on the inputs", done.stdout)
    assert "prod([2, 0, 3])" in line_with("why: ", done.stdout)
    program, *arguments = shlex.split(line_with("for a reproducer: ", done.stdout))
    asked = project.run(program, *arguments, "--parity-sample=[tz][ye]*")
    assert asked.returncode == 0
    script = subprocess.run([sys.executable, line_with("reproducer: ", asked.stdout)], capture_output=True, text=True)
    assert (script.returncode, "got nan" in script.stdout) == (1, True)


@pytest.mark.slow
def test_the_reproducer_of_a_right_sample_fails_once_the_kernel_is_wrong(project):
    asked = project.parity("run", *ONE_DTYPE, "--parity-op=erf", "--parity-sample=typical", "--parity-report=report")
    script = line_with("reproducer: ", asked.stdout)

    def status(faults):
        env = {**os.environ, "PARITY_SIM_FAULTS": faults}
        return subprocess.run([sys.executable, script], env=env, capture_output=True).returncode

    assert (status(""), status("erf:scale,factor=1.001")) == (0, 1)


def test_the_time_left_weighs_a_training_run_more_than_an_op():
    written, now = [], [0.0]
    terminal = SimpleNamespace(write=written.append)
    progress = Progress(SimpleNamespace(pluginmanager=SimpleNamespace(get_plugin=lambda _: terminal)), lambda: now[0])
    ids = [*(f"t.py::test_op[{i}]" for i in range(20)), "t.py::test_training[a]"]
    progress.pytest_xdist_node_collection_finished(ids)
    for name in ids[:20]:
        now[0] += 1
        progress.pytest_runtest_logreport(SimpleNamespace(nodeid=name, when="teardown", parity_results=""))
    assert written == ["\nparity: 15 of 21 tests, about 25 s left\n"]
