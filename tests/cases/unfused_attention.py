"""The fused attentions in Paddle's plain ops, a sequence at a time, for a worker to run in float64.

On the CPU, `scaled_dot_product_attention` is made of matmul and softmax. So it is Paddle that decides here how heads
are grouped, and where the causal diagonal starts.
"""

import itertools

import numpy as np
import paddle
import paddle.nn.functional as F


def _one(q, k, v, seen=None, mask=None, causal=False, scale=None):
    """Each tensor is [tokens, heads, width]. `seen` is a NumPy array of [queries, keys], with or without heads."""
    q = q if scale is None else q * paddle.to_tensor(scale * q.shape[-1] ** 0.5, "float64")
    if causal and (seen is not None or mask is not None):
        seen, causal = np.tri(len(q), len(k), dtype=bool) & (True if seen is None else seen), False
    if seen is not None:
        hiding = paddle.to_tensor(np.where(seen, 0, -1e9))
        mask = hiding if mask is None else mask + hiding
    if mask is not None:
        mask = mask.expand([1, q.shape[1], len(q), len(k)])
    out = F.scaled_dot_product_attention(q[None], k[None], v[None], mask, is_causal=causal)[0]
    return out if seen is None else out * paddle.to_tensor(np.atleast_2d(seen.any(-1)).T[..., None] * 1.0)


def _spans(starts):
    return [slice(start, end) for start, end in itertools.pairwise(starts.tolist())]


def flash_attention(q, k, v, dropout=0.0, causal=False, training=True):
    return F.scaled_dot_product_attention(q, k, v, None, dropout, causal, training)


