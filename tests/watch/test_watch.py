import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from parity.backends.sim.backend import sim
from parity.cli import main

SCRIPT = Path(__file__).with_name("train.py")
SMALL = """
    import os, sys
    import paddle

    x = paddle.to_tensor([[1.0, 2.0, 3.0]], stop_gradient=False)
    {}
"""


def watch(project, *arguments, faults=""):
    ran = project.parity("watch", "--device", "sim", "--report", "report", *arguments, PARITY_SIM_FAULTS=faults)
    return ran, json.loads((project.path / "report" / "report.json").read_text())


def losses(output):
    return re.findall(r"^loss .*", output, re.MULTILINE)


def line_of(text):
    return next(number for number, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line)


@pytest.mark.parametrize("precision", ["float32", "amp"])
def test_an_honest_device_passes_and_the_losses_are_the_same_to_the_bit(project, precision):
    on_sim = f"import paddle, runpy; paddle.set_device({sim().device!r}); runpy.run_path({str(SCRIPT)!r})"
    plain = subprocess.Popen(
        [sys.executable, "-c", on_sim, precision], env={**os.environ, **sim().env}, stdout=subprocess.PIPE, text=True
    )
    ran, report = watch(project, "--", sys.executable, SCRIPT, precision)
    assert ran.returncode == 0, ran.stdout
    assert losses(ran.stdout) == losses(plain.communicate()[0]) and len(losses(ran.stdout)) == 6
    assert "kernel key" not in ran.stdout and "backend:" not in ran.stdout
    (rank,) = report["environment"]["watch"]["ranks"]
    assert rank["steps"] == [0, 1, 2, 4] and set(rank["not_judged"]) <= {"gaussian", "uniform"}
    assert {result["verdict"] for result in report["results"]} == {"pass"}
    by_the_cpu = [result for result in report["results"] if "CPU" in str(result["details"]["truth"])]
    assert [result["id"] for result in by_the_cpu if "float" in result["precision"]] == []
    if precision == "amp":
        assert rank["first_not_finite"]["under_loss_scaler"] and "an honest overflow" in ran.stdout
    else:
        assert rank["first_not_finite"] is None


def test_each_of_several_faults_is_named_with_its_place_and_nothing_downstream_is(project):
    faults = {
        "conv2d": "half_accumulator",
        "batch_norm_grad": "scale,output=bias_grad,factor=1.05",
        "concat_grad": "row",
        "embedding_grad": "scale,factor=1.01",
        "softmax": "scale,factor=1.001",  # its gradient kernel starts from that result
        "adamw": "bias_correction",
    }
    planted = ";".join(f"{kernel}:{fault}" for kernel, fault in faults.items())
    ran, report = watch(project, "--steps=1", "--stop", "--", sys.executable, SCRIPT, faults=planted)
    assert ran.returncode == 1 and len(losses(ran.stdout)) == 1, ran.stdout
    assert {finding["kernel"] for finding in report["findings"]} == set(faults)
    first = report["results"][0]
    where = {name: first["details"][name] for name in ("step", "layer", "file", "line")}
    assert where == {"step": 0, "layer": "stem.0 (Conv2D)", "file": str(SCRIPT), "line": line_of("self.stem(images)")}
    assert (first["kernel"], first["cause"]) == ("conv2d", "half accumulator")
    repro = [sys.executable, project.path / "report" / first["repro"]]
    statuses = [subprocess.Popen(repro, env={**os.environ, "PARITY_SIM_FAULTS": faults}) for faults in (planted, "")]
    assert [status.wait() for status in statuses] == [1, 0]


@pytest.mark.slow
def test_a_fault_that_only_a_late_step_has_is_found_there_through_a_shell_script(project):
    project.write("run.sh", f'cd "{SCRIPT.parent}" && "{sys.executable}" -m train')
    ran, report = watch(project, "--start=4", "--steps=1", "--", "sh", "run.sh", faults="gelu:scale,after=4")
    assert ran.returncode == 1 and len(losses(ran.stdout)) == 6, ran.stdout
    assert [finding["kernel"] for finding in report["findings"]] == ["gelu"]
    assert report["results"][0]["details"]["step"] == 4


