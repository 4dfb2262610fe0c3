"""Attention by the fused kernel. Left alone, Paddle builds it from matmul and softmax on a plug-in device."""

from __future__ import annotations

import importlib
from typing import Any, Callable
from unittest import mock

import paddle

from parity.errors import Unsupported

_flash = importlib.import_module("paddle.nn.functional.flash_attention")
_MODULES = (_flash, paddle.nn.functional, paddle.incubate.nn.functional)


def _fused(name: str, version: int = 2) -> Callable:
    """Paddle's function, with the flags that it reads. A wheel without CUDA lacks them, and so would raise."""
    flags = {"FLAGS_flash_attn_version": version, "FLAGS_cudnn_deterministic": False}

    def get_flags(names: Any, others: Callable = paddle.get_flags) -> dict:
        return flags if set(names) <= set(flags) else others(names)

    def function(*args: Any, **kwargs: Any) -> Any:
        api = next((getattr(module, name) for module in _MODULES if hasattr(module, name)), None)
        if api is None:
            raise Unsupported(f"Paddle {paddle.__version__} has no {name}")
        on_paddle, on_framework = (
            mock.patch(f"{module}.get_flags", get_flags) for module in ("paddle", "paddle.base.framework")
        )
        only_flash = _flash.sdp_kernel(enable_math=False, enable_flash=True, enable_mem_efficient=False)
        with on_paddle, on_framework, only_flash:
            return api(*args, **kwargs)

    return function


flash_attention = _fused("flash_attention")
flash_attention_v3 = _fused("flash_attention", version=3)
flash_attn_qkvpacked = _fused("flash_attn_qkvpacked")
flashmask_attention = _fused("flashmask_attention")


def masked_flash_attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    """For a dtype that Paddle does not expect of the device, the kernel is called as Paddle would call it."""
    try:
        return _fused("scaled_dot_product_attention")(q, k, v, mask)
    except RuntimeError as error:
        if "No available backend" not in str(error):
            raise
    return paddle._C_ops.flash_attn(q, k, v, None, mask, 0.0, False, False, False, "")[0]


def flash_attention_v3_varlen(*args: Any, **kwargs: Any) -> Any:
    """Drops the logarithms of the softmax's sums from the result. They are judged through the gradient."""
    *tensors, kwargs["max_seqlen_q"], kwargs["max_seqlen_k"] = args  # Paddle 3.1 takes these two only by name.
    return _fused("flash_attention_v3_varlen", version=3)(*tensors, **kwargs)[0]


def block_multihead_attention(*args: Any, **kwargs: Any) -> Any:
    """Drops `qkv` from the result, since a kernel may use its memory as scratch space."""
    out, _, *caches = _fused("block_multihead_attention")(*args, **kwargs)
    return out, caches
