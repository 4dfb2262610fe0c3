"""Fused attention over whole sequences. docs/kernels/language-models.md says what the conventions rest on."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import HALVES, call, drawn, given, op, plain, real, tensor
from parity.cases.ops._attention import MOST_SCORES, attend, offsets, padded, uneven, unjudged, within, without_padding
from parity.cases.ops.losses import FINITE
from parity.judge.arithmetic import working

WIDTH = 64  # of a head: the one that every vendor's kernel has
WIDTHS = [8, 40, 128, 256]
RUN = "parity.worker.ops.attention:"
MEANINGLESS = {
    **FINITE,
    "empty:*": "CUDA's kernels refuse an empty batch, and leave the result for no keys unwritten",
    "grad/*training=False*": "the gradient kernel is not told that nothing was dropped",
}

fused_attention = partial(op, dtypes=("float32", *HALVES), largest=5000, without=MEANINGLESS)


def diagonal(queries: Any, keys: Any) -> Any:
    """How far a causal query sees past its own place. In Paddle's version 2, the diagonal starts at the first key."""
    return (keys - queries) * working().declared.causal_at_last_key


def flash_attention(
    q: Any, k: Any, v: Any, dropout: float = 0.0, causal: bool = False, training: bool = True, mask: Any = None
) -> Any:
    """Nothing is dropped."""
    sizes = q.shape[1], k.shape[1]
    return attend(q, k, v, np.tri(*sizes, diagonal(*sizes), dtype=bool) if causal else True, mask)


def operands(n: int, heads: int, queries: int, keys: int, group: int = 1, width: int = 0) -> Any:
    """`heads` are those of the key, and `group` heads of the query share each."""
    if n * heads * group * queries * keys > MOST_SCORES:
        return None
    width = width or (WIDTH if max(n, heads, queries, keys) < 2000 else 16)
    return tensor(n, queries, heads * group, width), tensor(n, keys, heads, width), tensor(n, keys, heads, width)


def to_itself(n: int = 2, heads: int = 2, length: int = 7, *, _group: int = 1, _width: int = 0) -> Any:
    return (qkv := operands(n, heads, length, length, _group, _width)) and call(*qkv, causal=True)


def to_another(keys: int = 9, queries: int = 5, *, _group: int = 1, _width: int = 0) -> Any:
    return (qkv := operands(1, 1 if keys > 300 else 2, queries, keys, _group, _width)) and call(*qkv, causal=False)


DENSE = {"": to_itself, "more-keys": to_another, "fewer-keys": lambda queries=9, keys=5: to_another(keys, queries)}
fused_attention(
    "nn.functional.flash_attention.flash_attention",
    flash_attention,
    DENSE,
    attrs=[
        {"causal": False},
        {"causal": True},
        {"_group": 3},
        {"dropout": 0.5, "training": False},
        *({"_width": width} for width in WIDTHS),
    ],
    name="flash_attention",
    kernel="flash_attn",
    run=RUN + "flash_attention",
    run_as_api=True,
)


def with_mask(n: int = 2, queries: int = 5, keys: int = 9, *, _mask: str = "shared", _group: int = 1) -> Any:
    shape = (n, 2 * _group if _mask == "per-head" else 1, 1 if _mask == "one-row" else queries, keys)
    hiding = drawn(
        lambda random, shape: np.where((random.random(shape) < 0.6) | (np.arange(keys) == keys - 1), 0, -np.inf)
    )
    mask = tensor(*shape, domain=hiding if _mask == "hiding" else real, grad=False)
    return (qkv := operands(n, 2, queries, keys, _group)) and (*qkv, mask)


fused_attention(
    "nn.functional.scaled_dot_product_attention",
    lambda q, k, v, mask: attend(q, k, v, mask=mask),
    with_mask,
    attrs={"_mask": ["per-head", "one-row", "hiding"], "_group": [3]},
    name="flash_attention.masked",
    kernel="flash_attn",
    run=RUN + "masked_flash_attention",
)


def unpacked(qkv: Any) -> tuple[Any, Any, Any]:
    """[batch, sequence, group + 2, heads, width]. The query's heads are taken in the order in which they lie."""
    return qkv[:, :, :-2].reshape(*qkv.shape[:2], -1, qkv.shape[-1]), qkv[:, :, -2], qkv[:, :, -1]