def masked(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def flash_attn_qkvpacked(qkv, causal=False):
    *q, k, v = qkv.unbind(2)
    return flash_attention(paddle.concat(q, 2), k, v, causal=causal)


def flash_attn_unpadded(q, k, v, starts_q, starts_k, most_q, most_k, scale, causal=False):
    pairs = zip(_spans(starts_q), _spans(starts_k), strict=True)
    return paddle.concat([_one(q[i], k[j], v[j], causal=causal, scale=scale) for i, j in pairs])


def flash_attn_varlen_qkvpacked(qkv, starts, _, most, most_k, scale, causal=False, varlen_padded=True):
    results = []
    for i, span in enumerate(_spans(starts)):
        length = span.stop - span.start
        *q, k, v = (qkv[i * most : i * most + length] if varlen_padded else qkv[span]).unbind(1)
        results.append(out := _one(paddle.concat(q, 1), k, v, causal=causal, scale=scale))
        if varlen_padded and length < most:
            results.append(paddle.zeros([most - length, *out.shape[1:]], out.dtype))
    return paddle.concat(results)


def v3(q, k, v, causal=False, softmax_scale=None):
    seen = np.tri(k.shape[1], q.shape[1], dtype=bool).T[::-1, ::-1] if causal else None
    return paddle.stack([_one(*operands, seen, scale=softmax_scale) for operands in zip(q, k, v, strict=True)])


def flash_attention_v3_varlen(
    q, k, v, starts_q, starts_k, most_q, most_k, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0
):
    results = []
    for i, j in zip(_spans(starts_q), _spans(starts_k), strict=True):
        seen = np.ones((i.stop - i.start, j.stop - j.start), bool)
        diagonal, (before, after) = seen.shape[1] - len(seen), window_size
        seen = seen if before < 0 else np.triu(seen, diagonal - before)
        seen = np.tril(seen, diagonal) if causal else seen if after < 0 else np.tril(seen, diagonal + after)
        change = None
        if softcap:  # as a mask that takes each score to its capped value
            keys = k[j].repeat_interleave(q.shape[1] // k.shape[1], 1)
            scores = paddle.einsum("qhd,khd->hqk", q[i], keys) * (softmax_scale or q.shape[2] ** -0.5)
            change = paddle.tanh(scores / softcap) * softcap - scores
        results.append(_one(q[i], k[j], v[j], seen, change, scale=softmax_scale))
    return paddle.concat(results)


def flashmask_attention(q, k, v, indices=None, causal=False, window_size=None):
    n, length, heads = q.shape[:3]
    seen = np.ones((n, heads, length, length), bool)
    if window_size is not None:
        before, after = (window_size, 0) if causal else window_size
        seen = np.triu(np.tril(seen, after), -before)
    else:
        indices = indices.numpy()
        for i, head, key in np.ndindex(n, heads, length):
            column, bounds = seen[i, head, :, key], indices[i, head * indices.shape[1] // heads, key]
            if causal:
                column[bounds[0] : bounds[1] if len(bounds) == 2 else None] = False
            elif len(bounds) == 2:
                column[bounds[0] :] = column[: bounds[1]] = False
            else:
                column[bounds[0] : bounds[1]] = column[bounds[2] : bounds[3]] = False
    return paddle.stack([_one(q[i], k[i], v[i], seen[i], causal=causal) for i in range(n)])


def variable_length_memory_efficient_attention(
    q, k, v, lengths, key_lengths, mask=None, scale=None, causal=False, pre_cache_length=0
):
    out = paddle.zeros([*q.shape[:3], v.shape[3]], q.dtype)
    for i in range(len(q)):
        rows, columns = int(lengths[i, 0]), int(key_lengths[i, 0]) + pre_cache_length
        own = (operand.transpose([1, 0, 2]) for operand in (q[i, :, :rows], k[i, :, :columns], v[i, :, :columns]))
        added = None if mask is None else mask[i, :, :rows, :columns]
        out[i, :, :rows] = _one(*own, mask=added, causal=causal, scale=scale).transpose([1, 0, 2])
    return out


def sparse_attention(q, k, v, starts, columns, key_padding_mask=None, attn_mask=None):
    results, length = [], q.shape[2]
    for i in range(len(q)):
        ones = paddle.ones([columns.shape[2]])
        heads = zip(starts[i].astype("int64"), columns[i].astype("int64"), strict=True)
        seen = np.stack(
            [paddle.sparse.sparse_csr_tensor(*head, ones, [length] * 2).to_dense().numpy() for head in heads]
        )
        if attn_mask is not None:
            seen = seen * attn_mask.numpy() * key_padding_mask.numpy()[i]
        results.append(_one(*(operand[i].transpose([1, 0, 2]) for operand in (q, k, v)), seen > 0).transpose([1, 0, 2]))
    return paddle.stack(results)


def _rotated(x, cos, sin, run):
    """Each run of elements is paired with the next run."""
    quarter_turn = np.kron(np.eye(x.shape[-1] // run // 2), np.kron([[0, 1], [-1, 0]], np.eye(run)))
    return x * cos + x @ paddle.to_tensor(quarter_turn) * sin


def _heads(tokens, bias, shared, width):
    tokens = tokens if bias is None else tokens + bias.flatten()
    return tokens.reshape([len(tokens), -1, width]).split([-1, shared, shared], 1)


def masked_multihead_attention(x, cache, sequence_lengths=None, src_mask=None, rotary_emb_dims=0, **more):
    _, n, shared, room, width = cache.shape
    x = x.astype("float64") * more["qkv_out_scale"] if "qkv_out_scale" in more else x
    q, k, v = _heads(x, more.get("bias"), shared, width)
    if rotary_emb_dims:
        run = width // rotary_emb_dims // 2 if more.get("use_neox_rotary_style") else 1
        q, k = (_rotated(operand, *more["rotary_tensor"][:, :, 0], run) for operand in (q, k))
    keys = cache[0].reshape([n, shared, width // 4, room, 4]).transpose([0, 3, 1, 2, 4]).flatten(3).clone()
    values, results = cache[1].transpose([0, 2, 1, 3]).clone(), []
    for i in range(n):
        now = src_mask.shape[3] - 1 if sequence_lengths is None else int(sequence_lengths[i, 0])
        keys[i, now], values[i, now] = k[i], v[i]
        mask = None if src_mask is None else src_mask[i, :, :, : now + 1]
        results.append(_one(q[i : i + 1], keys[i, : now + 1], values[i, : now + 1], mask=mask).flatten())
    out = paddle.stack(results)
    out = (out + more["out_shift"]) * more["out_smooth"] if "out_shift" in more else out
    if "out_scale" in more:
        most = more.get("quant_max_bound", 127)
        out = (out * more["out_scale"] * most).round().clip(more.get("quant_min_bound", -127), most)
    keys = keys.reshape([n, room, shared, width // 4, 4]).transpose([0, 2, 3, 1, 4]).reshape(cache[0].shape)
    return out, paddle.stack([keys, values.transpose([0, 2, 1, 3])])


def int32(*args, **kwargs):
    return masked_multihead_attention(*args, **kwargs)


def block_multihead_attention(qkv, key_cache, value_cache, prompts, cached, new, *rest, block_size, **more):
    starts, table, (_, shared, _, width) = rest[-2], rest[-1].tolist(), key_cache.shape
    caches, results = [key_cache.clone(), value_cache.clone()], []
    for i, span in enumerate(_spans(starts)):
        first, end = int(cached[i]), int(cached[i]) + int(new[i])
        if first == end:
            continue
        q, k, v = _heads(qkv[span], more.get("qkv_bias"), shared, width)
        if "rope_emb" in more:
            angles, neox = more["rope_emb"][:, 0, first:end], more.get("use_neox_style")
            angles = angles if neox else angles.repeat_interleave(2, -1)
            q, k = (_rotated(operand, *angles, width // 2 if neox else 1) for operand in (q, k))
        places, past = [(table[i][step // block_size], step % block_size) for step in range(end)], []
        for cache, tokens in zip(caches, (k, v), strict=True):
            for (block, row), token in zip(places[first:], tokens, strict=True):
                cache[block, :, row] = token
            past.append(paddle.stack([cache[block, :, row] for block, row in places]))
        is_prompt = int(prompts[i]) > 0
        mask = more.get("mask" if is_prompt else "tgt_mask")
        mask = None if mask is None else mask[i, :, : len(q), :end]
        results.append(_one(q, *past, mask=mask, causal=is_prompt and mask is None).flatten(1))
    return paddle.concat(results), caches
