"""Each kernel that a user's own model or op launches is garbled in turn, and the command must then not exit 0."""

import random
import sys
from pathlib import Path

import pytest

MODELS = Path(__file__).with_name("models.py")
NET = ("models.py:Net", "--input=4,3,8,8", "--device=sim")
COMMANDS = {
    "op": ("pytest", "-m", "sim", "models.py::test_op"),
    "train": ("pytest", "-m", "sim", "models.py::test_train"),
    "check": ("parity", "check", *NET, "--mode=eager", "--dtype=fp32", "--steps=2"),
    "infer": ("parity", "infer", *NET),
    "watch": ("parity", "watch", "--device=sim", "--", sys.executable, "models.py"),
}
REPLACED = dict.fromkeys(["gaussian", "uniform"], "the reference's initial weights replace these draws")
EXCEPTIONS = {
    "op": {"full": "here it fills only the gradients of empty tensors"},
    "train": REPLACED,
    "check": REPLACED,
    "watch": dict.fromkeys(["gaussian", "uniform"], "a random draw has no one right answer"),
}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_garbled_kernel_turns_the_command_red(command, project, pytestconfig):
    project.write("models.py", MODELS.read_text())
    honest = project.run(*COMMANDS[command], PARITY_SIM_LOG="launches")
    assert honest.returncode == 0, honest.stdout
    launched = {line.split()[0] for line in (project.path / "launches").read_text().splitlines()}
    kernels = sorted(launched - EXCEPTIONS.get(command, {}).keys())
    kernels = kernels if pytestconfig.option.whole else random.Random(0).sample(kernels, 1)
    runs = {kernel: project.run(*COMMANDS[command], PARITY_SIM_FAULTS=f"{kernel}:garbled") for kernel in kernels}
    print(f"{command}:", *(f"{kernel}={run.returncode}" for kernel, run in runs.items()))
    assert [kernel for kernel, run in runs.items() if run.returncode not in (1, 5)] == []