def packed(n: int = 2, heads: int = 2, length: int = 7, *, _group: int = 1) -> Any:
    qkv = operands(n, heads, length, length, _group)
    return qkv and tensor(n, length, _group + 2, *qkv[1].shape[2:])


fused_attention(
    "nn.functional.flash_attn_qkvpacked",
    lambda qkv, **attrs: flash_attention(*unpacked(qkv), **attrs),
    packed,
    attrs={"causal": [True], "_group": [3]},
    run=RUN + "flash_attn_qkvpacked",
    run_as_api=True,
)


def among_sequences(q: Any, k: Any, v: Any, starts_q: Any, starts_k: Any, seen: Any, **how: Any) -> Any:
    """`seen` is a function of how far a key lies after a query, each counted from the start of its own sequence."""
    queries, keys = within(np.diff(starts_q)), within(np.diff(starts_k))
    ahead = np.arange(keys.shape[1]) - np.arange(queries.shape[1])[:, None]
    visible = seen(ahead) & keys[:, None, None] & queries[:, None, :, None]
    return attend(padded(q, queries), padded(k, keys), padded(v, keys), visible, **how)[queries]


def unpadded(q: Any, k: Any, v: Any, starts_q: Any, starts_k: Any, *sizes_and_scale: Any, causal: bool = False) -> Any:
    scale, last = sizes_and_scale[-1], diagonal(np.diff(starts_q), np.diff(starts_k)).reshape(-1, 1, 1, 1)
    return among_sequences(q, k, v, starts_q, starts_k, lambda ahead: (ahead <= last) | (not causal), scale=scale)


def end_to_end(n: int = 3, longest: int = 7, *, _group: int = 1, _keys: str = "same") -> Any:
    """The arguments that all kernels for sequences of several lengths start with."""
    queries = uneven(n, longest)
    keys = {"same": queries, "other": uneven(n, longest + 2)[::-1]}[_keys]
    if not (n and longest) or n * 2 * _group * longest * keys.max() > MOST_SCORES:
        return None
    shared = [tensor(int(keys.sum()), 2, WIDTH) for _ in "kv"]
    starts = [given(offsets(lengths), "int32") for lengths in (queries, keys)]
    return tensor(int(queries.sum()), 2 * _group, WIDTH), *shared, *starts, longest, int(keys.max())


def with_scale(n: int = 3, longest: int = 7, *, _group: int = 1, _keys: str = "same") -> Any:
    return (arguments := end_to_end(n, longest, _group=_group, _keys=_keys)) and (*arguments, 0.1)


fused_attention(
    "nn.functional.flash_attention.flash_attn_unpadded",
    unpadded,
    with_scale,
    attrs=[{"causal": True}, {"_group": 3}, {"_keys": "other"}, {"_keys": "other", "causal": True}],
    name="flash_attn_unpadded",
)


def varlen_packed(qkv: Any, starts: Any, *rest: Any, causal: bool = False, varlen_padded: bool = True) -> Any:
    """With `varlen_padded`, each sequence has as many rows as the longest, and the rest of its result is zeros."""
    present = within(np.diff(starts), rest[1]).ravel() if varlen_padded else np.ones(len(qkv), bool)
    out = unpadded(*(part[0] for part in unpacked(qkv[present][None])), starts, *rest, causal=causal)
    return padded(out, present)


def packed_end_to_end(n: int = 3, longest: int = 7, *, _group: int = 1, varlen_padded: bool = True) -> Any:
    if arguments := with_scale(n, longest, _group=_group):
        return tensor(n * longest if varlen_padded else arguments[0].shape[0], _group + 2, 2, WIDTH), *arguments[3:]
    return None


fused_attention(
    "nn.functional.flash_attn_varlen_qkvpacked",
    varlen_packed,
    packed_end_to_end,
    attrs={"causal": [True], "_group": [3], "varlen_padded": [False]},
)


def dense_version_3(q: Any, k: Any, v: Any, causal: bool = False, softmax_scale: float | None = None) -> Any:
    """Unlike in version 2, the diagonal ends at the last key."""
    queries, keys = q.shape[1], k.shape[1]
    return attend(q, k, v, np.tri(queries, keys, keys - queries, dtype=bool) | (not causal), scale=softmax_scale)


