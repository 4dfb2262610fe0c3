"""The lengths, offsets, masks and block tables of attention; positions; and quantized weights."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from parity.cases.calls.rules.base import Domains, Named, Rule, just, of_tensors, shared_out
from parity.cases.domains import drawn, indices
from parity.cases.ops._attention import offsets, uneven, within
from parity.cases.ops._quantizing import full_scale_codes
from parity.cases.ops.attention import documents
from parity.errors import Unsupported


def _lengths(tokens: int, count: int, longest: Any) -> np.ndarray:
    """Of `count` sequences that lie end to end. The first is as long as it may be."""
    first = min(longest if isinstance(longest, int) and longest > 0 else tokens, tokens - count + 1)
    lengths = np.array([first, *(shared_out(tokens - first, count - 1) if count > 1 else ())])
    if lengths.sum() != tokens or lengths.max() > first or lengths.min() < 1:
        raise Unsupported(f"{tokens} tokens do not make {count} sequences of at most {longest}")
    return lengths


def _end_to_end(queries: str, keys: str) -> Rule:
    def rule(named: Named) -> Domains:
        def starts(side: str, tokens: int) -> np.ndarray:
            count, longest = named[f"cu_seqlens_{side}"].size - 1, named[f"max_seqlen_{side}"]
            return offsets(uneven(count, longest) if named.get("varlen_padded") else _lengths(tokens, count, longest))

        of_queries, of_keys = starts("q", named[queries].shape[0]), starts("k", named[keys].shape[0])
        return of_tensors(named, cu_seqlens_q=just(of_queries), cu_seqlens_k=just(of_keys))

    return rule


def _padded(named: Named) -> Domains:
    (count, _, queries, _), keys = named["query"].shape, named["key"].shape[2] - named.get("pre_cache_length", 0)
    return of_tensors(named, seq_lens=just(uneven(count, queries)), kv_seq_lens=just(uneven(count, keys)))


def _sparse_pairs(named: Named) -> Domains:
    """Each query sees its own key and the next few, and no mask hides its own."""
    length = named["query"].shape[2]
    counts = shared_out(named["sparse_csr_columns"].shape[-1], length)
    if counts.min() < 1 or counts.max() > length:
        raise Unsupported("some query would have no key, or one key twice")
    columns = np.concatenate([np.sort((row + np.arange(count)) % length) for row, count in enumerate(counts)])
    return of_tensors(
        named,
        sparse_csr_offset=just(offsets(counts)),
        sparse_csr_columns=just(columns),
        key_padding_mask=just(1),
        attn_mask=drawn(lambda random, shape: (random.random(shape) < 0.6) | np.eye(length, dtype=bool)),
    )


def _one_step(named: Named) -> Domains:
    """A kernel may take the new token's own mask to be zero."""
    (_, count, _, room, _), mask = named["cache_kv"].shape, named["src_mask"]
    last = min(room, mask.shape[-1] if mask else room) - 1
    now = uneven(count, last) if named["sequence_lengths"] else np.array([last])
    added = drawn(lambda random, shape: random.normal(size=shape) * ~np.isin(range(shape[-1]), now))
    return of_tensors(named, sequence_lengths=just(now), src_mask=added)


def _paged(named: Named) -> Domains:
    """With one token for each sequence, it is a step of decoding. With more, they are prompts."""
    tokens, (blocks, _, block_size, width) = named["qkv"].shape[0], named["key_cache"].shape
    count, columns = named["block_tables"].shape
    new = _lengths(tokens, count, named["max_seq_len"])
    limits = [named[name].shape[axis] for name, axis in (("rope_emb", 2), ("tgt_mask", 3)) if named[name]]
    room = min([min(columns, blocks // count) * block_size, *limits])
    prompts, cached = (0 * new, uneven(count, room - 1)) if tokens == count else (new, 0 * new)
    if (cached + new).max() > room:
        raise Unsupported("its cache has no room for its tokens")
    needed, starts = within(-(-(cached + new) // block_size), columns), offsets(new)
    table = np.full(needed.shape, -1)
    table[needed] = np.random.default_rng(0).permutation(blocks)[: needed.sum()]
    padding = max(named["max_seq_len"], new.max()) * np.arange(count) - starts[:-1]
    return of_tensors(
        named,
        seq_lens_encoder=just(prompts),
        seq_lens_decoder=just(cached),
        seq_lens_this_time=just(new),
        padding_offsets=just(np.repeat(padding, new)),
        cum_offsets=just(padding),
        cu_seqlens_q=just(starts),
        cu_seqlens_k=just(starts),
        block_tables=just(table),
        max_enc_len_this_time=just(prompts.max()),
        max_dec_len_this_time=just(cached.max()),
        rope_emb=drawn(lambda random, shape: _rotary_table(shape, width)),
    )


def _rotary_table(shape: tuple[int, ...], width: int) -> np.ndarray:
    """The true one, since in a step of decoding CUDA's kernel may compute the angles itself."""
    angles = np.arange(shape[2])[:, None] / 10000 ** (np.arange(shape[-1]) % (width // 2) * 2 / width)
    return np.broadcast_to(np.stack([np.cos(angles), np.sin(angles)])[:, None, :, None], shape)


def _positions(named: Named) -> Domains:
    q, sin = named["q"], named["sin"]
    steps = sin.size // q.shape[-1] if sin else q.shape[0 if named["time_major"] else 1]
    return of_tensors(named, position_ids=indices(steps))


RULES: dict[str, Rule] = {
    **dict.fromkeys(["flash_attn_unpadded", "flash_attention_v3_varlen"], _end_to_end("query", "key")),
    "flash_attn_varlen_qkvpacked": _end_to_end("qkv", "qkv"),
    "flashmask_attention": lambda named: of_tensors(
        named, startend_row_indices=drawn(partial(documents, named["causal"], False))
    ),
    "variable_length_memory_efficient_attention": _padded,
    "sparse_attention": _sparse_pairs,
    "masked_multihead_attention": _one_step,
    "block_multihead_attention": _paged,
    "fused_rotary_position_embedding": _positions,
    "weight_only_linear": lambda named: of_tensors(named, weight=full_scale_codes(named["weight_dtype"] == "int4")),
    "weight_dequantize": lambda named: of_tensors(named, x=full_scale_codes(named["algo"].endswith("4"))),
    "llm_int8_linear": lambda named: of_tensors(named, weight=full_scale_codes(False)),
}
