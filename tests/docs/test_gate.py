"""The vendor's first run and the gate in CI, followed to the letter on a plug-in `mydev` with planted faults."""

import re
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NARROWED = "--parity-op=erf,exp,cos,rsqrt,log_softmax --parity-dtype=fp32 --parity-mode=eager"


def on_mydev(block):
    """A block of the page as it reads for a real plug-in in place of sim."""
    return re.sub(r"(?<![a-z])sim\b(?! +simulated)( \(simulated\))?", "mydev", block)


def verdicts(project, folder):
    return {result["id"]: result["verdict"] for result in project.results(folder)}


@pytest.mark.slow
def test_the_pages_lead_to_a_gate_that_is_green_until_something_gets_worse(project, blocks, shell, assert_shown):
    (_, export), *steps = blocks("docs/vendor/README.md")
    faults = re.fullmatch(r'\$ export PARITY_SIM_FAULTS="(.*)"\n', export)[1]
    shell = partial(shell, PARITY_SIM_FAULTS=faults)
    for language, block in [*steps, *blocks("docs/vendor/gate.md")]:
        if language == "ini":
            with open(project.path / "pytest.ini", "a") as settings:
                settings.write(on_mydev(block))
        for command in re.findall(r"^\$ (.*)", block, re.MULTILINE):
            done = shell(command)
            assert done.returncode == command.endswith("# exits 1"), (command, done.stdout)
            assert command != "parity devices" or re.search(r"^mydev +found", done.stdout, re.MULTILINE)
        if language == "output":
            assert_shown(on_mydev(block), done.stdout)

    serial = verdicts(project, "report")
    assert set(serial.values()) == {"pass", "known", "inherited"}
    assert {script.name for script in (project.path / "report/repro").iterdir()} == {
        "erf_mydev.py",
        "cos_mydev.py",
        "exp_grad_mydev.py",
    }
    assert shell("parity run -n 2 --parity-report parallel").returncode == 0
    assert shell(f"parity record bundle {NARROWED}").returncode == 0
    assert shell("parity run --parity-bundle=bundle --parity-report recorded").returncode == 0
    assert verdicts(project, "parallel") == verdicts(project, "merged") == verdicts(project, "recorded") == serial

    worse = shell("parity run --parity-report worse", PARITY_SIM_FAULTS=faults.replace("1.01", "1.02") + ";rsqrt:row")
    assert worse.returncode == 1
    assert {result["kernel"] for result in project.results("worse") if result["verdict"] == "fail"} == {"erf", "rsqrt"}
    assert shell("parity diff report worse").returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize(("service", "index"), [("github", "SHARD"), ("gitlab", "CI_NODE_INDEX")])
def test_the_commands_of_each_ci_example(project, shell, service, index):
    project.write("pytest.ini", "[pytest]\nparity_device = cpu\n")
    shell = partial(shell, PYTEST_ADDOPTS=NARROWED)
    run, merge = re.findall(r"- (?:run: )?(parity .*)", (ROOT / f"examples/ci/{service}.yml").read_text())
    for shard in ("1", "2"):
        assert shell(merge).returncode == 4
        assert shell(run, CI_NODE_TOTAL="2", **{index: shard}).returncode == 0
    assert shell(merge).returncode == 0
    assert len(project.results()) >= 8
    assert (project.path / "shard-2/junit.xml").is_file()
