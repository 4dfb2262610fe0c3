"""Indices, labels, axes and sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parity.cases.calls.rules.base import Domains, Named, Rule, just, of_tensors
from parity.cases.calls.syntax import Listed
from parity.cases.domains import Domain, Random, among, between, drawn, indices, positive
from parity.cases.samples import leaves
from parity.errors import Unsupported
from parity.vocabulary import FLOATS


def attributes(named: Named) -> Domains:
    """Tensors that stand for an axis, or for the sizes in a shape."""
    domains: dict[Listed, Domain] = {}
    for name in ("axis", "axes", "starts", "offsets"):
        first = 0
        for listed in leaves(named.get(name), Listed):
            domains[listed] = just(np.arange(first, first + listed.size))
            first += listed.size
    return domains


def _reshaped(named: Named) -> Domains:
    """The first unknown size takes all that the known ones leave."""
    unknown = leaves(named["shape"], Listed)
    known = math.prod(leaves(named["shape"], int))
    rest = named["x"].size // known if known > 0 else 1
    return {argument: just([rest if argument is unknown[0] else 1] + [1] * argument.size) for argument in unknown}


def _expanded(named: Named) -> Domains:
    """An unknown size is the one that the axis has already."""
    shape, sizes = named["shape"], (1,) * 9 + named["x"].shape
    if isinstance(shape, Listed):
        return {shape: just(sizes[-shape.size :])}
    pairs = zip(shape[::-1], sizes[::-1], strict=False)
    return {argument: just(size) for argument, size in pairs if isinstance(argument, Listed)}


def _distinct(count: int, axis: int | None = None) -> Domain:
    """Places to write to. Where two writes meet, either may win."""

    def source(random: Random, shape: tuple[int, ...]) -> np.ndarray:
        lines, along = ((math.prod(shape),), 0) if axis is None else (shape, axis)
        if lines[along] > count:
            raise Unsupported("it writes to some place twice, and which write wins is not defined")
        steps = np.indices(lines, sparse=True)[along]
        starts = random.integers(0, max(count, 1), (*lines[:along], 1, *lines[along + 1 :]))
        return random.permutation(count)[(starts + steps) % max(count, 1)].reshape(shape)

    return drawn(source)


def _along(index: str, data: str, axis: str | int, writes: Callable[[Named], bool] = lambda named: False) -> Any:
    """`index` holds positions along an axis of `data`, which a parameter or a number names."""

    def rule(named: Named) -> Domains:
        chosen = named[axis] if isinstance(axis, str) else axis
        chosen = chosen if isinstance(chosen, int) else 0
        shape, listed = named[data].shape or (1,), named[index]
        if listed.dtype in FLOATS and index != "label":
            raise Unsupported("its indices are not integers")
        if listed.dtype in FLOATS:  # soft labels
            return {listed: drawn(lambda random, size: _normalized(positive.draw(random, size, "float64"), chosen))}
        if not writes(named):
            return {listed: indices(shape[chosen])}
        return {listed: _distinct(shape[chosen], chosen % len(shape) if index == "indices" else None)}

    return rule


def _normalized(weights: np.ndarray, axis: int) -> np.ndarray:
    return weights / weights.sum(axis, keepdims=True)


def _coordinates(index: Listed, sizes: Any) -> Domains:
    return {index: drawn(lambda random, shape: random.integers(0, sizes[: shape[-1]], shape))}


def _subscript(x: Listed, subscript: Any, value: Any = None) -> Domains:
    """`value` is what is written, if anything is."""
    parts = list(subscript) if isinstance(subscript, tuple) else [subscript]
    spans = [len(part.shape) if getattr(part, "dtype", "") == "bool" else part not in (None, ...) for part in parts]
    domains: dict[Listed, Domain] = {}
    sizes, axis = {}, 0
    for part, span in zip(parts, spans, strict=True):
        for listed in leaves(part, Listed):
            if listed.dtype != "bool":
                domains[listed], sizes[listed] = indices(x.shape[axis]), x.shape[axis]
            elif isinstance(value, Listed) and len(parts) == 1 and len(value.shape) > len(x.shape) - span:
                domains[listed] = _true_at(value.shape[0])
        axis += len(x.shape) - sum(spans) if part is ... else span
    return {**domains, **_distinct_together(sizes)} if sizes and isinstance(value, Listed) else domains


def _distinct_together(sizes: Mapping[Listed, int]) -> Domains:
    """Indices into axes of these sizes, which between them name no place twice."""
    if len({size.shape for size in sizes}) > 1:  # they are broadcast
        return {argument: _distinct(size) for argument, size in sizes.items()}
    flat = _distinct(math.prod(sizes.values())).draw(np.random.default_rng(0), next(iter(sizes)).shape, "int64")
    return dict(zip(sizes, map(just, np.unravel_index(flat, tuple(sizes.values()))), strict=True))


def _true_at(count: int) -> Domain:
    return drawn(lambda random, shape: random.permutation(math.prod(shape)).reshape(shape) < count)


def _label_sets(random: Random, shape: tuple[int, ...]) -> np.ndarray:
    """Half of the classes, and then the -1 that ends a set."""
    return np.where(np.arange(shape[-1]) < shape[-1] / 2, np.argsort(random.random(shape)), -1)


def _unpooled(named: Named) -> Domains:
    """Distinct places in each channel of the result, which has at least as many as the input."""
    (batch, channels, *_), places = named["indices"].shape, math.prod(named["indices"].shape[2:])
    orders = drawn(lambda random, shape: np.argsort(random.random((batch, channels, places))).reshape(shape))
    return {named["indices"]: orders}


def _ctc(named: Named) -> Domains:
    (steps, _, classes), longest = named["log_probs"].shape, named["labels"].shape[-1]
    return {
        named["labels"]: among([label for label in range(classes) if label != named["blank"]]),
        named["input_lengths"]: among([steps]),
        named["label_lengths"]: between(1, max(min(longest, steps // 2), 1)),
    }


RULES: dict[str, Rule] = {
    **dict.fromkeys(["gather", "index_select", "index_add", "index_fill"], _along("index", "x", "axis")),
    **dict.fromkeys(["scatter_add", "scatter_reduce"], _along("index", "input", "dim")),
    **dict.fromkeys(["nll_loss", "multi_margin_loss"], _along("label", "input", 1)),
    **dict.fromkeys(["max_unpool1d", "max_unpool2d", "max_unpool3d"], _unpooled),
    "take_along_axis": _along("indices", "arr", "axis"),
    "put_along_axis": _along("indices", "arr", "axis", lambda named: named["reduce"] == "assign"),
    "scatter": _along("index", "x", 0, lambda named: named["overwrite"]),
    "index_sample": _along("index", "x", 1),
    "embedding": _along("x", "weight", 0),
    "embedding_grad_add_to_": _along("token_indices", "main_grad_", 0),
    "cross_entropy": _along("label", "input", "axis"),
    "softmax_with_cross_entropy": _along("label", "logits", "axis"),
    "margin_cross_entropy": _along("label", "logits", -1),
    "class_center_sample": lambda named: {named["label"]: indices(named["num_classes"])},
    "dice_loss": _along("label", "input", -1),
    "take": lambda named: {named["index"]: indices(named["x"].size)},
    "one_hot": lambda named: {named["x"]: indices(count if type(count := named["num_classes"]) is int else 1)},
    "multiplex": lambda named: {named["index"]: indices(len(named["inputs"]))},
    "shard_index": lambda named: {named["input"]: indices(named["index_num"])},
    "multinomial": lambda named: of_tensors(named, x=positive),
    **dict.fromkeys(["quantile", "nanquantile"], lambda named: of_tensors(named, q=between(0, 1))),
    "bincount": lambda named: {named["x"]: indices(20)},
    "cosine_embedding_loss": lambda named: {named["label"]: among([-1, 1])},
    "gather_nd": lambda named: _coordinates(named["index"], named["x"].shape),
    "scatter_nd_add": lambda named: _coordinates(named["index"], named["x"].shape),
    "scatter_nd": lambda named: _coordinates(named["index"], named["shape"]),
    "index_put": lambda named: _subscript(
        named["x"], tuple(named["indices"]), not named["accumulate"] and named["value"]
    ),
    "__getitem__": lambda named: _subscript(*named.values()),
    "__setitem__": lambda named: _subscript(*named.values()),
    "ctc_loss": _ctc,
    "multi_label_margin_loss": lambda named: {named["label"]: drawn(_label_sets)},
    "reshape": _reshaped,
    **dict.fromkeys(["expand", "broadcast_to"], _expanded),
}
