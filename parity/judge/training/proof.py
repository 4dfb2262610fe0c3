"""Whether a run that gave the right numbers was a test of the device, in the precision that was asked for."""

from __future__ import annotations

import re
from collections.abc import Mapping

from parity.result import Placement, Verdict
from parity.vocabulary import compute_dtype

# Kernels that run wherever the tensors are, whether or not the model does.
_BOOKKEEPING = re.compile(
    r"(cast|full.*|fill.*|assign.*|memcpy.*|empty.*|scale|shape.*|data|feed|fetch|shadow_.*|share_.*|contiguous|"
    r"strided_copy|(reshape|flatten|squeeze|unsqueeze|view).*|check_finite_and_unscale|update_loss_scaling|bitwise_or|"
    r"(merged_)?(sgd|momentum|adam.?|adamax|adagrad|adadelta|rmsprop|lamb|[nr]adam|asgd|rprop))_?(_grad)?"
)
_PRODUCTS = re.compile(r"matmul|conv[123]d|linear|gemm|rnn|attention|attn")


def shortfall(placement: Placement, precision: str) -> tuple[Verdict, str] | None:
    device, fallback = _computing(placement.device), _computing(placement.fallback)
    if not device:
        where = f": {', '.join(fallback)} fell back to the CPU" if fallback else ""
        return Verdict.FALLBACK, f"none of the model's kernels ran on the device{where}"
    dtype = compute_dtype(precision)
    # Half precision is for the products. AMP quietly runs them in float32 where the device has no other kernel.
    heavy = [kernel for kernel in {**device, **fallback} if "16" in dtype and _PRODUCTS.search(kernel)] or list(device)
    if any(dtype in device.get(kernel, ()) for kernel in heavy):
        return None
    used = ", ".join(sorted({each for kernel in heavy for each in device.get(kernel, ())}))
    if not used:
        return Verdict.FALLBACK, f"{', '.join(heavy)} fell back to the CPU, so the device did not train in {dtype}"
    return Verdict.UNSUPPORTED, f"the device computed {', '.join(heavy)} in {used}, not in {dtype}"


def _computing(kernels: Mapping[str, list[str]]) -> dict[str, list[str]]:
    floats = {kernel: [dtype for dtype in dtypes if "float" in dtype] for kernel, dtypes in kernels.items()}
    return {kernel: dtypes for kernel, dtypes in floats.items() if dtypes and not _BOOKKEEPING.fullmatch(kernel)}
