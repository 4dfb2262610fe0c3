"""Drawing the next token from the likeliest ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import among, call, drawn, follows, op, plain, tensor


def probabilities(ties: bool = False) -> Any:
    """Each row falls off by a tenth from token to token, in an order of its own."""

    def source(random: Any, shape: tuple[int, ...]) -> np.ndarray:
        ranks = random.permuted(np.indices(shape)[-1], axis=-1)
        weights = 0.9 ** (ranks // 3 * 3 if ties else ranks)
        return weights / weights.sum(-1, keepdims=True)

    return drawn(source)


def inputs(rows: int = 1024, tokens: int = 37, *, _p: float = 0.6, _ties: bool = False, _with: str = "") -> Any:
    seeds = drawn(lambda random, shape: random.integers(1 << 31, size=shape), "int64")
    domains = {"threshold": among([0.05, 0.08, 0.5], None), "topp_seed": seeds}
    optional = {_with: tensor(rows, 1, domain=domains[_with])} if _with else {}
    x, ps = tensor(rows, tokens, domain=probabilities(_ties)), tensor(rows, 1, domain=among([_p, _p * 0.75], None))
    return call(x, ps, **optional) if tokens >= 3 else None


def top_p_sampling(x: Any, ps: Any, k: int = 0, return_top: bool = False, **others: Any) -> Any:
    """For the shapes and dtypes."""
    return [(x[:, :count], np.zeros((len(x), count), np.int64)) for count in ((1, k) if return_top else (1,))]


def chances(x: np.ndarray, ps: np.ndarray, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row in falling order, and the chance of each token. When truncated, the last one counts only up to p."""
    falling, ps = -np.sort(-x), np.maximum(ps.reshape(-1, 1), 1e-30)
    room = ps - (np.cumsum(falling, -1) - falling)
    weights = np.clip(room, 0, falling) if mode == "truncated" else np.where(room > 0, falling, 0)
    return falling, weights / weights.sum(-1, keepdims=True)


def from_the_nucleus(
    outputs: Any, x: Any, ps: Any, threshold: Any = None, seed: int = -1, mode: str = "truncated", **others: Any
) -> dict[str, Any]:
    (scores, ids, *top), values = outputs, plain(x)
    if np.any(ids < 0):
        raise IndexError("a token is negative")
    chosen = np.take_along_axis(values, ids, -1)
    likelier = np.where(values > chosen, x, 0).sum(-1, keepdims=True)
    falling, weights = chances(values, plain(ps), mode)
    claims = {
        "the score is the token's": plain(scores) == chosen,
        "the likelier tokens add up to less than p": (np.minimum(likelier, ps.reshape(-1, 1)), likelier),
    }
    if top:
        top_scores, top_ids = plain(top[0]), top[1]
        claims["the top scores"] = top_scores == falling[:, : top_ids.shape[1]]
        claims["the top tokens"] = np.take_along_axis(values, top_ids, -1) == top_scores
    if threshold is not None:  # kernels differ in what they draw instead
        claims["none is below the threshold"] = chosen >= np.minimum(plain(threshold).reshape(-1, 1), falling[:, :1])
    elif seed < 0:  # with a seed, CUDA draws one number for all rows
        levels, kinds = np.unique(-falling, return_inverse=True)
        cdf = np.cumsum([0, *np.bincount(kinds.ravel(), weights.ravel())]) / max(len(values), 1)
        claims["distribution"] = follows(np.searchsorted(levels, -chosen), lambda v: cdf[np.ceil(v).astype(int)])
    return claims


op(
    "Tensor.top_p_sampling",
    top_p_sampling,
    inputs,
    attrs=[
        *({"_p": p} for p in (0.0, 0.15, 0.95)),
        {"_p": 0.15, "mode": "non-truncated"},
        {"_p": 0.95, "mode": "non-truncated"},
        {"_ties": True},
        {"_with": "threshold"},
        {"_with": "topp_seed"},
        {"seed": 2023},
        {"k": 3, "return_top": True},
    ],
    name="top_p_sampling",
    random=True,
    holds=from_the_nucleus,
)
