"""Each launch of ordinary training belongs to exactly one observation, also if Paddle makes it outside any call."""

import json
import sys
from collections import Counter

import pytest

from parity.protocol.recording import Observation, Tally
from parity.watch.recording import Recording

TRAINING = """
    import paddle
    from paddle import nn

    paddle.seed(0)
    linear, lstm, x = nn.Linear(24, 24), nn.LSTM(24, 4), paddle.randn([2, 3, 24])
    parameters = [*linear.parameters(), *lstm.parameters()]
    optimizer = paddle.optimizer.SGD(0.1, parameters=parameters, grad_clip=nn.ClipGradByGlobalNorm(0.1))
    for scale in (2.0**30, 8.0):
        scaler = paddle.amp.GradScaler(init_loss_scaling=scale)
        for micro_batch in range(2):
            with paddle.amp.auto_cast():
                shared = linear(linear(x)).astype("float32")
            shared.register_hook(lambda gradient: gradient / 2)
            twice, once, unused = shared.split(3, -1)
            joined = paddle.concat([twice, twice.tanh(), once.clone()], -1) * shared[:] + paddle.stack([shared] * 2)[0]
            scaler.scale(lstm(joined)[0].square().mean()).backward()
        scaler.step(optimizer)
        optimizer.clear_grad()
    paddle.metric.accuracy(x[0], paddle.to_tensor([[1], [2], [3]]), 12)
"""
LARGE = """
    import paddle

    x = paddle.rand([2100, 4000])
    x.stop_gradient = False
    (x.mean() + paddle._C_ops.squared_l2_norm(x[:600]).sum()).backward()
"""
SUMMED = """
    import paddle

    x = paddle.to_tensor([[1.0, 2.0, 3.0]], stop_gradient=False)
    {}
"""


def unaccounted(project, script):
    """Records the script. Returns the launches that it leaves over, or has counted twice, and the harmless ones."""
    project.write("script.py", script)
    assert project.parity("watch", "--device=sim", "--record=rec", "--", sys.executable, "script.py").returncode == 0
    left, harmless = Counter(), set()
    for _, entry in Recording.open(project.path / "rec").unread_entries():
        if isinstance(entry, Tally):
            left.update(dict(entry.launches))
            for launch, count, _ in entry.harmless:
                left[launch] -= count
                harmless.add(launch.kernel)
        elif isinstance(entry, Observation) and not entry.repeats_launch:
            left.subtract(entry.launches)
    return {launch.kernel: count for launch, count in left.items() if count}, harmless


def wrong_kernels(project, script, faults):
    project.write("script.py", script)
    arguments = "--device=sim", "--record=rec", "--", sys.executable, "script.py"
    assert project.parity("watch", *arguments, PARITY_SIM_FAULTS=faults).returncode == 0
    ran = project.parity("watch", "--from=rec", "--report=report")
    results = json.loads((project.path / "report" / "report.json").read_text())["results"]
    assert ran.returncode == int(bool(faults)), ran.stdout
    return {result["id"].split(":")[1].split("-")[0] for result in results if result["verdict"] == "fail"}


def test_an_honest_device_leaves_no_launch_over_and_passes(project):
    left, harmless = unaccounted(project, TRAINING)
    assert left == {} and harmless == {"gaussian", "uniform", "add_grad", "matmul_grad"}
    ran = project.parity("watch", "--from=rec")
    assert ran.returncode == 0, ran.stdout


def test_an_overflow_that_no_scaler_skips_is_not_harmless(project):
    left, harmless = unaccounted(project, SUMMED.format("(x.tanh() * 1e30 * 1e30).sum().backward()"))
    assert (left, harmless) == ({"tanh_grad": 1}, set())


def test_faults_that_only_the_gradients_and_their_unscaling_meet_are_named(project):
    kernels = {"check_finite_and_unscale", "rnn_grad", "concat_grad", "stack_grad", "squared_l2_norm", "accuracy"}
    assert wrong_kernels(project, TRAINING, ";".join(f"{kernel}:scale" for kernel in kernels)) == kernels


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        ("y = x.exp(); (y * y.sin() * y.cos()).sum().backward()", "add:scale,after=1"),
        ("x.exp().sum().backward(); x.sin().sum().backward()", "add:scale"),
        pytest.param("x.exp().sum().backward()", "full:scale", marks=pytest.mark.slow),
        pytest.param("x.split(3, 1)[0].sum().backward()", "full:uninitialised,after=1", marks=pytest.mark.slow),
        pytest.param("x.sum().backward(); x.clear_gradient()", "full:uninitialised,after=1", marks=pytest.mark.slow),
    ],
    ids=["shares", "micro-batches", "seed", "unused result", "clear_grad"],
)
def test_a_fault_in_what_autograd_launches_by_itself_is_named(project, statement, fault):
    assert wrong_kernels(project, SUMMED.format(statement), fault) == {fault.partition(":")[0]}


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [set(), {"mean", "mean_grad", "squared_l2_norm", "squared_l2_norm_grad"}])
def test_a_total_of_millions_of_terms_is_judged(project, kernels):
    faults = ";".join(f"{kernel}:scale,factor=1.01" for kernel in kernels)
    assert wrong_kernels(project, LARGE, faults) == kernels
