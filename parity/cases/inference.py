"""What to put through a predictor, as data, and the shipped graphs that are made for the common fusions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parity.cases.training import Code, Workload
from parity.protocol.inference import Export


@dataclass(frozen=True, eq=False)
class Input:
    """Given values, or a shape to draw them for. One with the name of one of the model's inputs goes to that."""

    name: str = ""
    values: np.ndarray | None = None
    shape: Sequence[int] = ()
    dtype: str = ""  # by default, the one that the model declares


def random_input(shape: Sequence[int], dtype: str, random: np.random.Generator) -> np.ndarray:
    """Floats are normal, in float32. Integers are 0 or 1, which any embedding and any mask takes."""
    if "float" in dtype:
        return random.standard_normal(shape, np.float32)
    return random.integers(2, size=shape).astype(dtype)


@dataclass(frozen=True)
class Deployment:
    """`source` is an export; or a Layer to export; or a workload, whose model is trained and then exported."""

    source: Export | Code | Workload
    inputs: Sequence[Input] = ()
    passes: Sequence[str] = ()  # to run beside the predictor's own
    fused_by: str = ""  # a regular expression for the names of passes, one of which must change the graph


def _fusion(model: str, shape: Sequence[int], fused_by: str, *passes: str) -> Deployment:
    return Deployment(
        {"module": "parity.worker.inference.fusable", "name": model}, [Input(shape=shape)], passes, fused_by
    )


_IMAGES, _TOKENS = (2, 3, 9, 10), (2, 6, 16)
# The passes that are named work for any device, and Paddle leaves them off for the CPU and for plug-ins.
FUSIONS = {
    "conv_bn": _fusion("conv_bn", _IMAGES, r"conv2d_(bn|xpu)\w*_fuse", "conv2d_bn_fuse_pass"),
    "conv_bias": _fusion("conv_bias", _IMAGES, r"conv2d_(bias|add|xpu)\w*_fuse"),
    "conv_activation": _fusion("conv_activation", _IMAGES, r"conv\w*_(act|xpu)\w*_fuse"),
    "matmul_scale": _fusion("MatmulScale", _TOKENS, r"scale\w*_fuse", "matmul_scale_fuse_pass"),
    "matmul_bias": _fusion("matmul_bias", _TOKENS, r"(matmul_add|fc|gemm)\w*_(fuse|pass)", "matmul_add_act_fuse_pass"),
    "attention": _fusion("Attention", _TOKENS, r"attention|multihead|flash_attn|(transpose_matmul|matmul_transpose)"),
    "layer_norm": _fusion("ResidualNorm", _TOKENS, r"(add_norm|layernorm)\w*_fuse"),
}
