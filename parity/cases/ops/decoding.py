"""Attention that writes the keys and values of new tokens into a cache, which is one of its results."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import HALVES, between, call, drawn, given, op, plain, roughly, stored, tensor
from parity.cases.ops._attention import MOST_SCORES, attend, offsets, padded, uneven, within, without_padding
from parity.cases.ops.attention import MEANINGLESS, RUN, WIDTH, fused_attention, lengths_up_to
from parity.judge.arithmetic import working
from parity.judge.compare import MARGIN

SUM_EPSILON = 1e-6  # CUDA's kernels add it to the softmax's sum
PARTIAL_OUTPUTS = 16  # which their threads hand to each other
NO_VIEWS = dict.fromkeys(
    ["transposed", "sliced"], "of a view, Paddle hands the kernel new memory in place of the cache"
)

cached_attention = partial(fused_attention, grad=False, mutates=True, without=MEANINGLESS | NO_VIEWS)


def rotated(x: Any, cos: Any, sin: Any, neox: bool, parts: int = 1) -> Any:
    """An element's partner is its neighbour; in the neox style, its like in the other half of its part of the head."""
    pairs = x.reshape(*x.shape[:-1], *((parts, 2, -1) if neox else (-1, 2, 1)))
    partners = np.stack([-pairs[..., 1, :], pairs[..., 0, :]], -2).reshape(x.shape)
    return stored(x * cos + partners * sin)


def from_partials(out: Any) -> Any:
    """Each partial output is rounded as a step is, which counts where they are subnormal."""
    return roughly(out, PARTIAL_OUTPUTS / 2 * working().underflow(working().step))


def heads_of(tokens: Any, bias: Any, shared: int, width: int) -> list[Any]:
    """The query, key and value, each as [tokens, heads, width]."""
    tokens = tokens if bias is None else stored(tokens + bias.ravel())
    return np.split(tokens.reshape(len(tokens), -1, width), [-2 * shared, -shared], 1)


def quantized(x: Any, low: float, high: float) -> np.ndarray:
    """Where rounding errors could give either of two integers, the element is not judged."""
    least, most = (np.clip(np.rint(x.value + way * MARGIN * x.bound()), low, high) for way in (-1, 1))
    return np.ma.masked_where(least != most, np.nan_to_num(least).astype("int8"))


def masked_multihead_attention(
    x: Any,
    cache_kv: Any,
    bias: Any = None,
    src_mask: Any = None,
    sequence_lengths: Any = None,
    rotary_tensor: Any = None,
    qkv_out_scale: Any = None,
    out_shift: Any = None,
    out_smooth: Any = None,
    rotary_emb_dims: int = 0,
    use_neox_rotary_style: bool = False,
    compute_dtype: str = "default",
    out_scale: float = -1,
    quant_round_type: int = 1,
    quant_max_bound: float = 127.0,
    quant_min_bound: float = -127.0,
) -> Any:
    """One new token in each sequence. Its place is the sequence's length, or else the last place of the mask."""
    _, n, shared, room, width = cache_kv.shape
    x = x.reshape(n, -1) if qkv_out_scale is None else stored(x.reshape(n, -1) * qkv_out_scale.ravel())
    q, k, v = heads_of(x, bias, shared, width)
    if rotary_emb_dims:
        cos, sin = rotary_tensor.ravel()[: 2 * n * width].reshape(2, n, 1, width)
        q, k = (rotated(operand, cos, sin, use_neox_rotary_style, rotary_emb_dims) for operand in (q, k))
    # The keys are cut into runs of 16 bytes, and lie as [batch, heads, runs, tokens, elements of a run].
    run = 4 if working().storage is working().wide else 8
    keys, values = np.swapaxes(cache_kv[0].reshape(n, shared, -1, room, run), 2, 3), cache_kv[1]
    now = np.full(n, src_mask.shape[3] - 1) if sequence_lengths is None else sequence_lengths.ravel()
    keys[np.arange(n), :, now], values[np.arange(n), :, now] = k.reshape(n, shared, -1, run), v
    used = within(now + 1)
    past = (np.swapaxes(cache.reshape(values.shape), 1, 2)[:, : used.shape[1]] for cache in (keys, values))
    k, v = (without_padding(cache, used) for cache in past)
    out = attend(q[:, None], k, v, used[:, None, None], None if src_mask is None else src_mask[..., : used.shape[1]])
    out = roughly(from_partials(out), SUM_EPSILON * np.nan_to_num(np.abs(plain(out)))).reshape(n, -1)
    if out_shift is not None:
        out = stored(stored(out) + out_shift) * out_smooth
    if out_scale > 0:
        out = quantized(stored(out) * np.float64(quant_max_bound * out_scale), quant_min_bound, quant_max_bound)
    return out, np.stack([np.swapaxes(keys, 2, 3).reshape(values.shape), values])


