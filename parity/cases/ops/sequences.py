"""Embeddings, attention and recurrent networks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import between, call, drawn, given, indices, op, special, tensor
from parity.cases.ops.activations import softmax
from parity.cases.ops.losses import FINITE

STEPS = 33  # a bound on rounding errors grows with each step, until it says nothing
ONE_KERNEL = "one kernel serves every mode, and LSTM's forward check tries it on empty tensors"
GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


def embedding(ids: np.ndarray, table: Any, padding_idx: int | None = None) -> Any:
    return table[ids] if padding_idx is None else np.where(ids[..., None] == padding_idx % len(table), 0, table[ids])


def looked_up(
    rows: int = 4,
    columns: int = 5,
    words: int = 7,
    width: int = 6,
    *,
    padding_idx: int = 0,
    _ids: str = "int64",
    _rank: int = 2,
) -> Any:
    if padding_idx < -words:
        return None
    return tensor(*(2, rows, columns)[3 - _rank :], domain=indices(words, dtype=_ids)), tensor(words, width)


def gather_tree(ids: np.ndarray, parents: np.ndarray) -> np.ndarray:
    y, beams = np.empty_like(ids), np.indices(ids.shape[1:])[1]
    for step in reversed(range(len(ids))):
        y[step], beams = (np.take_along_axis(history[step], beams, 1) for history in (ids, parents))
    return y


op("nn.functional.embedding", embedding, looked_up, attrs={"padding_idx": [0, -2], "_ids": ["int32"], "_rank": [1, 3]})
op(
    "nn.functional.sequence_mask",
    lambda x, maxlen=None, dtype="int64": (np.arange(maxlen or x.max()) < x[..., None]).astype(dtype),
    lambda *shape: tensor(*shape, domain=between(1, 6)),
    attrs={"maxlen": [4, 9], "dtype": ["int32", "bool"]},
    dtypes=("int32", "int64"),
    kernel=["sequence_mask", "sequence_mask_scalar"],
    ranks=(1, 4),
)
op(
    "nn.functional.gather_tree",
    gather_tree,
    lambda steps=5, n=2, beams=3: (tensor(steps, n, beams), tensor(steps, n, beams, domain=between(0, beams - 1))),
    dtypes=("int32", "int64"),
    largest=5000,
    without={"empty:2": "no beam has a parent"},
)


def attention(q: Any, k: Any, v: Any, attn_mask: Any = None, is_causal: bool = False, scale: Any = None) -> Any:
    """Tensors are [batch, sequence, heads, width], and several heads of the query may share one of the key."""
    k, v = (np.repeat(operand, q.shape[2] // operand.shape[2], 2) for operand in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q * (scale or q.shape[-1] ** -0.5), k)
    if is_causal:
        attn_mask = np.tri(*scores.shape[2:], dtype=bool)
    if attn_mask is not None:
        scores = scores + (np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask)
    return np.einsum("bhqk,bkhd->bqhd", softmax(scores), v)


def attended(
    n: int = 2,
    queries: int = 4,
    keys: int = 5,
    width: int = 8,
    *,
    is_causal: bool = False,
    _mask: str = "",
    _heads: int = 2,
) -> Any:
    keys = queries if is_causal else keys  # libraries align the diagonal of an oblong differently
    if is_causal and queries > 300:
        return None
    some = drawn(lambda random, shape: (random.random(shape) < 0.6) | (np.arange(keys) == 0), "bool")
    masks = {"added": tensor(n, 1, queries, keys, grad=False), "bool": tensor(n, 1, queries, keys, domain=some)}
    shared = [tensor(n, keys, 2, width) for _ in "kv"]
    return call(tensor(n, queries, _heads, width), *shared, attn_mask=masks.get(_mask))


op(
    "nn.functional.scaled_dot_product_attention",
    attention,
    attended,
    attrs=[{"is_causal": True}, {"_mask": "added"}, {"_mask": "bool"}, {"scale": 0.5}, {"_heads": 4}],
    composite=True,
    kernel=("flash_attn", "memory_efficient_attention", "softmax", "matmul"),
    largest=5000,
    without=FINITE,
)


def cell(x: Any, states: Sequence[Any], weights: Sequence[Any], mode: str) -> list[Any]:
    """The next states."""
    from_input, from_state = x @ weights[0].T + weights[2], states[0] @ weights[1].T + weights[3]
    gates = np.split(from_input + from_state, GATES[mode], -1)
    if mode == "LSTM":
        memory = special.expit(gates[1]) * states[1] + special.expit(gates[0]) * np.tanh(gates[2])
        return [special.expit(gates[3]) * np.tanh(memory), memory]
    if mode == "GRU":
        reset, keep = map(special.expit, gates[:2])
        candidate = np.tanh(np.split(from_input, 3, -1)[2] + reset * np.split(from_state, 3, -1)[2])
        return [keep * states[0] + (1 - keep) * candidate]
    return [np.tanh(gates[0]) if mode == "RNN_TANH" else np.maximum(gates[0], 0)]


def rnn(x: Any, states: Any, weights: Any, mode: str, layers: int, both_ways: bool, lengths: Any = None) -> Any:
    """Time comes first. `weights` has the two matrices of each pass over the sequence, and then the two biases."""
    if not x.size or not states[0].size:
        raise ValueError("there is nothing to run over")
    ways, half, last = 1 + both_ways, len(weights) // 2, []
    for layer in range(layers):
        passes = []
        for i in range(layer * ways, (layer + 1) * ways):
            own, state = weights[2 * i : 2 * i + 2] + weights[half + 2 * i :][:2], [state[i] for state in states]
            outputs = {}
            for step in range(len(x))[:: -1 if i % ways else 1]:
                new = cell(x[step], state, own, mode)
                outputs[step] = new[0]
                if lengths is not None:
                    live = step < lengths[:, None]
                    outputs[step], new = (
                        np.where(live, new[0], 0),
                        [np.where(live, *pair) for pair in zip(new, state, strict=True)],
                    )
                state = new
            passes.append(np.stack([outputs[step] for step in range(len(x))]))
            last.append(state)
        x = np.concatenate(passes, -1)
    return x, [np.stack(states) for states in zip(*last, strict=True)]


def parameters(mode: str, widths: Sequence[int], hidden: int) -> list[Any]:
    """Of about the size that a layer starts with, so that the gates do not saturate."""

    def drawn_as(*shape: int) -> Any:
        return tensor(
            *shape, domain=drawn(lambda random, shape: random.uniform(-1, 1, shape) / max(shape[-1], 1) ** 0.5)
        )

    rows = GATES[mode] * hidden
    return [drawn_as(rows, size) for width in widths for size in (width, hidden)] + [
        drawn_as(rows) for _ in range(2 * len(widths))
    ]


def lengths_up_to(most: int, count: int, dtype: str, least: int = 1) -> Any:
    return given(np.maximum(most - np.arange(count) % 3, min(least, most)), dtype)


def recurrence(
    mode: str,
    steps: int = 3,
    n: int = 2,
    width: int = 4,
    hidden: int = 3,
    *,
    layers: int = 1,
    both_ways: bool = False,
    _lengths: bool = False,
) -> Any:
    if steps > STEPS or hidden > 130:
        return None
    ways = 1 + both_ways
    states = [tensor(layers * ways, n, hidden) for _ in range(1 + (mode == "LSTM"))]
    weights = parameters(mode, [width] * ways + [hidden * ways] * ways * (layers - 1), hidden)
    lengths = lengths_up_to(steps, n, "int32") if _lengths else None
    return call(tensor(steps, n, width), states, weights, mode, layers=layers, both_ways=both_ways, lengths=lengths)


def one_step(mode: str, n: int = 2, width: int = 4, hidden: int = 3) -> Any:
    return (
        tensor(n, width),
        [tensor(n, hidden) for _ in range(1 + (mode == "LSTM"))],
        parameters(mode, [width], hidden),
        mode,
    )


for _mode, _layer in {"LSTM": "LSTM", "GRU": "GRU", "RNN_TANH": "SimpleRNN", "RNN_RELU": "SimpleRNN"}.items():
    op(
        f"nn.{_layer}",
        rnn,
        partial(recurrence, _mode),
        attrs=[
            {"layers": 2},
            {"both_ways": True},
            {"_lengths": True},
            {"layers": 2, "both_ways": True},
            {"layers": 2, "_lengths": True},
            {"both_ways": True, "_lengths": True},
        ],
        run="parity.worker.ops.networks:rnn",
        kernel="rnn",
        name=f"rnn.{_mode.lower().removeprefix('rnn_')}_layers",
        modes=["eager"],
        composite=True,
        largest=1025,
        without={**FINITE, **({"grad/empty:?": ONE_KERNEL} if _mode == "LSTM" else {"empty:?": ONE_KERNEL})},
    )
    op(
        f"nn.{_layer}Cell",
        cell,
        partial(one_step, _mode),
        run="parity.worker.ops.networks:cell",
        kernel="matmul",
        name=f"{_mode.lower()}_cell",
        modes=["eager"],
        composite=True,
        largest=130,
        without=FINITE,
    )