fused_attention(
    "nn.functional.flash_attention.flash_attention",
    dense_version_3,
    DENSE,
    attrs=[{"causal": False}, {"causal": True}, {"_group": 3}, {"softmax_scale": 0.1}, {"_width": 128}],
    name="flash_attention.v3",
    kernel="flash_attn_v3",
    run=RUN + "flash_attention_v3",
)


def version_3(
    q: Any,
    k: Any,
    v: Any,
    starts_q: Any,
    starts_k: Any,
    *sizes: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
) -> Any:
    """Unlike in version 2, the diagonal ends at the last key."""
    before, after = (np.inf if reach < 0 else reach for reach in window_size)
    extra = (np.diff(starts_k) - np.diff(starts_q)).reshape(-1, 1, 1, 1)

    def seen(ahead: np.ndarray) -> np.ndarray:
        return (ahead - extra >= -before) & (ahead - extra <= (0 if causal else after))

    return among_sequences(q, k, v, starts_q, starts_k, seen, scale=softmax_scale, softcap=softcap)


fused_attention(
    "nn.functional.flash_attention_v3_varlen",
    version_3,
    end_to_end,
    attrs={
        "causal": [True],
        "_group": [3],
        "_keys": ["other"],
        "softmax_scale": [0.1],
        "window_size": [(2, 1)],
        "softcap": [2.0],
    },
    kernel="flash_attn_v3_varlen",
    run=RUN + "flash_attention_v3_varlen",
    run_as_api=True,
)


