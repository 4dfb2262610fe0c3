"""Losses of scores for classes, and the encodings of labels."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import among, between, call, constant, detached, drawn, op, or_backward, real, stored, tensor
from parity.cases.ops._losses import loss, picked_class, reduced, unreduced
from parity.cases.ops.activations import log_softmax, softmax
from parity.cases.ops.losses import FINITE, hinge, probability, softplus

IGNORED = -100


def nll_loss(
    scores: Any, label: Any, reduction: str, weight: Any = None, ignore_index: int = IGNORED, axis: int = 1
) -> Any:
    """The mean is over the labels that count, by their weights."""
    counted = label != ignore_index
    label = np.where(counted, label, 0)
    weights = np.where(counted, constant(1) if weight is None else weight[label], 0)
    losses = np.where(counted, -stored(picked_class(scores, label, axis)) * weights, 0)
    if reduction != "mean":
        return reduced(losses, reduction)
    return stored(reduced(losses, "sum")) / stored(weights.sum()) if counted.any() else reduced(losses, "sum")


def smoothed(label: Any, prior_dist: Any = None, epsilon: float = 0.1) -> Any:
    return (1 - constant(epsilon)) * label + epsilon * (
        constant(1) / label.shape[-1] if prior_dist is None else prior_dist
    )


def soft_entropy(x: Any, label: Any, axis: int = -1) -> Any:
    return -np.sum(label * stored(log_softmax(x, axis)), axis, keepdims=True)


def cross_entropy(
    x: Any, label: Any, axis: int = -1, use_softmax: bool = True, label_smoothing: float = 0, **options: Any
) -> Any:
    if label_smoothing:
        target = smoothed(constant(np.eye(x.shape[-1])[label]), epsilon=label_smoothing)
        return reduced(soft_entropy(x, stored(target))[..., 0], options["reduction"])
    return nll_loss(log_softmax(x, axis) if use_softmax else np.log(x), label, axis=axis, **options)


def softmax_with_cross_entropy(
    x: Any, label: Any, soft_label: bool = False, axis: int = -1, return_softmax: bool = False, **options: Any
) -> Any:
    if soft_label:
        loss = soft_entropy(x, label, axis)
    else:
        hard = cross_entropy(np.moveaxis(x, axis, -1), np.squeeze(label, axis), reduction="none", **options)
        loss = np.expand_dims(hard, axis)
    return (loss, detached(softmax(x, axis))) if return_softmax else loss


def labels(classes: int, ignored: int | None = None, dtype: str = "int64") -> Any:
    def source(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        label = random.integers(classes, size=shape)
        if ignored is not None:
            label.flat[1::3] = ignored
        return label

    return drawn(source, dtype)


def classified(
    rows: int = 6,
    classes: int = 5,
    *,
    _inner: tuple[int, ...] = (),
    _weight: bool = False,
    _ignored: bool = False,
    ignore_index: int = IGNORED,
) -> Any:
    """Classes are along axis 1."""
    skipped = ignore_index if _ignored or ignore_index != IGNORED else None
    weight = {"weight": tensor(classes, domain=between(0.25, 2), grad=False)} if _weight else {}
    return call(tensor(rows, classes, *_inner), tensor(rows, *_inner, domain=labels(classes, skipped)), **weight)


def with_each_reduction(*settings: dict[str, Any]) -> list[dict[str, Any]]:
    means = [{**setting, "reduction": "mean"} for setting in settings]
    return [{"reduction": "mean"}, {"reduction": "sum"}, *settings, *means]


def distributions(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Rows that add up to exactly one in any dtype, as gradient kernels assume."""
    return random.multinomial(64, np.ones(shape[-1]) / shape[-1], shape[:-1]) / 64 if all(shape) else np.zeros(shape)


def scored(*shape: int, axis: int = -1, soft_label: bool = False, _label: str = "int64", domain: Any = real) -> Any:
    """Scores for the classes along any axis, and their labels."""
    if not soft_label:
        sizes = [1 if at == axis % len(shape) else size for at, size in enumerate(shape)]
        classes = labels(min(shape[axis], np.iinfo(_label).max), dtype=_label)
        return tensor(*shape, domain=domain), tensor(*sizes, domain=classes)
    last = np.moveaxis(np.broadcast_to(0, shape), axis, -1).shape
    soft = drawn(lambda random, shape: np.moveaxis(distributions(random, last), -1, axis))
    return (tensor(*shape, domain=domain), tensor(*shape, domain=soft, grad=False)) if _label == "int64" else None


