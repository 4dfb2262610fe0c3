"""Mixture of experts: sending tokens to their experts, and bringing the results back."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import call, drawn, given, op, plain, stored, tensor
from parity.cases.ops._quantizing import BLOCK, ONLY_FINITE, in_float8_blocks
from parity.judge.formats import E4M3

FUSED = "incubate.nn.functional"
EXPERTS, CHOICES = 4, 2
# A gate's output. Kernels take a weight of zero to mean that a token was dropped.
shares = drawn(lambda random, shape: random.uniform(0.05, 1, shape), "float32")


def rows_of(x: Any, sources: np.ndarray) -> Any:
    """Those rows of `x`, and zeros for -1."""
    return np.concatenate([x, np.zeros_like(x, shape=(1, *x.shape[1:]))])[sources]


def inverse(places: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` places, the flat position in `places` that names it, or -1."""
    sources = np.full(count + 1, -1)
    sources[places.ravel()] = np.arange(places.size)
    return sources[:count]


def routes(tokens: int, experts: int, choices: int, unrouted: float = 0.0) -> np.ndarray:
    """Distinct experts for each token. The first experts are the busiest."""
    random = np.random.default_rng(tokens)
    chosen = np.argsort(random.random((tokens, experts)) * np.arange(1, experts + 1))[:, :choices]
    return np.where(random.random(chosen.shape) < unrouted, -1, chosen)


