"""Each way of running a model: an honest device passes, and a fault of 1% is named with its kernel and its line."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from parity.backends.sim.backend import sim

WAYS = Path(__file__).with_name("ways.py")
GRAPHS = ["to_static", "sot", "loaded", "predictor", "static"]
EAGER = ["threads", "processes", "recomputed", "distributed_tensors"]
LINES = {
    kernel: number
    for number, line in enumerate(WAYS.read_text().splitlines(), 1)
    for kernels in re.findall(r"\S  # ([\w, ]+)$", line)
    for kernel in kernels.split(", ")
}


def losses(output):
    return re.findall(r"^loss .*", output, re.MULTILINE)


def judged(project, ways, faults):
    """The recording is judged with no device, which saves the diagnosis."""
    arguments = "--device=sim", "--record=rec", "--", sys.executable, WAYS, *ways
    recorded = project.parity("watch", *arguments, PARITY_SIM_FAULTS=faults)
    assert recorded.returncode == 0, recorded.stdout
    return project.parity("watch", "--from=rec", "--report=report")


@pytest.mark.slow
def test_an_honest_device_passes_and_the_losses_are_the_same_to_the_bit(project):
    plain = subprocess.Popen(
        [sys.executable, WAYS, *GRAPHS], cwd=project.path, env={**os.environ, **sim().env}, stdout=subprocess.PIPE
    )
    ran = project.parity("watch", "--device=sim", "--report=report", "--", sys.executable, WAYS, *GRAPHS, *EAGER)
    assert ran.returncode == 0, ran.stdout
    assert losses(ran.stdout)[:6] == losses(plain.communicate()[0].decode()) and "kernel key" not in ran.stdout
    assert {result["name"] for result in project.results()} >= {kernel.removesuffix("_grad") for kernel in LINES}


@pytest.mark.slow
def test_each_fault_is_named_with_its_line(project):
    ran = judged(project, GRAPHS + EAGER, ";".join(f"{kernel}:scale,factor=1.01" for kernel in LINES))
    wrong = [result for result in project.results() if result["verdict"] != "pass"]
    blamed = {result["kernel"]: (result["details"].get("file"), result["details"].get("line")) for result in wrong}
    assert (ran.returncode, blamed) == (1, {kernel: (str(WAYS), line) for kernel, line in LINES.items()})


@pytest.mark.slow
@pytest.mark.parametrize(("way", "kernel", "right"), [("loaded", "sigmoid", 1), ("to_static", "softsign_grad", 3)])
def test_a_fault_that_only_the_scripts_own_run_of_a_graph_has_is_not_green(project, way, kernel, right):
    ran = judged(project, [way], f"{kernel}:scale,factor=1.01,after={right}")
    assert ran.returncode == 5 and "other results when it was run again" in ran.stdout
    assert json.loads((project.path / "report" / "report.json").read_text())["findings"] == []
