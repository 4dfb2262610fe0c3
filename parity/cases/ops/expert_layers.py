"""Mixture of experts: the experts' own arithmetic, the balancing loss, and the bookkeeping of indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import among, between, booleans, call, constant, detached, given, op, tensor

FUSED = "incubate.nn.functional"
INDICES = ("int64", "int32")


def batched_gemm(lhs: Any, rhs: Any, batch_sizes: list[int], trans_lhs: bool = False, trans_rhs: bool = False) -> Any:
    """Each expert's rows times its matrix. With `trans_lhs`, both are cut into rows, as for the matrices' gradient."""
    parts = [slice(end - size, end) for size, end in zip(batch_sizes, np.cumsum(batch_sizes), strict=True)]
    if trans_lhs:
        return np.stack([lhs[part].T @ rhs[part] for part in parts])
    return np.concatenate(
        [lhs[part] @ (right.T if trans_rhs else right) for part, right in zip(parts, rhs, strict=True)]
    )


def grouped(rows: int = 5, depth: int = 19, width: int = 7, *, trans_lhs: bool = False, trans_rhs: bool = False) -> Any:
    rhs = (rows + 3, width) if trans_lhs else (3, width, depth) if trans_rhs else (3, depth, width)
    return tensor(rows + 3, depth), tensor(*rhs), [2, rows, 1]


def swiglu_weighted_bwd(x: Any, upstream: Any, probs: Any) -> Any:
    """The gradients of swiglu(x) · probs, and that product."""
    gate, value = x[:, : upstream.shape[1]], x[:, upstream.shape[1] :]
    sigmoid = 1 / (1 + np.exp(-gate))
    silu, weighted = gate * sigmoid, upstream * probs
    slopes = np.concatenate([weighted * value * sigmoid * (1 + gate - silu), weighted * silu], 1)
    return slopes, (upstream * (silu * value)).sum(1, keepdims=True).astype("float32"), silu * value * probs


def cal_aux_loss(
    gate_prob: Any,
    dispatch_mask: np.ndarray,
    tokens_mask: Any,
    dispatch_tokens_mask: np.ndarray | None,
    num_experts: int,
    use_group: bool,
    moe_k: int,
    clip_min: float,
) -> Any:
    """Σ (an expert's share of the tokens) · (its mean probability). The gradient leaves out the last correction."""
    own = constant(gate_prob.size) / num_experts if tokens_mask is None else tokens_mask.sum()
    count = own if dispatch_tokens_mask is None else constant(dispatch_tokens_mask.sum())
    length = np.maximum(count, clip_min)
    shares = dispatch_mask.reshape(-1, gate_prob.shape[1]).sum(0) / length
    loss = (gate_prob.sum(0) / length * shares).sum() * num_experts / (moe_k if use_group else 1)
    if tokens_mask is not None and dispatch_tokens_mask is not None and len(dispatch_tokens_mask) != len(gate_prob):
        loss = loss + (count / np.maximum(own, clip_min) - 1) * detached(loss)
    return loss, length, shares


def balance(tokens: int = 33, experts: int = 4, *, _masks: int = 0, _counted: bool = False) -> Any:
    """CUDA's kernel has a thread for each token, and needs one for each expert."""
    if not tokens >= experts > 1:
        return None
    sent = tensor(experts, domain=among(range(9))) if _counted else tensor(tokens, experts, domain=among([0, 1]))
    own = given(np.arange(tokens) % 4 < 3) if _masks else None
    everyones = tensor(2 * tokens, domain=booleans) if _masks > 1 else None
    probs = tensor(tokens, experts, domain=between(0, 1))
    return call(probs, sent, own, everyones, experts, use_group=False, moe_k=2, clip_min=1e-6)


def expand_modality_expert_id(
    expert_id: np.ndarray, num_expert_per_modality: int, group_size: int, modality_offset: int, is_group_expert: bool
) -> Any:
    """Each rank holds the experts of two modalities, one after the other."""
    ids = expert_id + is_group_expert * group_size * np.arange(expert_id.shape[1])
    count = num_expert_per_modality
    return (ids + (ids // count + modality_offset) * count if count else ids).astype(expert_id.dtype)


def counted(experts: int = 6) -> Any:
    counts = [expert * 5 % 7 for expert in range(1, experts + 1)]
    return given(counts, "int64"), counts, 2


op(
    f"{FUSED}.batched_gemm",
    batched_gemm,
    grouped,
    attrs=[{"trans_lhs": True}, {"trans_rhs": True}],
    dtypes=["bfloat16"],
    grad=False,
)
op(
    f"{FUSED}.fused_swiglu_weighted_bwd",
    swiglu_weighted_bwd,
    lambda rows=5, width=12: (
        tensor(rows, 2 * width),
        tensor(rows, width),
        tensor(rows, 1, domain=between(0, 1), dtype="float32"),
    ),
    dtypes=["bfloat16"],
    grad=False,
)
op(
    f"{FUSED}.cal_aux_loss",
    cal_aux_loss,
    balance,
    attrs={"_masks": [1, 2], "_counted": [True], "use_group": [True], "clip_min": [100.0]},
)
op(
    f"{FUSED}.int_bincount",
    lambda x, low, high, dtype: (x.reshape(-1, 1) == np.arange(low, high)).sum(0).astype(dtype),
    lambda *shape: call(tensor(*shape, domain=among(range(12), None)), low=0, high=12, dtype="int64"),
    attrs={"low": [3], "high": [9], "dtype": ["int32"]},
    dtypes=INDICES,
    ranks=(1, 2),
)
op(
    f"{FUSED}.expand_modality_expert_id",
    expand_modality_expert_id,
    lambda tokens=7, k=3: call(
        tensor(tokens, k, domain=among(range(8), None)),
        num_expert_per_modality=4,
        group_size=8,
        modality_offset=1,
        is_group_expert=False,
    ),
    attrs={"num_expert_per_modality": [0, 3], "modality_offset": [0], "is_group_expert": [True]},
    dtypes=INDICES,
)
op(
    f"{FUSED}.build_src_rank_and_local_expert_id",
    lambda _, counts, local: np.divmod(np.repeat(np.arange(len(counts), dtype=np.int32), counts), local),
    counted,
    dtypes=["int64"],
    largest=1025,
)
