"""Running samples in PyTorch. bfloat16 travels as uint16."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch

from parity.cases.samples import leaves, replaced
from parity.selftest.pytorch.apis import APIS


def describe() -> tuple[str, list[str]]:
    return str(torch.__version__), list(APIS)


def run(name: str, calls: list[dict[str, Any]]) -> list[list[np.ndarray] | None]:
    """Each call's outputs or gradients; None where PyTorch refuses its dtype, shape or attributes."""
    warnings.simplefilter("ignore")
    answers: list[list[np.ndarray] | None] = []
    for call in calls:
        try:
            answers.append([_to_numpy(each) for each in _results(APIS[name], **call)])
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AssertionError):
            answers.append(None)
    return answers


def _results(function: Any, arguments: Any, arrays: list[Any], upstream: Any, unused: list[int]) -> list[torch.Tensor]:
    tensors = [_to_tensor(data, *how) for data, how in zip(leaves(arguments, np.ndarray), arrays, strict=True)]
    waiting = iter(tensors)
    args, kwargs = replaced(arguments, np.ndarray, lambda _: next(waiting))
    result = function(*args, **kwargs)
    outputs = [result] if isinstance(result, torch.Tensor) else list(result)
    if upstream is None:
        return outputs
    used = {i: y for i, y in enumerate(outputs) if y.requires_grad and i not in unused}
    upstreams = [_to_tensor(np.resize(upstream[i:], y.shape)).to(y.dtype) for i, y in used.items()]
    inputs = [each for each in tensors if each.requires_grad]
    return list(torch.autograd.grad(list(used.values()), inputs, upstreams, materialize_grads=True))


def _to_tensor(data: np.ndarray, grad: bool = False, layout: str = "contiguous") -> torch.Tensor:
    """A strided tensor takes other loops than a packed one."""
    if layout == "transposed":
        data = data.copy(order="F")
    elif layout == "sliced" and data.ndim:
        data = np.repeat(data, 2, -1)[..., 1::2]
    tensor = torch.from_numpy(data)
    return (tensor.view(torch.bfloat16) if data.dtype == np.uint16 else tensor).requires_grad_(grad)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