def of_probabilities(*shape: int, _axis: int = -1, _soft: bool = False, _ignored: int = IGNORED) -> Any:
    """The kernel's own arguments. Its API puts the classes last, and so never gives it another axis."""
    return *scored(*shape, axis=_axis, soft_label=_soft, domain=probability), _soft, False, True, _ignored, _axis


def from_probabilities(p: Any, label: Any, soft: bool, _: bool, __: bool, ignored: int, axis: int) -> Any:
    if soft:
        return detached(p), -np.sum(label * stored(np.log(p)), axis, keepdims=True)
    counted = label != ignored
    return detached(p), np.where(counted, -np.log(np.take_along_axis(p, np.where(counted, label, 0), axis)), 0)


NARROW = ["int32", "int16", "int8", "uint8"]
HARD: list[dict[str, Any]] = [
    {"_weight": True},
    {"_ignored": True},
    {"ignore_index": 2},
    {"_weight": True, "_ignored": True},
]
# Paddle infers a float32 loss from bfloat16 logits; a kernel may keep that dtype or allocate its own.
ENTROPY = {"widens": ["bfloat16"], "kernel": "cross_entropy_with_softmax"}
NLL = with_each_reduction(*HARD, {"_inner": (2, 3)}, {"_inner": (3,), "_weight": True})
# Paddle's CPU writes out of bounds on these. In a check of their own, they cannot spoil the answers to the rest.
SKIPPING = [
    attributes for attributes in NLL if "reduction" in attributes and {"_ignored", "ignore_index"} & set(attributes)
]
unreduced("nll_loss", nll_loss, classified, [attributes for attributes in NLL if attributes not in SKIPPING])
unreduced("nll_loss", nll_loss, classified, SKIPPING, name="nll_loss.ignored")
unreduced(
    "cross_entropy",
    cross_entropy,
    classified,
    [*with_each_reduction(*HARD, {"_inner": (2, 3), "axis": 1}), {"label_smoothing": 0.25, "reduction": "mean"}],
    as_declared=["axis"],
    **ENTROPY,
)
loss(
    "cross_entropy",
    lambda x, label, soft_label: soft_entropy(x, label),
    lambda rows=6, classes=5: call(
        tensor(rows, classes), tensor(rows, classes, domain=drawn(distributions), grad=False), soft_label=True
    ),
    name="cross_entropy.soft",
    without=FINITE,
    **ENTROPY,
)
unreduced(
    "cross_entropy",
    cross_entropy,
    lambda rows=6, classes=5: call(
        tensor(rows, classes, domain=probability), tensor(rows, domain=labels(classes)), use_softmax=False
    ),
    name="cross_entropy.probabilities",
    **ENTROPY,
)
op(
    "nn.functional.softmax_with_cross_entropy",
    softmax_with_cross_entropy,
    scored,
    attrs={"ignore_index": [2], "soft_label": [True], "axis": [1], "return_softmax": [True], "_label": NARROW},
    ranks=(1, 5),
    without={"*inf*/*soft_label=True*": "a weight of zero meets an infinite logarithm"},
    **ENTROPY,
)
op(
    "_C_ops.cross_entropy_with_softmax",
    from_probabilities,
    of_probabilities,
    attrs={"_axis": [1], "_soft": [True], "_ignored": [1]},
    ranks=(2, 4),
    name="softmax_with_cross_entropy.probabilities",
    free=[0],
    holds=lambda outputs, p, *_: {"the probabilities are handed on": (outputs[0], p)},
    modes=["eager"],
    **ENTROPY,
)


def multi_margin(x: Any, label: Any, p: int = 1, margin: float = 1, weight: Any = None) -> Any:
    """The label's own term is the margin, which a kernel may add and take away again."""
    terms = hinge(margin - picked_class(x, label)[:, None] + x) ** p
    y = terms.mean(1) - constant(margin) ** p / x.shape[1]
    return y if weight is None else y * weight[label]


def multi_label_margin(x: Any, label: np.ndarray) -> Any:
    target = (label[:, :, None] == np.arange(x.shape[1])).any(1)
    terms = hinge(1 - x[:, :, None] + x[:, None, :])
    return np.where(target[:, :, None] & ~target[:, None, :], terms, 0).sum(2).sum(1) / x.shape[1]