def flashmask(
    q: Any, k: Any, v: Any, startend_row_indices: Any = None, causal: bool = False, window_size: Any = None
) -> Any:
    """For each key, the indices give the ranges of queries from which it is hidden, below and above the diagonal."""
    row, column = np.arange(q.shape[1])[:, None], np.arange(k.shape[1])
    hidden = (column > row) & causal
    if window_size is not None:
        before, after = np.broadcast_to(window_size, 2)
        hidden = hidden | (column < row - before) | (column > row + after)
    if startend_row_indices is not None:
        by_head = np.repeat(startend_row_indices, q.shape[2] // startend_row_indices.shape[1], 1)
        bounds: list[Any] = list(np.moveaxis(by_head[:, :, None], -1, 0))
        if len(bounds) == (1 if causal else 2):  # each range runs to the edge
            bounds = [bounds[0], np.inf] + ([] if causal else [0, bounds[1]])
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            hidden = hidden | (row >= start) & (row < end)
    return attend(q, k, v, ~hidden)


def documents(causal: bool, blind: bool, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Three documents in each sequence, hidden from each other. Ranges that have two ends hide only a part."""
    length, count = shape[2:]
    key, cuts = np.arange(length)[:, None], random.integers(0, length + 1, (*shape[:2], 1, 2))
    below, above = np.where(cuts > key, cuts, length).min(-1), np.where(cuts <= key, cuts, 0).max(-1)
    if blind:  # the last query is padding
        below = np.minimum(below, length - 1)
    both = [below, random.integers(below, length + 1), random.integers(0, above + 1), above]
    return np.stack(both[:count] if causal or count == 4 else [below, above], -1)


def column_masks(causal: bool, count: int) -> Any:
    def form(n: int = 2, length: int = 11, *, _group: int = 1, _heads: int = 1, _blind: bool = False) -> Any:
        bounds = tensor(n, _heads, length, count, domain=drawn(partial(documents, causal, _blind), "int32"))
        return (qkv := operands(n, 2, length, length, _group)) and call(*qkv, bounds, causal=causal)

    return form


fused_attention(
    "nn.functional.flashmask_attention",
    flashmask,
    {
        "": column_masks(True, 1),
        "causal-range": column_masks(True, 2),
        "both-ways": column_masks(False, 2),
        "both-ranges": column_masks(False, 4),
        "window": lambda length=11: (qkv := operands(2, 2, length, length)) and call(*qkv, window_size=(3, 2)),
        "causal-window": lambda length=11: (
            (x := operands(2, 2, length, length)) and call(*x, window_size=3, causal=True)
        ),
    },
    attrs=[{"_heads": 2}, {"_heads": 2, "_group": 3}, {"_blind": True}],
    run=RUN + "flashmask_attention",
    run_as_api=True,
)


def variable_length(
    q: Any,
    k: Any,
    v: Any,
    seq_lens: np.ndarray,
    kv_seq_lens: np.ndarray,
    mask: Any = None,
    scale: float | None = None,
    causal: bool = False,
    pre_cache_length: int = 0,
) -> Any:
    """Heads come before the sequence, and the mask may be larger than the scores. Rows of padding are not written."""
    q, k, v = (np.swapaxes(operand, 1, 2) for operand in (q, k, v))
    rows, columns = q.shape[1], k.shape[1]
    queries, keys = within(seq_lens, rows), within(kv_seq_lens + pre_cache_length, columns)
    seen = keys[:, None, None] & (np.tri(rows, columns, dtype=bool) | (not causal))
    mask = None if mask is None else mask[..., :rows, :columns]
    out = attend(q, without_padding(k, keys), without_padding(v, keys), seen, mask, scale)
    return np.swapaxes(unjudged(out, ~queries[..., None, None]), 1, 2)


def lengths_up_to(n: int, longest: int) -> Any:
    return tensor(n, 1, domain=drawn(lambda _, shape: uneven(shape[0], longest).reshape(shape), "int32"))


def heads_first(
    n: int = 3,
    queries: int = 5,
    keys: int = 9,
    *,
    _group: int = 1,
    _mask: str = "",
    _value_width: int = WIDTH,
    pre_cache_length: int = 0,
) -> Any:
    if n * 2 * _group * queries * keys > MOST_SCORES:
        return None
    q, k = tensor(n, 2 * _group, queries, WIDTH), tensor(n, 2, keys + pre_cache_length, WIDTH)
    lengths = [lengths_up_to(n, most) for most in (queries, keys)]
    masks = {"exact": (n, 1, queries, k.shape[2]), "larger": (n, 1, queries + 3, k.shape[2] + 7)}
    mask = tensor(*masks[_mask]) if _mask else None
    return call(q, k, tensor(*k.shape[:3], _value_width), *lengths, mask=mask)


fused_attention(
    "incubate.nn.functional.variable_length_memory_efficient_attention",
    variable_length,
    heads_first,
    attrs={
        "_mask": ["exact", "larger"],
        "scale": [0.1],
        "causal": [True],
        "_group": [3],
        "_value_width": [32],
        "pre_cache_length": [2],
    },
    grad=False,
    name="variable_length_memory_efficient_attention",
    as_declared=["scale"],  # a zero stands for the default
)


def sparse_attention(
    q: Any, k: Any, v: Any, starts: Any, columns: Any, key_padding_mask: Any = None, attn_mask: Any = None
) -> Any:
    """Heads come before the sequence. Each has its own pairs in CSR form, of which a zero in a mask hides some."""
    seen = np.zeros((*q.shape[:3], k.shape[2]), bool)
    for head in np.ndindex(q.shape[:2]):
        seen[head][np.repeat(np.arange(q.shape[2]), np.diff(starts[head])), columns[head]] = True
    if key_padding_mask is not None:
        seen &= plain(key_padding_mask)[:, None, None] != 0
    if attn_mask is not None:
        seen &= plain(attn_mask) != 0
    q, k, v = (np.swapaxes(operand, 1, 2) for operand in (q, k, v))
    return np.swapaxes(attend(q, k, v, seen), 1, 2)


def few_pairs(n: int = 2, length: int = 8, *, _masks: bool = False) -> Any:
    """Each query has three keys, at distances that depend on the head. The masks leave it at least one."""
    if length < 5 or n * 2 * length * length > MOST_SCORES:
        return None
    n, row = 1 if _masks else n, np.arange(length)[:, None]  # CUDA's kernel reads one sequence's padding for all
    columns = np.stack([np.sort((row + np.array(steps)) % length).ravel() for steps in ([0, 1, 3], [0, 2, 4])])
    pairs = [
        given(np.broadcast_to(indices, (n, 2, indices.shape[-1])), "int32")
        for indices in (3 * np.arange(length + 1), columns)
    ]
    masks = {"key_padding_mask": given(row.T != 2), "attn_mask": given(~np.isin(row.T - row, [1, 2]))}
    return call(*(tensor(n, 2, length, 16) for _ in "qkv"), *pairs, **(masks if _masks else {}))


fused_attention(
    "nn.functional.sparse_attention",
    sparse_attention,
    few_pairs,
    attrs={"_masks": [True]},
    dtypes=("float32", "float64"),
)