def one_step(
    n: int = 3,
    cached: int = 6,
    *,
    _group: int = 1,
    _width: int = 0,
    _mask: str = "",
    _bias: bool = False,
    _smooth: bool = False,
    _integers: bool = False,
    rotary_emb_dims: int = 0,
) -> Any:
    shared, width = (2, _width or WIDTH) if cached < 100 else (1, _width or 32)
    heads, room = shared * _group, cached + 3
    size = (heads + 2 * shared) * width
    # A kernel may take the new token's own mask to be zero.
    added = drawn(lambda random, shape: random.normal(size=shape) * ~np.isin(range(shape[3]), uneven(3, cached)))
    masks = {"shared": (n, 1, 1, room), "per-head": (n, heads, 1, room), "alone": (n, 1, 1, cached + 1)}
    optional = {
        "sequence_lengths": _mask != "alone" and lengths_up_to(n, cached),
        "src_mask": _mask and tensor(*masks[_mask], domain=added),
        "bias": _bias and tensor(heads + 2 * shared, width),
        "rotary_tensor": rotary_emb_dims and tensor(2, n, 1, 1, width, domain=between(-1, 1), dtype="float32"),
        "qkv_out_scale": _integers and tensor(size, domain=between(0.0005, 0.001), dtype="float32"),
        "out_shift": _smooth and tensor(heads * width),
        "out_smooth": _smooth and tensor(heads * width),
    }
    x = tensor(n, size, domain=between(-3000, 3000), dtype="int32") if _integers else tensor(n, size)
    return call(x, tensor(2, n, shared, room, width), **{name: value for name, value in optional.items() if value})


cached_attention(
    "incubate.nn.functional.masked_multihead_attention",
    masked_multihead_attention,
    one_step,
    attrs=[
        *({"_mask": mask} for mask in ("shared", "per-head", "alone")),
        *({"_width": width} for width in (32, 96, 128)),
        {"_group": 3},
        {"_bias": True},
        {"_smooth": True},
        {"rotary_emb_dims": 1},
        {"rotary_emb_dims": 1, "use_neox_rotary_style": True, "_bias": True, "_group": 2},
        {"rotary_emb_dims": 2, "use_neox_rotary_style": True},
        {"out_scale": 0.05},
        {"out_scale": 0.05, "quant_round_type": 0, "quant_max_bound": 100.0, "quant_min_bound": -3.0},
    ],
    name="masked_multihead_attention",
    modes=("eager",),  # a graph returns a third result, for beam search, that no kernel has written
)
cached_attention(
    "incubate.nn.functional.masked_multihead_attention",
    masked_multihead_attention,
    lambda *, _bias=False: call(
        *(made := one_step(_bias=_bias, _integers=True)).args, **made.kwargs, compute_dtype="fp16"
    ),
    attrs={"_bias": [True]},
    dtypes=("float16",),
    name="masked_multihead_attention.int32",
    modes=("eager",),
)


