"""Whether a run that gave the right numbers was a test of the device, in the precision that was asked for."""

from __future__ import annotations

import re

from parity.result import Placement, Verdict
from parity.vocabulary import compute_dtype

# Kernels that run wherever the tensors are, whether or not the model does.
_BOOKKEEPING = re.compile(
    r"(cast|full.*|fill.*|assign.*|memcpy.*|empty.*|scale|shape.*|data|feed|fetch|shadow_.*|share_.*|contiguous|"
    r"strided_copy|(reshape|flatten|squeeze|unsqueeze|view).*|check_finite_and_unscale|update_loss_scaling|bitwise_or|"
    r"(merged_)?(sgd|momentum|adam.?|adamax|adagrad|adadelta|rmsprop|lamb|[nr]adam|asgd|rprop))_?(_grad)?"
)


def shortfall(placement: Placement, precision: str) -> tuple[Verdict, str] | None:
    device, fallback = (
        {kernel: dtypes for kernel, dtypes in kernels.items() if not _BOOKKEEPING.fullmatch(kernel)}
        for kernels in (placement.device, placement.fallback)
    )
    if not device:
        where = f": {', '.join(fallback)} fell back to the CPU" if fallback else ""
        return Verdict.FALLBACK, f"none of the model's kernels ran on the device{where}"
    dtype = compute_dtype(precision)
    if not any(dtype in dtypes for dtypes in device.values()):
        used = ", ".join(sorted({each for dtypes in device.values() for each in dtypes if "float" in each}))
        return Verdict.UNSUPPORTED, f"no kernel of the model ran in {dtype} on the device: it computed in {used}"
    return None