def unzipped_places(routemap: np.ndarray, experts: int, alignment: int) -> tuple[np.ndarray, np.ndarray]:
    """The row for each token and expert, or -1; and the rows that each expert has, padded to the alignment."""
    sent = (routemap[..., None] == np.arange(experts)).any(1)
    sizes = -(-sent.sum(0) // alignment) * alignment
    return np.where(sent, np.cumsum(sizes) - sizes + np.cumsum(sent, 0) - 1, -1).astype(np.int32), sizes


def permute(
    x: Any,
    scale: Any,
    routemap: np.ndarray,
    probs: Any,
    num_experts: int,
    tokens_per_expert: list[int],
    padding_alignment: int,
    do_gather: bool = True,
    return_expert_indices: bool = False,
) -> Any:
    rowmap, sizes = unzipped_places(routemap, num_experts, padding_alignment)
    choices = inverse(np.where(routemap < 0, -1, np.take_along_axis(rowmap, routemap, 1)), sizes.sum())
    tokens = choices // routemap.shape[1]
    rows = rows_of(x, tokens if do_gather else tokens[:0])
    scales = rows_of(scale, tokens) if scale is not None and do_gather else probs.flatten()[:0]
    return (
        rows if scale is None else rows.astype(E4M3.name),
        rowmap,
        rows_of(probs.flatten(), choices).astype("float32"),
        scales.astype("float32"),
        np.append(routemap, np.int32(-1))[choices] if return_expert_indices else None,
    )


def zipped(tokens: int = 7, width: int = 2, *, _float8: bool = False, _alignment: int = 4, _experts: int = 5) -> Any:
    routemap, columns = routes(tokens, _experts, 4, unrouted=0.4), 16 * width
    scale = tensor(tokens, -(-columns // BLOCK), domain=shares) if _float8 else None
    counts = [int(np.sum(routemap == expert)) for expert in range(_experts)]
    x, probs = tensor(tokens, columns, dtype=E4M3.name if _float8 else None), tensor(tokens, 4, domain=shares)
    return x, scale, given(routemap, "int32"), probs, _experts, counts, _alignment


def unpermute(
    x: Any,
    rowmap: np.ndarray,
    routemap: np.ndarray,
    probs: Any,
    tokens: int,
    experts: int,
    using_mix_precision: bool = True,
    using_weighted_combine: bool = False,
) -> Any:
    terms = rows_of(x * probs[:, None] if using_weighted_combine else x, rowmap)
    total = terms.sum(1) if using_mix_precision else added_in_memory(terms)
    places = np.where(routemap < 0, -1, np.take_along_axis(rowmap, routemap, 1))
    return total, rows_of(probs, places).astype("float32")


def added_in_memory(terms: Any) -> Any:
    """Their sum along axis 1, rounded to the tensors' dtype at each step."""
    total = stored(terms[:, 0])
    for i in range(1, terms.shape[1]):
        total = stored(total + stored(terms[:, i]))
    return total


def unzipped(tokens: int = 7, width: int = 13) -> Any:
    routemap = routes(tokens, 5, 4, unrouted=0.4)
    rowmap, sizes = unzipped_places(routemap, 5, 4)
    x, probs = tensor(int(sizes.sum()), width), tensor(int(sizes.sum()), domain=shares)
    return x, given(rowmap, "int32"), given(routemap, "int32"), probs, tokens, 5


def combinable(tokens: int = 6, width: int = 13, *, _choices: int = CHOICES) -> tuple[Any, ...]:
    """Each row goes to one token at most. A choice that was dropped points at row 0, with a weight of zero."""
    random, shape = np.random.default_rng(tokens), (tokens, _choices)
    kept, places = random.random(shape) < 0.8, random.permutation(tokens * _choices)
    weights = given(kept * random.uniform(0.05, 1, shape))
    return tensor(places.size, width), weights, given(kept * places.reshape(shape), "int32")


def combine_gradients(x: Any, weights: Any, places: np.ndarray, upstream: Any) -> Any:
    """That of the weights is left as its terms, one for each column."""
    spread = (weights[..., None] * upstream[:, None]).reshape(places.size, x.shape[1])
    return rows_of(spread, inverse(np.where(plain(weights) == 0, -1, places), len(x))), x[places] * upstream[:, None]


def turns(chosen: np.ndarray, experts: int, first_choices_first: bool) -> np.ndarray:
    """How many choices of the same expert come before each."""
    order = chosen.T if first_choices_first else chosen
    before = np.cumsum(order.reshape(-1, 1) == np.arange(experts), 0)[np.arange(order.size), order.ravel()] - 1
    return before.reshape(order.shape).T if first_choices_first else before.reshape(order.shape)


def gate_dispatch(x: Any, gate: Any, corr_bias: Any, k: int, capacity: int, use_pad: bool) -> list[Any]:
    """The bias helps to choose, but is not in the weights. An expert drops the choices past its capacity."""
    (tokens, experts), scores = gate.shape, np.float32(plain(gate))
    scores = scores if corr_bias is None else scores + np.float32(plain(corr_bias))
    chosen = np.argsort(-scores, kind="stable")[:, :k]
    turn, counts = turns(chosen, experts, use_pad), np.bincount(chosen.ravel(), minlength=experts)
    starts = np.arange(experts) * capacity if use_pad else np.cumsum(counts) - counts
    places = np.where(turn < capacity, starts[chosen] + turn, -1)
    y = rows_of(x, inverse(places, experts * capacity if use_pad else tokens * k) // k)
    weights = np.where(places < 0, 0, np.take_along_axis(gate, chosen, 1)).astype("float32")
    return [y, weights, places.clip(0).T.astype(np.int32), np.cumsum(counts), chosen.astype(np.int32)]


def gate_dispatch_permute(x: Any, gate: Any, corr_bias: Any, k: int, capacity: int, world_size: int) -> Any:
    """The rows are grouped by local expert and then by rank, for an all-to-all exchange."""
    y, *rest = gate_dispatch(x, gate, corr_bias, k, capacity, True)
    return np.swapaxes(y.reshape(world_size, gate.shape[1] // world_size, capacity, x.shape[1]), 0, 1), *rest


def gate_dispatch_and_quant(*args: Any, use_pad: bool, use_pow2_scale: bool = False) -> Any:
    y, *rest = gate_dispatch(*args, use_pad=use_pad)  # type: ignore[misc]
    return *in_float8_blocks(y, 1, use_pow2_scale), *rest


def gated(unit: int = 1, **fixed: Any) -> Any:
    """The capacity is just enough for the average expert, so that some choices are dropped."""

    def form(pairs: int = 5, width: int = 13 // unit or 2, *, _k: int = CHOICES, _bias: bool = False) -> Any:
        tokens = 2 * pairs
        x, gate = tensor(tokens, unit * width), tensor(tokens, EXPERTS, domain=shares)
        bias = tensor(EXPERTS, domain=shares, grad=False) if _bias else None
        return call(x, gate, bias, _k, max(tokens * _k // EXPERTS, 1), **fixed) if tokens else None

    return form


def dispatch_partial(
    x: Any,
    weights: Any,
    chosen: np.ndarray,
    k: int,
    capacity: int,
    num_experts: int,
    use_pad: bool,
    expert_start_index: int,
    expert_end_index: int,
    reverse_token_drop: bool,
) -> Any:
    """For this rank's experts alone. First choices get a place first, but an expert's rows are in the tokens' order."""
    local = (np.arange(num_experts) >= expert_start_index) & (np.arange(num_experts) < expert_end_index)
    turn, counts = turns(chosen, num_experts, True), np.bincount(chosen.ravel(), minlength=num_experts)
    turn = counts[chosen] - 1 - turn if reverse_token_drop and not use_pad else turn
    kept, held = local[chosen] & (turn < capacity), local * np.minimum(counts, capacity)
    sizes = local * capacity if use_pad else held
    seat = turns(np.where(kept, chosen, num_experts), num_experts + 1, False)
    places = np.where(kept, (np.cumsum(sizes) - sizes)[chosen] + seat, -1)
    sources = inverse(places, sizes.sum()) // k
    return (
        rows_of(x, sources),
        np.where(kept, weights, 0).astype("float32"),
        places.clip(0).T.astype(np.int32),
        np.where(sources < 0, len(x), sources).astype(np.int32),
        counts,
        local * counts if use_pad else held,
    )


def partly_local(tokens: int = 10, width: int = 13) -> Any:
    """With no token for any local expert, Paddle returns memory that it never wrote."""
    chosen = routes(tokens, EXPERTS, CHOICES)
    tensors = tensor(tokens, width), tensor(tokens, CHOICES, domain=shares), given(chosen, "int32")
    ours = {"expert_start_index": 1, "expert_end_index": 3, "use_pad": True, "reverse_token_drop": False}
    return call(*tensors, CHOICES, tokens // 2 + 1, EXPERTS, **ours) if np.isin(chosen, [1, 2]).any() else None


op(
    "nn.functional.moe_permute",
    permute,
    zipped,
    attrs={
        "_float8": [True],
        "_alignment": [1, 16],
        "_experts": [40],
        "return_expert_indices": [True],
        "do_gather": [False],
    },
    dtypes=["bfloat16"],
    grad=False,
    modes=["eager"],
)
op(
    "nn.functional.moe_unpermute",
    unpermute,
    unzipped,
    attrs={"using_mix_precision": [False], "using_weighted_combine": [True]},
    dtypes=["bfloat16"],
    grad=False,
)
# Paddle gives the weights a gradient of another shape than theirs, so models call that kernel themselves.
op(
    f"{FUSED}.moe_combine",
    lambda x, weights, places: added_in_memory(x[places] * weights[..., None]),
    combinable,
    attrs={"_choices": [1, 8]},
    grad=False,
)
op(
    "_C_ops.moe_combine_grad",
    combine_gradients,
    lambda tokens=6, width=13: (*combinable(tokens, width), tensor(tokens, width)),
    name=f"{FUSED}.moe_combine.gradients",
    grad=False,
    modes=["eager"],
)
op(
    f"{FUSED}.moe_combine_no_weight",
    lambda x, weights, places, epsilon=1e-15: rows_of(x, np.where(np.abs(plain(weights)) > epsilon, places, -1)).sum(1),
    combinable,
    attrs={"_choices": [1, 8], "epsilon": [0.5]},
)
op(
    f"{FUSED}.moe_gate_dispatch",
    gate_dispatch,
    gated(use_pad=True),
    attrs={"_k": [1, 3], "_bias": [True], "use_pad": [False]},
    without={"grad/*use_pad=False*": "CUDA has a gradient only with padding"},
)
op(
    f"{FUSED}.moe_gate_dispatch_permute",
    gate_dispatch_permute,
    gated(world_size=2),
    attrs={"_k": [1, 3], "_bias": [True], "world_size": [1, 4]},
)
op(
    f"{FUSED}.moe_gate_dispatch_and_quant",
    gate_dispatch_and_quant,
    gated(BLOCK, use_pad=True, use_pow2_scale=False),
    attrs={"_bias": [True], "use_pad": [False], "use_pow2_scale": [True]},
    dtypes=["bfloat16"],
    grad=False,
    modes=["eager"],
    without=ONLY_FINITE,
)
op(
    f"{FUSED}.moe_gate_dispatch_partial_nosoftmaxtopk",
    dispatch_partial,
    partly_local,
    attrs=[{"use_pad": False}, {"use_pad": False, "reverse_token_drop": True}, {"expert_start_index": 0}],
)
