"""Running samples in PyTorch. bfloat16 travels as uint16."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch

from parity.cases.samples import leaves, replaced
from parity.selftest.pytorch.apis import APIS, PROBED


def describe(device: str) -> tuple[str, str, list[str]]:
    """PyTorch's version, the card's name, and the ops that it has."""
    on_card = torch.zeros(1, device=device).is_cuda
    return str(torch.__version__), torch.cuda.get_device_name(device) if on_card else device, list(APIS)


def run(name: str, calls: list[dict[str, Any]], device: str, tf32: bool) -> list[list[np.ndarray] | None]:
    """Each call's outputs or gradients; None where PyTorch refuses its dtype, shape or attributes."""
    warnings.simplefilter("ignore")
    # As the gpu backend sets Paddle: half-precision products accumulate in float32.
    products = torch.backends.cuda.matmul
    products.allow_fp16_reduced_precision_reduction = products.allow_bf16_reduced_precision_reduction = False
    products.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    answers: list[list[np.ndarray] | None] = []
    for call in calls:
        try:
            answers.append([_to_numpy(result) for result in _results({**APIS, **PROBED}[name], device, **call)])
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AssertionError):
            if device != "cpu":  # a card's own error is no refusal, and this raises it again
                torch.cuda.synchronize(device)
            answers.append(None)
    return answers


def _results(
    function: Any, device: str, arguments: Any, arrays: list[Any], upstream: Any, unused: list[int]
) -> list[torch.Tensor]:
    tensors = [_to_tensor(data, device, *how) for data, how in zip(leaves(arguments, np.ndarray), arrays, strict=True)]
    waiting = iter(tensors)
    args, kwargs = replaced(arguments, np.ndarray, lambda _: next(waiting))
    result = function(*args, **kwargs)
    outputs = [result] if isinstance(result, torch.Tensor) else list(result)
    if upstream is None:
        return outputs
    used = {i: y for i, y in enumerate(outputs) if y.requires_grad and i not in unused}
    upstreams = [_to_tensor(np.resize(upstream[i:], y.shape), device).to(y.dtype) for i, y in used.items()]
    inputs = [tensor for tensor in tensors if tensor.requires_grad]
    return list(torch.autograd.grad(list(used.values()), inputs, upstreams, materialize_grads=True))


def _to_tensor(data: np.ndarray, device: str, grad: bool = False, layout: str = "contiguous") -> torch.Tensor:
    """A strided tensor takes other loops than a packed one. A slice is taken on the device, since a copy packs it."""
    sliced = layout == "sliced" and data.ndim
    data = np.repeat(data, 2, -1) if sliced else data.copy(order="F" if layout == "transposed" else "C")
    tensor = torch.from_numpy(data)
    tensor = (tensor.view(torch.bfloat16) if data.dtype == np.uint16 else tensor).to(device)
    return (tensor[..., 1::2] if sliced else tensor).requires_grad_(grad)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
