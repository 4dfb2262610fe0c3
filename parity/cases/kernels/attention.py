"""The definitions of attention, with their arguments as `paddle._C_ops` takes them."""

from __future__ import annotations

from typing import Any

from parity.cases.ops import attention

_MOST_SCORES = 1 << 22  # one head of 2048 tokens; the judge takes some hundred bytes for each


def _require_determined(q: Any, k: Any, dropout: float, is_test: bool) -> None:
    if dropout and not is_test:
        raise TypeError("which weights are dropped is the device's choice")
    if q.size // q.shape[-1] * k.shape[-3] > _MOST_SCORES:
        raise TypeError("it has too many scores to keep")


def flash_attn(q: Any, k: Any, v: Any, seed: Any, mask: Any, dropout: float, causal: bool, *rest: Any) -> Any:
    _require_determined(q, k, dropout, is_test=rest[1])
    return attention.flash_attention(q, k, v, causal=causal, mask=mask)


def flash_attn_qkvpacked(qkv: Any, *rest: Any) -> Any:
    return flash_attn(*attention.unpacked(qkv), *rest)


def flash_attn_unpadded(q: Any, k: Any, v: Any, starts_q: Any, starts_k: Any, seed: Any, mask: Any, *rest: Any) -> Any:
    _, _, scale, dropout, causal, _, is_test, _ = rest
    _require_determined(q, k, dropout, is_test)
    if mask is not None:
        raise TypeError("no public function gives it a mask")
    return attention.unpadded(q, k, v, starts_q, starts_k, scale, causal=causal)


def flashmask_attention(
    q: Any, k: Any, v: Any, bounds: Any, seed: Any, dropout: float, causal: bool, *rest: Any
) -> Any:
    _require_determined(q, k, dropout, is_test=rest[1])
    return attention.flashmask(q, k, v, bounds, causal)


DEFINITIONS = {
    function.__name__: function
    for function in (flash_attn, flash_attn_qkvpacked, flash_attn_unpadded, flashmask_attention)
}
