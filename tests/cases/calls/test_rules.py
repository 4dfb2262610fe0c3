"""Values that are in range can still be idle. These must be valid, and must also differ from one another."""

import numpy as np
import pytest

from parity.cases.calls.rules import constrained
from parity.cases.calls.syntax import Listed
from parity.errors import Unsupported


def drawn(api, **named):
    """An argument that is a tuple stands for a tensor of that shape."""
    named = {name: Listed(value, "int32") if isinstance(value, tuple) else value for name, value in named.items()}
    domains, random = constrained(api, named), np.random.default_rng(0)
    tensors = {name: value for name, value in named.items() if isinstance(value, Listed) and value in domains}
    return {name: domains[tensor].draw(random, tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def unpadded(tokens, longest):
    offsets = {"cu_seqlens_q": (4,), "cu_seqlens_k": (4,), "max_seqlen_q": longest, "max_seqlen_k": longest}
    return drawn("flash_attn_unpadded", query=(tokens, 2, 8), key=(tokens, 2, 8), **offsets)["cu_seqlens_q"]


def test_sequences_cover_the_tokens_and_one_is_as_long_as_it_may_be():
    assert unpadded(17, 9).tolist() == [0, 9, 13, 17]
    with pytest.raises(Unsupported, match="17 tokens do not make 3 sequences of at most 5"):
        unpadded(17, 5)


def test_each_sequence_has_blocks_of_its_own_for_all_of_its_tokens():
    sizes = {"qkv": (3, 192), "key_cache": (12, 1, 32, 64), "block_tables": (3, 4), "seq_lens_decoder": (3,)}
    found = drawn("block_multihead_attention", **sizes, max_seq_len=1, rope_emb=None, tgt_mask=None)
    table, cached = found["block_tables"], found["seq_lens_decoder"]
    assert len(set(cached)) == 3 and cached.max() == 127
    assert ((table >= 0).sum(1) == cached // 32 + 1).all()
    assert len(set(table[table >= 0])) == (table >= 0).sum() and table.max() < 12


def test_each_expert_gets_its_count_of_distinct_tokens():
    counts = [3, 5, 0, 4]
    routemap = drawn("moe_permute", expert_routemap_topk=(5, 3), tokens_per_expert=counts)["expert_routemap_topk"]
    assert [(routemap == expert).any(1).sum() for expert in range(4)] == counts


def test_edges_end_within_the_size_of_the_result():
    found = drawn("send_u_recv", x=(9, 2), src_index=(200,), dst_index=(200,), out_size=4)
    assert (set(found["src_index"]), set(found["dst_index"])) == (set(range(9)), set(range(4)))


def test_an_unknown_size_of_a_broadcast_is_that_of_its_axis():
    sizes = [Listed((), "int64") for _ in range(3)]
    domains = constrained("expand", {"x": Listed((5, 7), "bool"), "shape": sizes})
    assert [int(domains[size].draw(np.random.default_rng(0), (), "int64")) for size in sizes] == [1, 5, 7]
