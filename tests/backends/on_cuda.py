"""Makes a worker behave as on a CUDA build, as far as Paddle's Python and its shape inference go."""

import sys
from pathlib import Path

import paddle

from parity.protocol.inference import Export
from parity.worker import device
from parity.worker.inference import exporting, fusable, predictor


def take_cuda_branches():
    """The CPU has the kernels that these modules then call. Others would go on to look for a card."""

    def is_compiled_with_cuda():
        return sys._getframe(1).f_code.co_filename.endswith(
            ("tensor/stat.py", "tensor/math.py", "functional/common.py")
        )

    paddle.is_compiled_with_cuda = paddle.core.is_compiled_with_cuda = is_compiled_with_cuda


def exported(model, prefix):
    exporting.export(getattr(fusable, model)(), [paddle.ones([2, 6, 16]).numpy()], prefix)
    return Path(f"{prefix}.json").read_text()


def have_capability(capability):
    device.compute_capability = lambda: capability


def weight_only_linear(x, weight, weight_scale, arch):
    packed = paddle.nn.quant.weight_quantize(weight.T.astype(x.dtype))[0]
    return paddle.nn.quant.weight_only_linear(x, packed, weight_scale=weight_scale, arch=arch)


def xpu_settings(precision):
    device._current = device.Device("xpu", "xpu", False, "paddle")
    return [method for method, *_ in predictor._settings(Export("model.json", None), precision, True, (), ())]
