"""Calls that real models make and the catalogue's inputs do not. Each has a right result that a truth could miss."""

import json
import sys

CALLS = """
    import numpy as np, paddle
    from paddle import to_tensor
    from paddle.nn import functional as F
    from paddle.vision.ops import deform_conv2d, roi_align

    random = np.random.default_rng(0)

    def leaf(values):
        return to_tensor(np.asarray(values, "float32"), stop_gradient=False)

    def normal(*shape, scale=1):
        return leaf(random.normal(0, scale, shape))

    def indices(count, *shape):
        return to_tensor(random.integers(count, size=shape))

    def grid(steps):
        return leaf(2 * np.stack(np.meshgrid(steps, steps), -1)[None].astype("float32") - 1)

    transcripts = to_tensor([[1, 2], [3, 0]], "int32"), to_tensor([6, 4])
    boxes = to_tensor([[0.1, 0.1, 12.1, 6.1], [1, 2, 8, 9]])  # rounding picks the number of samples in the first's bins
    results = [
        paddle.gather_nd(normal(4, 5, 3), indices(4, 3, 3, 2)),
        paddle.take_along_axis(normal(4, 4), indices(4, 1, 4), 1, broadcast=False),
        normal(4, 2, 3)[0, :, to_tensor([1, 2])],
        paddle.round(normal(4, 3).detach(), 2),
        F.grid_sample(normal(1, 2, 12, 12), grid((np.arange(12) + 0.5) / 12), align_corners=False),
        F.grid_sample(normal(1, 2, 7, 7), grid(np.linspace(0, 1, 8)), "nearest", align_corners=False),
        deform_conv2d(normal(1, 2, 9, 9), normal(1, 18, 7, 7, scale=1e-7), normal(2, 2, 3, 3)),
        roi_align(normal(1, 2, 13, 13), boxes, to_tensor([2], "int32"), 6),
        F.ctc_loss(normal(6, 2, 4), *transcripts, to_tensor([2, 0]), reduction="none"),
        F.ctc_loss(normal(6, 2, 4), *transcripts, to_tensor([2, 1]), reduction="none", norm_by_times=True),
        F.interpolate(normal(1, 2, 10, 7), scale_factor=0.7, mode="bilinear"),
        F.max_pool2d(normal(1, 2, 5, 5), 2, 2, 1, ceil_mode=True),
        F.avg_pool2d(normal(1, 2, 3, 3), 7),
        F.dropout(leaf([np.inf, np.nan, 1.0] * 20), 0.5),
        F.batch_norm(normal(1, 3), to_tensor([0.5] * 3), to_tensor([1.0] * 3), normal(3), normal(3), training=True),
    ]
    for result in results:
        if not result.stop_gradient:
            result.backward(normal(*result.shape).detach())
"""
KERNELS = """gather_nd take_along_axis round grid_sample_grad deformable_conv_grad roi_align warpctc_grad
bilinear_interp_grad pool2d_grad batch_norm dropout"""


def verdicts(project, faults):
    project.write("calls.py", CALLS)
    project.parity("watch", "--device=sim", "--record=rec", "--", sys.executable, "calls.py", PARITY_SIM_FAULTS=faults)
    project.parity("watch", "--from=rec", "--report=report")
    results = json.loads((project.path / "report" / "report.json").read_text())["results"]
    return {result["kernel"]: result["verdict"] for result in results}


def test_an_honest_device_passes_them(project):
    found = verdicts(project, "")
    assert {found[kernel] for kernel in KERNELS.split()} == {"pass"}
    assert [kernel for kernel, verdict in found.items() if verdict in ("fail", "inherited")] == []


def test_the_room_at_a_kink_does_not_hide_an_error_of_one_percent(project):
    kinked = ["grid_sample_grad", "deformable_conv_grad", "roi_align"]
    found = verdicts(project, ";".join(f"{kernel}:scale,factor=1.01" for kernel in kinked))
    assert sorted(kernel for kernel, verdict in found.items() if verdict == "fail") == sorted(kinked)
