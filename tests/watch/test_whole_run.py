"""Watching goes on to the end of a run, and costs that run nothing."""

import json
import os
import signal
import sys
from itertools import pairwise

import pytest

from parity.backends.sim.backend import sim
from parity.protocol.recording import Unseen
from parity.watch.recording import Recording, RecordingInfo
from parity.worker.script import output
from parity.worker.script.schedule import Schedule

LONG = """
    import paddle
    from paddle import nn

    class Sharding:
        def __init__(self, inner):
            self.inner = inner

        def step(self):
            self.inner._apply_optimize(None, None, [(weight, weight.grad) for weight in model.parameters()])

    paddle.seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Softsign()), paddle.randn([2, 4])
    optimizer = Sharding(paddle.optimizer.SGD(0.01, parameters=model.parameters()))
    for step in range(201):
        output = model(x)
        loss = (paddle.sin(output) if step == 5 else output).square().mean()
        paddle.exp(paddle.randn([1000 if step == 11 else 2]))
        loss.backward()
        optimizer.step()
        optimizer.inner.clear_grad()
        print(step, float(loss))
    with paddle.no_grad():
        for batch in range(20):
            paddle.cos(model(x))
        for token in range(40):
            paddle.erf(x)
"""
GENERATING = """
    import paddle

    model, x = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Tanh()), paddle.ones([1, 4])
    model.eval()
    for token in range(20):
        x = model(x)
"""
TRAINING = """
    import os, resource, sys, time
    import paddle

    model = paddle.nn.Sequential(paddle.nn.Linear(64, 64), paddle.nn.Tanh())
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for step in range(5):
        model(paddle.ones([8, 64])).mean().backward()
        optimizer.step()
        {}
    print("trained")
"""
VIEW = """
    import resource
    import paddle

    buffer = paddle.to_tensor(__import__("numpy").ones(1 << 25, "float32"))
    views = [buffer._slice(64 * i, 64 * i + 64) for i in range(3)]
    paddle.add(*[paddle.ones([64])] * 2)
    resident = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
    before, results = resident(), []
    for view in views:
        view.stop_gradient = False
        results.append(paddle.tanh(view))
    print("grew by", (resident() - before) >> 20)
"""


def watch(project, script, faults="", *options):
    project.write("script.py", script)
    arguments = "--device=sim", "--report=report", *options, "--", sys.executable, "script.py"
    return project.start("parity", "watch", *arguments, PARITY_SIM_FAULTS=faults)


def ended(process):
    said = process.communicate()[0]
    return process.returncode, said


def report(project):
    return json.loads((project.path / "report" / "report.json").read_text())


def first_wrong_steps(project):
    return {result["kernel"]: result["details"]["step"] for result in project.results() if result["verdict"] != "pass"}


def test_no_stretch_of_a_run_is_left_out_and_few_steps_are_watched():
    watched = [step for step in range(5000) if Schedule(None).has(step)]
    assert watched[:5] == [0, 1, 2, 4, 8] and sum(step < 1000 for step in watched) < 20
    assert all(later <= max(1.25 * step, step + 64) for step, later in pairwise(watched))
    assert [step for step in range(9) if Schedule(range(4, 6)).has(step)] == [4, 5]


@pytest.mark.slow
def test_late_faults_are_found_with_no_option_and_each_steps_loss_is_kept(project):
    faults = "softsign_grad:scale,after=150;sin_grad:scale;exp:scale,above=500;cos:scale,after=10;erf:scale,after=20"
    status, said = ended(watch(project, LONG, faults))
    assert status == 1 and first_wrong_steps(project) == {
        "sin_grad": 5,
        "exp": 11,
        "softsign_grad": 192,
        "cos": 201,
        "erf": 201,
    }
    (rank,) = report(project)["environment"]["watch"]["ranks"]
    assert len(rank["losses"]) == 201 and all(f"\n{step} {loss}\n" in said for step, loss in rank["losses"][1:])


@pytest.mark.slow
def test_a_script_with_no_optimizer_has_steps_too(project):
    assert ended(watch(project, GENERATING, "tanh:scale,after=10"))[0] == 1
    assert first_wrong_steps(project) == {"tanh": 16}


def test_a_recording_that_cannot_be_written_stops_the_watching_and_not_the_script(project):
    status, said = ended(watch(project, TRAINING.format("resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, -1))")))
    assert status == 5 and "\ntrained\n" in said and "had to stop while the script went on: File too large" in said


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_a_fault_that_was_printed_is_in_the_report_however_watching_ends(project, number):
    sim()
    waiting = "while step == 3 and not os.path.exists('go'): time.sleep(0.05)"
    process = watch(project, TRAINING.format(waiting), "tanh:scale")
    assert any("tanh went wrong" in line for line in process.stdout)
    process.send_signal(number)
    process.wait()
    project.write("go", "")
    assert report(project)["findings"][0]["kernel"] == "tanh"
    assert report(project)["finished"] == (number == signal.SIGHUP)
    assert ("trained" in process.stdout.read()) == (number == signal.SIGKILL)


@pytest.mark.slow
def test_reading_a_view_does_not_copy_its_allocation(project):
    status, said = ended(watch(project, VIEW))
    assert status == 0 and int(said.partition("grew by")[2].split()[0]) < 64


def test_the_recording_takes_bounded_room_whether_or_not_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_PART_BYTES", 200)
    monkeypatch.setitem(sys.modules, "paddle", type(os)("paddle"))
    sys.modules["paddle"].__version__ = "3.3.1"
    recording = Recording.create(tmp_path, RecordingInfo([], "sim", "sim", True, []), is_kept=False)
    (tmp_path / "reader").touch()
    writer, names = output.Output(str(tmp_path), str(tmp_path / "reader")), []
    for number in range(200):
        writer.write(Unseen(str(number), ""))
        names += [entry.name for _, entry in recording.unread_entries()]
    assert names == list(map(str, range(200))) and len(list(tmp_path.glob("*.calls"))) == 1
    with pytest.raises(OSError, match="nothing is reading"):
        for _ in range(200):
            writer.write(Unseen("", ""))
