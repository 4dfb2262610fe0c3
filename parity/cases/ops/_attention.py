"""What every fused attention computes. Tensors are [batch, sequence, heads, width]."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import detached, plain, roughly, stored
from parity.cases.ops.activations import softmax
from parity.judge.arithmetic import working
from parity.judge.tracked import Tracked
from parity.judge.tracked.array import derive

MOST_SCORES = 300_000  # of one sample: the definition keeps them all


def attend(q: Any, k: Any, v: Any, seen: Any = True, mask: Any = None, scale: Any = None, softcap: float = 0) -> Any:
    """`seen` says which keys each query attends to, and `mask` is added to the scores. Both are [batch, heads, q, k].

    Neighbouring heads of the query share one of the key. A query that sees no key gives zeros.
    """
    q, k, v = (np.swapaxes(np.repeat(operand, q.shape[2] // operand.shape[2], 2), 1, 2) for operand in (q, k, v))
    # As a NumPy float, the scale is not rounded to half precision. No fused kernel does that.
    scores = q @ np.swapaxes(k, 2, 3) * np.float64(scale or q.shape[3] ** -0.5)
    if softcap:
        scores = np.tanh(scores / softcap) * softcap
    if mask is not None:
        seen = seen & (plain(mask) != -np.inf)
        scores = scores + np.where(seen, mask, 0)
    seen = np.broadcast_to(seen, scores.shape)
    blind = ~seen.any(-1, keepdims=True)
    out = _weighted(np.where(seen, scores, np.where(blind, 0, -np.inf)), v, blind)
    # A kernel may skip a hidden key, or multiply it by zero. So a NaN there may spread, and need not.
    spoilt = (np.isnan(v) | np.isnan(k).any(-1, keepdims=True)).astype(float)
    if spoilt.any():
        out = unjudged(out, (~seen @ spoilt > 0) & (seen @ spoilt == 0))
    return np.swapaxes(out, 1, 2)


def _weighted(scores: Any, v: Any, blind: np.ndarray) -> Any:
    """The weights pass through half precision. The gradient kernel takes the mean of their gradient from the output."""
    room: list[Any] = [0.0]

    def leaving(g: Tracked) -> Tracked:
        room[0] = plain(weights) * np.sum(np.abs(g.value) * stored(detached(out)).bound(), -1, keepdims=True)
        return g

    weights = np.where(blind, 0, softmax(derive(scores.value, scores.error, [(scores, lambda g: roughly(g, room[0]))])))
    # The gradient kernel rounds them after the division by their sum, when small ones are subnormal in float16.
    weights = roughly(weights, np.fmin(plain(weights), working().underflow(working().storage)))
    out = weights @ v
    return derive(out.value, out.error, [(out, leaving)])


def unjudged(x: Any, where: np.ndarray) -> Any:
    return roughly(x, np.where(where, np.inf, 0.0))


def within(lengths: np.ndarray, size: int | None = None) -> np.ndarray:
    """Which places of [batch, size] hold a token."""
    return np.arange(lengths.max() if size is None else size) < lengths.reshape(-1, 1)


def without_padding(x: Any, present: np.ndarray) -> Any:
    """Zeros in its place, since whatever lies there may not reach the result."""
    return np.where(present[..., None, None], x, 0)


def padded(tokens: Any, present: np.ndarray) -> Any:
    """Sequences that lie end to end, as a batch."""
    batch = np.zeros_like(tokens, shape=(*present.shape, *tokens.shape[1:]))
    batch[present] = tokens
    return batch


def uneven(count: int, longest: int) -> np.ndarray:
    """Lengths for a batch, of which the second is the longest."""
    shares = np.resize([2, 3, 1] if count > 1 else [3], count)
    return -(-longest * shares // 3)


def offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)])
