"""The routes of a mixture of experts."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.calls.rules.base import Domains, Named, Rule, just, of_tensors, shared_out
from parity.cases.domains import indices
from parity.cases.ops.experts import routes, unzipped_places
from parity.errors import Unsupported


def _routemap(tokens: int, choices: int, counts: Any) -> np.ndarray:
    """Each expert is chosen by so many tokens. The choices that are left over are -1."""
    if max(counts) > tokens or sum(counts) > tokens * choices:
        raise Unsupported("its experts have more tokens than there are")
    chosen = np.repeat(np.arange(len(counts)), counts)
    return np.pad(chosen, (0, tokens * choices - len(chosen)), constant_values=-1).reshape(choices, tokens).T


def _permuted(named: Named) -> Domains:
    tokens, choices = named["expert_routemap_topk"].shape
    return of_tensors(named, expert_routemap_topk=just(_routemap(tokens, choices, named["tokens_per_expert"])))


def _unpermuted(named: Named) -> Domains:
    (tokens, choices), experts = named["expert_routemap_topk"].shape, named["num_experts"]
    routed = min(named["hidden_states_unzipped"].shape[0], tokens * min(choices, experts))
    routemap = _routemap(tokens, choices, shared_out(routed, experts))
    rowmap, _ = unzipped_places(routemap, experts, 1)
    return of_tensors(named, expert_routemap_topk=just(routemap), zipped_expertwise_rowmap=just(rowmap))


def _chosen(named: Named) -> Domains:
    return of_tensors(named, expert_id=just(routes(named["x"].shape[0], named["num_experts"], named["k"])))


RULES: dict[str, Rule] = {
    "moe_permute": _permuted,
    "moe_unpermute": _unpermuted,
    "moe_gate_dispatch_partial_nosoftmaxtopk": _chosen,
    **dict.fromkeys(
        ["moe_combine", "moe_combine_no_weight"],
        lambda named: of_tensors(named, scatter_index=indices(named["x"].shape[0], unique=True)),
    ),
}
