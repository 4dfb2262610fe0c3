"""Segments, edges and neighbourhoods."""

from __future__ import annotations

import numpy as np

from parity.cases.calls.rules.base import Domains, Named, Rule, just, of_tensors, shared_out
from parity.cases.calls.syntax import Listed
from parity.cases.domains import drawn, indices
from parity.cases.samples import leaves

_SORTED = drawn(lambda random, shape: np.sort(random.integers(0, shape[0] // 2 + 1, shape)))
_PERMUTATION = drawn(lambda random, shape: random.permutation(shape[0]).reshape(shape))


def _edges(named: Named) -> Domains:
    nodes, size = named["x"].shape[0], named.get("out_size")
    targets = size if isinstance(size, int) and size > 0 else nodes
    return of_tensors(named, src_index=indices(nodes), dst_index=indices(targets), out_size=just(nodes))


def _adjacency(named: Named) -> Domains:
    """No two edges start at one node, so a neighbour tells its edge."""
    edges, nodes = named["row"].size, named["colptr"].size - 1
    return of_tensors(
        named,
        row=_PERMUTATION,
        colptr=drawn(lambda random, shape: np.r_[0, np.sort(random.integers(0, edges + 1, nodes - 1)), edges]),
        input_nodes=indices(nodes, unique=True),
        eids=_PERMUTATION,
        perm_buffer=just(np.arange(edges)),
    )


def _neighbourhoods(named: Named) -> Domains:
    """Each type of edge has its own neighbours and counts."""
    nodes = 3 * named["x"].size
    domains = {named["x"]: indices(nodes, unique=True)}
    for neighbours, counts in zip(leaves(named["neighbors"], Listed), leaves(named["count"], Listed), strict=True):
        domains |= {neighbours: indices(nodes), counts: just(shared_out(neighbours.size, counts.size))}
    return domains


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ["segment_sum", "segment_mean", "segment_max", "segment_min"],
        lambda named: of_tensors(named, segment_ids=_SORTED),
    ),
    **dict.fromkeys(["send_u_recv", "send_ue_recv", "send_uv"], _edges),
    **dict.fromkeys(["sample_neighbors", "weighted_sample_neighbors"], _adjacency),
    **dict.fromkeys(["reindex_graph", "reindex_heter_graph"], _neighbourhoods),
}