def block_multihead_attention(
    qkv: Any,
    key_cache: Any,
    value_cache: Any,
    prompts: np.ndarray,
    cached: np.ndarray,
    new: np.ndarray,
    *offsets_and_table: np.ndarray,
    qkv_bias: Any = None,
    rope_emb: Any = None,
    mask: Any = None,
    tgt_mask: Any = None,
    max_seq_len: int = -1,
    block_size: int = 64,
    use_neox_style: bool = False,
) -> Any:
    """Each sequence brings its whole prompt, or one more token, or nothing. A table lists its blocks of the cache."""
    table, (_, shared, _, width) = offsets_and_table[-1], key_cache.shape
    prompts, cached, new = (lengths.ravel() for lengths in (prompts, cached, new))
    present = within(new)
    position = np.arange(present.shape[1]) + cached[:, None]
    sequence, now = np.nonzero(present)[0], position[present]
    q, k, v = heads_of(qkv, qkv_bias, shared, width)
    if rope_emb is not None:
        cos, sin = np.repeat(rope_emb[:, 0, now], width // rope_emb.shape[-1], -1)
        q, k = (rotated(operand, cos, sin, use_neox_style) for operand in (q, k))
    used, caches, past = within(cached + new), [key_cache.copy(), value_cache.copy()], []
    steps = np.arange(used.shape[1])
    for cache, tokens in zip(caches, (k, v), strict=True):
        cache[table[sequence, now // block_size], :, now % block_size] = tokens
        past.append(without_padding(cache[table[:, steps // block_size], :, steps % block_size], used))
    # The mask of the prompts takes the place of the causal one.
    seen = used[:, None] & present[..., None] & ((steps <= position[..., None]) | (mask is not None))
    added = mask if tgt_mask is None else np.where((prompts == 0).reshape(-1, 1, 1, 1), tgt_mask[..., steps], 0)
    out = attend(padded(q, present), past[0], past[1], seen[:, None], added)[present]
    return from_partials(out).reshape(len(qkv), -1), *caches


def paged(
    n: int = 4,
    length: int = 40,
    *,
    _phase: str = "both",
    _group: int = 1,
    _rope: bool = False,
    _bias: bool = False,
    _mask: bool = False,
    block_size: int = 32,
    use_neox_style: bool = False,
) -> Any:
    """Where the phases are mixed, every fourth sequence has ended."""
    lengths, shared = uneven(n, length), 2 if max(n, length) < 100 else 1
    phases = np.resize(
        {"both": ["prompt", "step", "step", "ended"], "prompts": ["prompt"], "steps": ["step"]}[_phase], n
    )
    prompts, cached = (lengths * (phases == phase) for phase in ("prompt", "step"))
    new = prompts + (phases == "step")
    if not (n and length) or n * shared * _group * new.max() * length > MOST_SCORES:
        return None
    most, starts, size = length + 2, offsets(new), (_group + 2) * shared * WIDTH
    padding = most * np.arange(n) - starts[:-1]
    needed = within(-(-(cached + new) // block_size), -(-most // block_size))
    table = np.full(needed.shape, -1)
    table[needed] = np.random.default_rng(0).permutation(needed.sum() + 1)[1:]  # in no order, and one is left over
    counts = prompts, cached, new, np.repeat(padding, new), padding, starts, starts, table
    caches = [tensor(int(needed.sum()) + 1, shared, block_size, WIDTH) for _ in "kv"]
    optional = {
        "qkv_bias": _bias and tensor(size),
        "rope_emb": _rope and given(rotary_table(most, use_neox_style), "float32"),
        "mask": _mask and _phase == "prompts" and tensor(n, 1, length, length),
        "tgt_mask": _mask and _phase != "prompts" and tensor(n, 1, 1, most),
    }
    return call(
        tensor(int(new.sum()), size),
        *caches,
        *(given(count, "int32") for count in counts),
        **{name: value for name, value in optional.items() if value},
        max_seq_len=most,
        block_size=block_size,
    )


def rotary_table(length: int, neox: bool) -> np.ndarray:
    """The true one, since for one more token CUDA's kernel may compute the angles itself."""
    angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, WIDTH, 2) / WIDTH)
    return np.tile(np.stack([np.cos(angles), np.sin(angles)]), 1 + neox)[:, None, :, None]


cached_attention(
    "incubate.nn.functional.block_multihead_attention",
    block_multihead_attention,
    paged,
    attrs=[
        *({"_phase": phase, **masked} for phase in ("prompts", "steps") for masked in ({}, {"_mask": True})),
        {"_group": 3},
        {"_bias": True},
        {"_rope": True},
        {"_rope": True, "use_neox_style": True, "_bias": True, "_group": 2},
        {"block_size": 64},
        {"block_size": 128},
    ],
    dtypes=HALVES,
    name="block_multihead_attention",
    run=RUN + "block_multihead_attention",
    run_as_api=True,
)
op(
    "incubate.nn.functional.blha_get_max_len",
    lambda prompts, cached, batch: [
        lengths.ravel()[: len(batch)].max(initial=0, keepdims=True) for lengths in (prompts, cached)
    ],
    lambda n=5: (*(tensor(n, 1, domain=between(0, 5000)) for _ in "ed"), tensor(n, dtype="float32")),
    dtypes=("int32",),
    name="blha_get_max_len",
)
