"""Calls whose definitions would hold many more elements than their inputs and outputs have."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from parity.cases.calls.syntax import Listed
from parity.cases.op import Op, call
from parity.cases.samples import leaves

_BROADCASTING_WEIGHT = (
    *("matmul", "linalg.matmul", "nn.functional.linear"),
    *("incubate.nn.functional.fused_linear", "incubate.nn.functional.fused_matmul_bias"),
)
_MOST_BY_BATCH = 1 << 20  # elements of a weight's gradients, one for each matrix of the batch
# The axis that counts the keys, in the second tensor.
_SEQUENCE_AXIS = {
    **dict.fromkeys(["scaled_dot_product_attention", "flash_attention", "flashmask_attention"], 1),
    **dict.fromkeys(["variable_length_memory_efficient_attention", "sparse_attention"], 2),
    **dict.fromkeys(["flash_attn_unpadded", "flash_attention_v3_varlen"], 0),
}


def attention_scores(op: Op, made: call) -> int:
    """At most how many there are. It is zero for any other op."""
    name, shapes = op.api.rpartition(".")[2], [leaf.shape for leaf in leaves((made.args, made.kwargs), Listed)]
    if name in _SEQUENCE_AXIS and len(shapes) > 1 and len(shapes[1]) > 2:
        return math.prod(shapes[0][:-1]) * shapes[1][_SEQUENCE_AXIS[name]]
    if name.endswith("qkvpacked") and shapes and len(shapes[0]) > 3:
        *sequences, parts, heads, _ = shapes[0]
        return math.prod(sequences) * sequences[-1] * (parts - 2) * heads
    return 0


def too_many_slopes(op: Op, made: call) -> bool:
    """Whether its gradient would come from finite differences, in a Jacobian of more than a million elements."""
    elements = sum(leaf.size for leaf in leaves((made.args, made.kwargs), Listed))
    return "grad/big/*" in op.without and elements > 1 << 10


def definition(op: Op) -> Callable[..., Any] | None:
    """The op's own, but a large batch that shares one weight is multiplied as one matrix, as in Paddle's kernels."""
    product = op.truth
    if product is None or op.api not in _BROADCASTING_WEIGHT:
        return product

    def folded(x: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        is_large = math.prod(x.shape[:-2]) * weight.size > _MOST_BY_BATCH
        if x.ndim < 3 or weight.ndim != 2 or kwargs.get("transpose_x") or not is_large:
            return product(x, weight, *args, **kwargs)
        return product(x.reshape(-1, x.shape[-1]), weight, *args, **kwargs).reshape(*x.shape[:-1], -1)

    return folded