def label_lists(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Each row has some distinct classes, and then -1."""
    counts = random.integers(1, min(shape[1], 3) + 1, (shape[0], 1))
    return np.where(np.arange(shape[1]) < counts, random.random(shape).argsort(1), -1)


def dice(p: Any, label: Any, epsilon: float = 1e-5) -> Any:
    return reduced(1 - 2 * picked_class(p, label[:, 0]) / (p.sum(1) + 1 + epsilon), "mean")


def hsigmoid(x: Any, label: Any, classes: int, weight: Any, bias: Any = None) -> Any:
    """A logistic loss at each node on the way to the label's leaf, in a complete binary tree."""
    code = (label + classes) >> np.arange((classes - 1).bit_length())
    node, went_right = np.maximum(code // 2 - 1, 0), code % 2
    score = np.einsum("nd,nkd->nk", x, weight[node]) + (0 if bias is None else bias[node, 0])
    soft = or_backward(softplus, score, lambda g, y: g * (1 - np.exp(-y)))
    return np.where(code > 1, soft - went_right * score, 0).sum(1, keepdims=True)


def tree(rows: int = 6, width: int = 5, *, _classes: int = 8, _bias: bool = False) -> Any:
    bias = {"bias": tensor(_classes - 1, 1)} if _bias else {}
    return call(
        tensor(rows, width), tensor(rows, 1, domain=labels(_classes)), _classes, tensor(_classes - 1, width), **bias
    )


def adaptive_log_softmax(x: Any, label: np.ndarray, head: Any, tails: Any, cutoffs: list[int]) -> Any:
    """The head scores the common classes and each cluster of rare ones; a tail scores the classes of its cluster."""
    top, common = log_softmax(x @ head), cutoffs[0]
    rare = [log_softmax(x @ narrow @ wide) + top[:, [common + i]] for i, (narrow, wide) in enumerate(tails)]
    y = picked_class(np.concatenate([top[:, :common], *rare], 1), label)
    return y, reduced(-y, "mean")


def clustered(rows: int = 8, width: int = 4) -> Any:
    tails = [[tensor(width, 2), tensor(2, 3)], [tensor(width, 2), tensor(2, 2)]]
    label = tensor(rows, domain=drawn(lambda random, shape: np.resize([3, 1, 6, 4, 0, 5, 2], shape), "int64"))
    return tensor(rows, width), label, tensor(width, 4), tails, [2, 5, 7]


loss("multi_margin_loss", multi_margin, classified, {"p": [2], "margin": [0.25], "_weight": [True]}, composite=True)
loss(
    "multi_label_margin_loss",
    multi_label_margin,
    lambda rows=4, classes=5: (tensor(rows, classes), tensor(rows, classes, domain=drawn(label_lists, "int64"))),
    composite=True,
    largest=130,
)
op(
    "nn.functional.dice_loss",
    dice,
    lambda rows=6, classes=5: (tensor(rows, classes, domain=probability), tensor(rows, 1, domain=labels(classes))),
    attrs={"epsilon": [0.25]},
    dtypes=["float32"],
    composite=True,
)
op("nn.functional.hsigmoid_loss", hsigmoid, tree, attrs=[{"_bias": True}, {"_classes": 5}], without=FINITE)
op(
    "nn.functional.adaptive_log_softmax_with_loss",
    adaptive_log_softmax,
    clustered,
    dtypes=["float32"],
    modes=["eager"],
    composite=True,
    largest=300,
    without=FINITE,
)
op(
    "nn.functional.label_smooth",
    smoothed,
    lambda *shape, _prior=False: (tensor(*shape), *[tensor(1, shape[-1], domain=probability, grad=False)] * _prior),
    attrs={"epsilon": [0.25], "_prior": [True]},
    ranks=(2, 5),
)
op(
    "nn.functional.one_hot",
    lambda label, classes: constant(label[..., None] == np.arange(classes)).astype("float32"),
    lambda rows=3, columns=4, classes=5, *, _rank=2: (
        tensor(*(2, rows, columns)[3 - _rank :], domain=among(range(classes), None)),
        classes,
    ),
    attrs={"_rank": [0, 1, 3]},
    dtypes=("int32", "int64"),
)
