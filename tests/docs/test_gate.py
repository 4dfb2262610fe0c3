"""docs/vendor/gate.md, followed to the letter on a plug-in with planted faults. Only the selection is narrowed."""

import re
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FAULTS = "tanh:scale,factor=1.01;exp_grad:tail"
NARROWED = "-m op --parity-op=tanh,exp,cos,log_softmax --parity-dtype=fp32 --parity-mode=eager"


@pytest.fixture
def shell(shell):
    return partial(shell, PARITY_SIM_FAULTS=FAULTS, PYTEST_ADDOPTS=NARROWED)


def verdicts(project, folder):
    return {result["id"]: result["verdict"] for result in project.results(folder)}


def test_the_page_leads_to_a_gate_that_is_green_until_something_gets_worse(project, blocks, shell):
    for language, block in blocks("docs/vendor/gate.md"):
        if language == "ini":
            with open(project.path / "pytest.ini", "a") as settings:
                settings.write(block)
        for command in re.findall(r"^\$ (.*)", block, re.MULTILINE):
            done = shell(command)
            assert done.returncode == command.endswith("# exits 1"), (command, done.stdout)
            assert command != "parity devices" or re.search(r"^mydev +found", done.stdout, re.MULTILINE)

    serial = verdicts(project, "report")
    assert set(serial.values()) == {"pass", "known", "inherited"}
    assert {script.name for script in (project.path / "report/repro").iterdir()} == {
        "tanh_mydev.py",
        "exp_grad_mydev.py",
    }
    assert shell("parity run -n 2 --parity-report parallel").returncode == 0
    assert shell(f"parity record bundle {NARROWED.removeprefix('-m op')}").returncode == 0
    assert shell("parity run --parity-bundle=bundle --parity-report recorded").returncode == 0
    assert verdicts(project, "parallel") == verdicts(project, "merged") == verdicts(project, "recorded") == serial

    worse = shell("parity run --parity-report worse", PARITY_SIM_FAULTS=FAULTS.replace("1.01", "1.02") + ";cos:row")
    assert worse.returncode == 1
    assert {result["kernel"] for result in project.results("worse") if result["verdict"] == "fail"} == {"tanh", "cos"}
    assert shell("parity diff report worse").returncode == 1


@pytest.mark.parametrize(("service", "index"), [("github", "SHARD"), ("gitlab", "CI_NODE_INDEX")])
def test_the_commands_of_each_ci_example(project, shell, service, index):
    project.write("pytest.ini", "[pytest]\nparity_device = cpu\n")
    run, merge = re.findall(r"- (?:run: )?(parity .*)", (ROOT / f"examples/ci/{service}.yml").read_text())
    for shard in ("1", "2"):
        assert shell(merge).returncode == 4
        assert shell(run, CI_NODE_TOTAL="2", **{index: shard}).returncode == 0
    assert shell(merge).returncode == 0
    assert len(project.results()) >= 8
    assert (project.path / "shard-2/junit.xml").is_file()
