"""A large call is judged on slices. Each must be a call in its own right, and hold the ends of its tensors."""

import json
import sys

import pytest

from parity.protocol.recording import Observation
from parity.watch.recording import Recording
from parity.worker.recording.slicing import WHOLE

LARGE = """
    import paddle
    from paddle import nn
    from paddle.nn import functional as F

    def leaf(*shape):
        x = paddle.randn(shape)
        x.stop_gradient = False
        return x

    x, last, rows = leaf(5, 12, 20, 20), leaf(5, 20, 20, 12), leaf(6, 50, 70)
    ones, labels = paddle.ones([12]), paddle.randint(70, shape=[6, 50])
    results = [
        F.conv2d(x, leaf(10, 12, 3, 3), leaf(10), stride=2),
        F.conv2d(last, leaf(12, 4, 3, 3), groups=3, data_format="NHWC"),
        F.conv2d(x, leaf(12, 1, 3, 3), groups=12, padding="SAME"),
        F.conv2d_transpose(x, leaf(12, 7, 2, 2), stride=2),
        F.batch_norm(last, ones * 0, ones * 1, leaf(12), leaf(12), True, data_format="NHWC"),
        F.instance_norm(x, weight=leaf(12), bias=leaf(12)),
        F.group_norm(x, 3, weight=leaf(12), bias=leaf(12)),
        F.layer_norm(rows, 70, leaf(70), leaf(70)),
        F.max_pool2d(x, 3, 2, 1),
        F.adaptive_avg_pool2d(x, 3),
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, size=[9, 31], mode="bilinear"),
        F.grid_sample(x, leaf(5, 30, 25, 2)),
        paddle.matmul(rows, leaf(6, 90, 70), transpose_y=True),
        F.linear(rows, leaf(70, 300), leaf(300)),
        F.cross_entropy(rows, labels),
        F.cross_entropy(rows, F.softmax(rows.detach()), soft_label=True),
        F.embedding(labels, leaf(70, 400)),
        F.log_softmax(rows, 1),
        rows.sum([0, 2]),
        rows.max(1, keepdim=True),
        rows * leaf(50, 1),
        1 - rows,
        paddle.where(rows > 0, rows, leaf(70)),
        paddle.concat([leaf(6, 50, 70), leaf(6, 9, 70)], 1),
        paddle.split(rows, [20, 50], -1)[1],
        rows.transpose([2, 0, 1]).reshape([70, -1]),
        rows[..., 3:40],
        rows[1:, None, ..., 2],
        rows[:4],
        paddle.topk(rows, 3)[0],
        paddle.matmul(x=rows, y=leaf(6, 9, 70), transpose_y=True),
        F.linear(rows, leaf(70)),
        paddle.matmul(leaf(50), rows),
        paddle.stack([leaf(6, 50, 70), leaf(6, 50, 70)], -2),
        F.nll_loss(x, paddle.randint(12, shape=[5, 20, 20]), reduction="none"),
        paddle.gather(rows, labels[0], 2),
        paddle.take_along_axis(rows, labels[..., None], 2),
        paddle.tile(leaf(50, 9), [6, 1, 8]),
        paddle.expand(leaf(6, 50, 1), [6, 50, 70]),
        F.pad(rows, [0, 0, 0, 0, 1, 2]),
        paddle.flip(rows, [1]),
        paddle.roll(rows, 3, 1),
        paddle.cumsum(rows, 1),
        paddle.amax(rows, 1),
        F.prelu(x, leaf(12)),
        F.pixel_shuffle(x, 2),
        F.unfold(x, 2, 2),
        F.kl_div(rows, F.sigmoid(rows.detach()), reduction="none"),
        F.binary_cross_entropy_with_logits(rows, F.sigmoid(rows.detach()), reduction="none"),
        F.binary_cross_entropy_with_logits(rows, F.sigmoid(rows.detach()), pos_weight=paddle.rand([70]) * 3),
    ]
    for result in results:
        result.backward(paddle.randn(result.shape))
"""
WITH_NO_DEFINITION = {"amax", "nll_loss", "pad", "pixel_shuffle", "unfold"}
LAST_ELEMENTS = "conv2d conv2d_grad depthwise_conv2d_grad matmul_grad batch_norm pool2d_grad embedding multiply_grad"


def watched(project, faults):
    project.write("large.py", LARGE)
    arguments = "--device=sim", "--record=rec", "--steps=99", "--", sys.executable, "large.py"
    assert project.parity("watch", *arguments, PARITY_SIM_FAULTS=faults).returncode == 0
    ran = project.parity("watch", "--from=rec", "--report=report")
    return ran, json.loads((project.path / "report" / "report.json").read_text())


def test_the_slices_of_an_honest_device_are_right_and_each_kernel_is_judged(project):
    ran, report = watched(project, "")
    assert [result["message"] for result in report["results"] if result["verdict"] in ("fail", "inherited")] == []
    assert set(report["environment"]["watch"]["ranks"][0]["not_judged"]) == {"gaussian", "randint", "uniform"}, (
        ran.stdout
    )
    by_the_cpu = {result["name"] for result in report["results"] if "CPU" in str(result["details"]["truth"])}
    assert {kernel.removesuffix("_grad") for kernel in by_the_cpu} == WITH_NO_DEFINITION
    entries = (entry for _, entry in Recording.open(project.path / "rec").unread_entries())
    forward = [entry for entry in entries if isinstance(entry, Observation) and entry.upstream is None]
    large = [call for call in forward if any(array.data.size > WHOLE for array in call.arrays)]
    uncut = {call.name for call in large if [list(array.data.shape) for array in call.arrays] == call.whole_shapes}
    assert uncut == {"mean_all"}


@pytest.mark.slow
def test_a_fault_in_the_last_element_alone_is_seen(project):
    _, report = watched(project, ";".join(f"{kernel}:uninitialised" for kernel in LAST_ELEMENTS.split()))
    assert {finding["kernel"] for finding in report["findings"]} >= set(LAST_ELEMENTS.split())
