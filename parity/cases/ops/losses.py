"""Losses between two tensors of one shape, and between embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import (
    among,
    between,
    call,
    detached,
    either,
    indices,
    op,
    or_backward,
    plain,
    positive,
    real,
    special,
    stored,
    tensor,
)
from parity.cases.ops._losses import loss
from parity.cases.ops.activations import log_softmax
from parity.cases.ops.normalization import cosine_similarity, pairwise_distance

probability, signs = between(0, 1), among([-1, 1], None)
FINITE = {"*inf*": "formulas that are equal for finite numbers differ at infinity"}


def pair(scores: Any = real, labels: Any = real, grad: bool = False) -> Any:
    return lambda *shape: (tensor(*shape, domain=scores), tensor(*shape, domain=labels, grad=grad))


def hinge(x: Any) -> Any:
    return np.maximum(x, 0)


def huber(x: Any, label: Any, delta: float = 1, is_huber: bool = True) -> Any:
    gap = abs(x - label)
    inner = np.minimum(gap, delta)
    y = np.where(plain(gap) <= delta, 0.5 * inner * inner, delta * (gap - 0.5 * delta))
    return y if is_huber else y / delta


def kl_div(x: Any, label: Any, log_target: bool = False) -> Any:
    if log_target:
        return np.exp(label) * (label - x)
    return np.where(label == 0, 0, either(label * (np.log(label) - x), label * np.log(label) - label * x))


def weighed(y: Any, weight: Any) -> Any:
    return y if weight is None else stored(y) * weight


def binary_cross_entropy(p: Any, label: Any, weight: Any = None) -> Any:
    """Paddle and PyTorch both stop a logarithm at -100, so that a saturated sigmoid has a finite loss."""
    y = -(label * np.maximum(np.log(p), -100) + (1 - label) * np.maximum(np.log(1 - p), -100))
    return weighed(y, weight)


def softplus(x: Any) -> Any:
    top = np.maximum(plain(x), 0)
    return top + np.log(np.exp(x - top) + np.exp(-top))


def soft_margin(x: Any, label: Any) -> Any:
    """Its gradient may divide before it multiplies, and pass through subnormal numbers."""
    return or_backward(softplus, z := -label * x, lambda g, y: g / (1 + np.exp(z)) * np.exp(z))


def with_logits(x: Any, label: Any, weight: Any = None, pos_weight: Any = None) -> Any:
    if pos_weight is not None:
        factor = stored(stored(label * stored(pos_weight - 1)) + 1)
        y = or_backward(
            lambda x: (1 - label) * x + factor * softplus(-x),
            x,
            lambda g, y: g * (factor * special.expit(x) - pos_weight * label),
        )
        return weighed(y, weight)

    def forward(x: Any) -> Any:
        return either(softplus(x) - x * label, (1 - label) * x + softplus(-x))

    y = or_backward(forward, x, lambda g, y: g * (special.expit(x) - label))
    return weighed(y, weight)


def focal(x: Any, label: Any, normalizer: Any = 1, alpha: float = 0.25, gamma: float = 2) -> Any:
    p = special.expit(x)
    right = p * label + (1 - p) * (1 - label)
    return (alpha * label + (1 - alpha) * (1 - label)) * (1 - right) ** gamma * with_logits(x, label) / normalizer


def poisson(x: Any, label: Any, log_input: bool = True, full: bool = False, epsilon: float = 1e-8) -> Any:
    y = np.exp(x) - label * x if log_input else x - label * np.log(x + epsilon)
    stirling = label * np.log(label) - label + 0.5 * np.log(2 * np.pi * label)
    return y + np.where(label > 1, stirling, 0) if full else y


def gaussian(x: Any, label: Any, variance: Any, full: bool = False, epsilon: float = 1e-6) -> Any:
    """The floor under the variance is for stability alone: the gradient passes through it."""
    variance = variance + detached(hinge(epsilon - variance))
    return 0.5 * (np.log(variance) + (x - label) ** 2 / variance) + full * 0.5 * float(np.log(2 * np.pi))


def weighted(scores: Any) -> Any:
    def form(*shape: int, _weights: str = "") -> Any:
        weights = {_weights: tensor(*shape[-1:], domain=between(0.25, 2), grad=False)} if _weights else {}
        return call(*pair(scores, probability)(*shape), **weights)

    return form


def focused(*shape: int, _normalizer: bool = False) -> Any:
    normalizer = {"normalizer": tensor(1, domain=between(1, 4), grad=False)} if _normalizer else {}
    return call(*pair(real, among([0, 1], None))(*shape), **normalizer)


op(
    "nn.functional.square_error_cost",
    lambda x, label: (x - label) ** 2,
    pair(grad=True),
    composite=True,
    kernel="square",
)
loss("mse_loss", lambda x, label: (x - label) ** 2, pair(grad=True), composite=True, kernel="square")
loss("l1_loss", lambda x, label: abs(x - label), pair(grad=True), composite=True, kernel="abs")
loss("smooth_l1_loss", huber, pair(grad=True), {"delta": [0.25, 2.0], "is_huber": [False]}, kernel="huber_loss")
loss(
    "kl_div",
    kl_div,
    pair(real, probability),
    {"reduction": ["mean", "sum", "batchmean"], "log_target": [True]},
    kernel="kldiv_loss",
)
op(
    "nn.functional.log_loss",
    lambda p, label, epsilon=1e-4: -label * np.log(p + epsilon) - (1 - label) * np.log(1 - p + epsilon),
    lambda n=19: pair(probability, probability)(n, 1),
    attrs={"epsilon": [0.125]},
    dtypes=("float32", "float16", "bfloat16"),
)
loss("binary_cross_entropy", binary_cross_entropy, weighted(probability), {"_weights": ["weight"]}, kernel="bce_loss")
loss(
    "binary_cross_entropy_with_logits",
    with_logits,
    weighted(real),
    {"_weights": ["weight", "pos_weight"]},
    kernel="sigmoid_cross_entropy_with_logits",
    ranks=(1, 5),
    without=FINITE,
)
loss(
    "sigmoid_focal_loss",
    focal,
    focused,
    {"_normalizer": [True], "alpha": [0.75], "gamma": [3.0]},
    composite=True,
    ranks=(1, 5),
    without=FINITE,
)
loss("soft_margin_loss", soft_margin, pair(real, signs), composite=True, without=FINITE)
loss(
    "multi_label_soft_margin_loss",
    lambda x, label, weight=1: (weight * (label * softplus(-x) + (1 - label) * softplus(x))).mean(-1),
    weighted(real),
    {"_weights": ["weight"]},
    composite=True,
    ranks=(2, 2),
    without=FINITE,
)
loss(
    "poisson_nll_loss",
    poisson,
    pair(positive, positive),
    {"log_input": [False], "full": [True], "epsilon": [0.25]},
    composite=True,
)
loss(
    "gaussian_nll_loss",
    gaussian,
    lambda *shape: (*pair(grad=True)(*shape), tensor(*shape, domain=between(0.01, 3))),
    {"full": [True], "epsilon": [0.5]},
    composite=True,
)
loss(
    "hinge_embedding_loss",
    lambda x, label, margin=1: np.where(label == 1, x, hinge(margin - x)),
    pair(real, signs),
    {"margin": [0.25]},
    composite=True,
    ranks=(1, 5),
)
loss(
    "margin_ranking_loss",
    lambda x, other, label, margin=0: hinge(margin - label * (x - other)),
    lambda *shape: (tensor(*shape), *pair(real, signs)(*shape)),
    {"margin": [0.25]},
    composite=True,
    ranks=(1, 5),
)


def cosine_embedding(x: Any, y: Any, label: Any, margin: float = 0) -> Any:
    """Paddle adds a little to each squared length, which a further coordinate does too."""
    little = np.full((len(x), 1), np.sqrt(1e-11))
    x, y = np.concatenate([x, little, 0 * little], 1), np.concatenate([y, 0 * little, little], 1)
    cosine = cosine_similarity(x, y, eps=0)
    return np.where(label == 1, 1 - cosine, hinge(cosine - margin))


def triplet(anchor: Any, near: Any, far: Any, margin: float = 1, swap: bool = False, **metric: Any) -> Any:
    apart = pairwise_distance(anchor, far, **metric)
    apart = np.minimum(apart, pairwise_distance(near, far, **metric)) if swap else apart
    close = pairwise_distance(anchor, near, **metric)
    return hinge(either(close - apart + margin, margin + close - apart))


def npair(anchor: Any, near: Any, labels: Any, l2_reg: float = 0.002) -> Any:
    if not anchor.size:
        raise ValueError("there are no pairs")
    same = np.asarray(labels[:, None] == labels)
    entropy = -np.sum(log_softmax(anchor @ near.T) * same / same.sum(1, keepdims=True), 1).mean()
    return entropy + ((anchor * anchor).sum(1).mean() + (near * near).sum(1).mean()) * 0.25 * l2_reg


def three(rows: int = 6, width: int = 5) -> Any:
    return tuple(tensor(rows, width) for _ in range(3))


loss(
    "cosine_embedding_loss",
    cosine_embedding,
    lambda rows=8, width=5: (tensor(rows, width), tensor(rows, width), tensor(rows, domain=among([-1, 1]))),
    {"margin": [-0.25]},
    composite=True,
)
TRIPLET = {"margin": [2.5], "swap": [True]}
loss("triplet_margin_loss", triplet, three, {**TRIPLET, "p": [1], "epsilon": [0.25]}, composite=True)
loss(
    "triplet_margin_with_distance_loss",
    triplet,
    three,
    TRIPLET,
    composite=True,
    without=dict.fromkeys(["nan*", "*inf*"], "it refuses a distance that is NaN"),
)
op(
    "nn.functional.npair_loss",
    npair,
    lambda rows=6, width=5: (tensor(rows, width), tensor(rows, width), tensor(rows, domain=indices(3))),
    attrs={"l2_reg": [0.5]},
    dtypes=["float32"],
    composite=True,
    largest=300,
    without=FINITE,
)