def test_a_recording_is_judged_elsewhere_and_a_damaged_one_is_refused(project, capsys):
    project.write("small.py", SMALL.format("paddle.log(paddle.tanh(x) * 0).sum(); paddle.exp(x).sum().backward()"))
    command = "watch", "--device=sim", "--record=rec", "--", sys.executable, "small.py"
    assert project.parity(*command, PARITY_SIM_FAULTS="exp_grad:scale").returncode == 0
    recording = project.path / "rec"
    assert main(["watch", "--from", str(recording), "--report", str(project.path / "report")]) == 1
    said = capsys.readouterr().out
    assert "the first NaN or infinity came from log" in said and "Honest arithmetic gives one too" in said
    assert (project.results()[0]["kernel"], project.results()[0]["cause"]) == ("exp_grad", "a constant factor")

    (calls,) = recording.glob("*.calls")
    whole = calls.read_bytes()
    damages = {
        "ends inside an entry": (1, whole[:-3]),
        "not an op that can be recorded": (4, whole.replace(b'"tanh",{', b'"save",{')),
        "cannot be sent": (4, whole.replace(b'"array","float32"', b'"array","object" ')),
        "shorter than it says": (4, whole[:8] + struct.pack("<Q", 1 << 60) + whole[16:]),
    }
    for message, (status, content) in damages.items():
        calls.write_bytes(content)
        assert main(["watch", "--from", str(recording)]) == status
        assert message in "".join(capsys.readouterr())
    shutil.rmtree(recording)
    assert main(["watch", "--from", str(recording)]) == 4


def test_a_script_whose_ops_are_all_on_the_cpu_exits_5_and_says_why(project):
    project.write("small.py", SMALL.format("paddle.set_device('cpu'); paddle.tanh(paddle.ones([2]))"))
    ran, _ = watch(project, "--", sys.executable, "small.py")
    assert ran.returncode == 5, ran.stdout
    assert "ran on the CPU: full, tanh" in ran.stdout


@pytest.mark.slow
def test_a_kernel_that_the_device_lacks_is_a_fallback(project, monkeypatch):
    monkeypatch.setenv("PARITY_SIM_WITHOUT", "tanh")
    project.write("small.py", SMALL.format("paddle.tanh(x)"))
    ran, report = watch(project, "--", sys.executable, "small.py")
    assert ran.returncode == 5 and report["results"][0]["verdict"] == "fallback"


@pytest.mark.slow
def test_a_scripts_failure_passes_through_and_a_crash_names_its_kernel(project):
    project.write("small.py", SMALL.format("paddle.tanh(x); print('no data', file=sys.stderr); sys.exit(7)"))
    ran, report = watch(project, "--", sys.executable, "small.py")
    assert ran.returncode == 7 and "no data" in ran.stdout and report["errors"]
    ran, report = watch(project, "--", sys.executable, "small.py", faults="tanh:crash")
    assert ran.returncode == 139 and [(finding["kernel"], finding["cause"]) for finding in report["findings"]] == [
        ("tanh", "crashes")
    ]


def test_a_kernel_that_raises_is_named_and_a_call_that_the_cpu_refuses_too_is_not(project):
    calls = ["paddle.tanh(x)", "paddle.matmul(x, x)", "paddle.exp(x).sum().backward()"]
    body = f"for call in {calls}:\n        with __import__('contextlib').suppress(Exception): eval(call)"
    project.write("small.py", SMALL.format(body))
    _, report = watch(project, "--", sys.executable, "small.py", faults="tanh:raise;exp_grad:raise")
    assert {(finding["kernel"], finding["cause"]) for finding in report["findings"]} == {
        ("tanh", "raises"),
        ("exp_grad", "raises"),
    }


@pytest.mark.slow
def test_a_finding_names_its_rank(project):
    """Each rank is a process that a launcher starts, and that Paddle's variable tells its number."""
    project.write("small.py", SMALL.format("paddle.tanh(x)"))
    rank = f'"{sys.executable}" small.py'
    project.write(
        "launch.sh", f"PADDLE_TRAINER_ID=0 {rank} & PADDLE_TRAINER_ID=1 PARITY_SIM_FAULTS=tanh:scale {rank}; wait"
    )
    ran, report = watch(project, "--", "sh", "launch.sh")
    verdicts = [(result["details"]["rank"], result["verdict"]) for result in report["results"]]
    assert verdicts == [(0, "pass"), (1, "fail")] and "rank 1, " in ran.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device=sim"], "give either a command"),
        (["--", "python"], "name one device"),
        (["--device=sim", "--steps=0", "--", "python"], "at least 1"),
        (["--device=sim", "--", "no-such-program"], "no such executable"),
        (["--device=ipu", "--", "sh"], "runs only graphs"),
    ],
)
def test_bad_usage_names_its_cause(arguments, message, capsys):
    assert main(["watch", *arguments]) == 4
    assert message in capsys.readouterr().err
