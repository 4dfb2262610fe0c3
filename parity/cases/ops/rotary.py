"""Rotary position embeddings. The tables are drawn freely, so the two members of a pair have different sines."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import between, call, constant, indices, stored, tensor
from parity.cases.ops._fused import fused

NO_PRODUCT = {"*inf*": "an infinity may meet a sine of zero"}


def partners(x: Any, neighbours: bool) -> Any:
    """Each pair (a, b) as (-b, a). A pair is two neighbours, or the same place in the two halves."""
    if neighbours:
        return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1)


def tables(length: int, width: int, base: float) -> tuple[Any, Any]:
    exponents = constant(np.arange(width) // 2 * 2.0) / width
    angles = constant(np.arange(length)[:, None] * 1.0) * (1 / constant(np.float32(base)) ** exponents)
    return stored(np.sin(angles)), stored(np.cos(angles))


def rotary(
    q: Any,
    k: Any = None,
    v: Any = None,
    sin: Any = None,
    cos: Any = None,
    position_ids: Any = None,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> Any:
    """What Paddle calls the NeoX style pairs neighbours. Elsewhere that name stands for the halves."""
    length, width = q.shape[0 if time_major else 1], q.shape[-1]
    if sin is None or cos is None:
        sin, cos = tables(length, width, rotary_emb_base)
    positions = np.arange(length)[None] if position_ids is None else position_ids
    sin, cos = (table.reshape(-1, 1, width)[positions.T if time_major else positions] for table in (sin, cos))
    return [
        operand * cos + partners(operand, use_neox_rotary_style) * sin for operand in (q, k, v) if operand is not None
    ]


def partial_rotary(x: Any, cos: Any, sin: Any) -> Any:
    """The end of each head is turned. Its pairs come in as neighbours, and go out as halves."""
    start = x.shape[-1] - cos.shape[-1]
    end = np.concatenate([x[..., start::2], x[..., start + 1 :: 2]], -1)
    return np.concatenate([x[..., :start], stored(end * cos) + stored(partners(end, False) * sin)], -1)


def table(*shape: int) -> Any:
    return tensor(*shape, domain=between(-1, 1), grad=False)


def heads(
    batch: int = 2,
    length: int = 5,
    groups: int = 2,
    pairs: int = 4,
    *,
    time_major: bool = False,
    _turned: str = "qkv",
    _tables: str = "by-step",
) -> Any:
    """Two heads of `q` share one of `k`. A table that positions look into is longer than the sequence."""
    if pairs > 512:  # CUDA's kernel holds a head's sines in shared memory
        return None
    tokens, steps = (length, batch) if time_major else (batch, length), length + 3 * (_tables == "by-position")
    qkv = [
        tensor(*tokens, groups * (1 + (operand == "q")), 2 * pairs) if operand in _turned else None for operand in "qkv"
    ]
    shape = (steps, 2 * pairs) if _tables == "flat" else (1, steps, 1, 2 * pairs)
    positions = tensor(batch, length, domain=indices(steps)) if _tables == "by-position" else None
    return call(*qkv, *([] if _tables == "none" else [table(*shape), table(*shape)]), position_ids=positions)


def ends(batch: int = 2, length: int = 5, count: int = 3, pairs: int = 4, *, _kept: int = 8) -> Any:
    tables = (table(1, length, 1, 2 * pairs) for _ in range(2))
    return (tensor(batch, length, count, _kept + 2 * pairs), *tables) if 0 < pairs <= 512 else None


HALVED = {"use_neox_rotary_style": False}
fused(
    "fused_rotary_position_embedding",
    rotary,
    heads,
    attrs=[
        HALVED,
        {"time_major": True},
        *({"_turned": operands} for operands in ("q", "qk", "qv")),
        *({"_tables": tables} for tables in ("flat", "by-position", "none")),
        {"_tables": "by-position", "time_major": True, **HALVED},
        {"_tables": "none", "rotary_emb_base": 500000.0, "time_major": True},
    ],
    wrapped=True,
    without=NO_PRODUCT,
    largest=65535,  # CUDA's grid has an axis for the batch
)
fused("fused_partial_rope", partial_rotary, ends, attrs={"_kept": [0]}, dtypes=["bfloat16"], without=NO_PRODUCT)
