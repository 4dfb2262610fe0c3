"""The catalogue's definitions, with their arguments as `paddle._C_ops` and a tensor's operators take them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from parity.cases.declare import constant, detached, plain, roughly, stored
from parity.cases.kernels import attention, fused
from parity.cases.ops import (
    alignment,
    casts,
    classification,
    convolution,
    creation,
    losses,
    normalization,
    pooling,
    resizing,
    scaling,
    sorting,
)
from parity.cases.ops import catalogue as _catalogue
from parity.cases.ops.activations import log_softmax
from parity.cases.ops.indexing import elements_along, subscript
from parity.cases.ops.matmul import linear
from parity.cases.ops.reductions import logsumexp
from parity.judge.formats import FLOAT8, FORMATS
from parity.judge.tracked import Tracked
from parity.judge.tracked.array import derive
from parity.protocol.recording import ADD_IN_TURN, is_in_place

Definition = Callable[..., Any]

# Kernels that take their arguments as the catalogue's op does. So does every pointwise op of a kernel's name.
_ALIKE = """
addmm assign bitwise_and bitwise_or bmm clip_by_norm concat dot equal expand flatten flip gather_nd greater_equal
greater_than grid_sample index_sample isfinite isinf isnan label_smooth less_equal less_than log_softmax logical_and
logical_not logical_or masked_fill matmul mean_all mv not_equal one_hot reshape roll sigmoid softmax squared_l2_norm
stack swiglu tile transpose tril triu unbind unsqueeze where
"""
_RENAMED = {"elementwise_pow": "pow", "split_with_num": "split", "view_shape": "reshape", "logsigmoid": "log_sigmoid"}
_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "div": "divide", "pow": "pow"}


def definition_of(name: str) -> Definition | None:
    """The op's definition, if any. That raises `TypeError` or the like on arguments that it does not know."""
    return _definitions().get(name[:-1] if is_in_place(name) else name)


def _truth(name: str) -> Any:
    return _catalogue()[name].truth


def _padding(paddings: Sequence[int], algorithm: str) -> Any:
    return list(paddings) if algorithm == "EXPLICIT" else algorithm


def conv(x: Any, w: Any, stride: Any, pads: Any, algorithm: str, dilation: Any, groups: int, layout: str) -> Any:
    dilation = 1 if algorithm == "SAME" else dilation
    return convolution.conv(x, w, None, stride, _padding(pads, algorithm), dilation, groups, data_format=layout)


def depthwise_conv(x: Any, w: Any, stride: Any, pads: Any, how: str, groups: int, dilation: Any, layout: str) -> Any:
    return conv(x, w, stride, pads, how, dilation, groups, layout)


def conv_transpose(x: Any, w: Any, stride: Any, pads: Any, extra: Any, size: Any, *rest: Any) -> Any:
    algorithm, groups, dilation, layout = rest
    geometry = stride, _padding(pads, algorithm), dilation, groups, extra or 0, size or None
    return convolution.conv_transpose(x, w, None, *geometry, data_format=layout)


def pool(x: Any, kernel: Any, stride: Any, pads: Any, ceil_mode: bool, exclusive: bool, layout: str, *how: Any) -> Any:
    kind, whole, adaptive, algorithm = how
    if whole or adaptive:
        function = pooling.adaptive_avg_pool if kind == "avg" else pooling.maximum(pooling.adaptive)
        return function(x, output_size=1 if whole else kernel, data_format=layout)
    function = partial(pooling.avg_pool, exclusive=exclusive) if kind == "avg" else pooling.maximum(pooling.sliding)
    padding = _padding(pads, algorithm)
    return function(x, kernel_size=kernel, stride=stride, padding=padding, ceil_mode=ceil_mode, data_format=layout)


def max_pool_with_index(x: Any, kernel: Any, stride: Any, pads: Any, whole: bool, adaptive: bool, *ceil: bool) -> Any:
    values = pool(x, kernel, stride, pads, any(ceil), True, "NCHW", "max", whole, adaptive, "EXPLICIT")
    return values, np.zeros(values.shape, "int32")  # only a property judges the indices


def batch_norm(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, is_test: bool, *rest: Any) -> Any:
    momentum, epsilon, layout, use_global_stats, trainable_statistics = rest
    training = not (use_global_stats or (is_test and not trainable_statistics))
    y = normalization.batch_norm(x, mean, variance, weight, bias, training, epsilon, data_format=layout)
    if training:
        how = {"training": True, "momentum": momentum, "data_format": layout}
        mean, variance = normalization.running_statistics(detached(x), mean, variance, **how)
    return y, mean.astype("float32"), variance.astype("float32")


def layer_norm(x: Any, weight: Any, bias: Any, epsilon: float, first_axis: int) -> Any:
    return normalization.layer_norm(x, x.shape[first_axis:], weight, bias, epsilon)


def group_norm(x: Any, weight: Any, bias: Any, epsilon: float, groups: int, layout: str) -> Any:
    return normalization.group_norm(x, groups, weight, bias, epsilon, data_format=layout)


def cross_entropy(x: Any, label: Any, soft: bool, use_softmax: bool, stable: bool, ignored: int, axis: int) -> Any:
    if not soft:
        label = label if label.ndim < x.ndim else np.squeeze(label, axis)
        losses = classification.cross_entropy(x, label, axis, use_softmax, reduction="none", ignore_index=ignored)
        return None, np.expand_dims(losses, axis)
    if not use_softmax:
        return None, -np.sum(label * np.log(x), axis, keepdims=True)
    # Its gradient kernel takes the labels to add up to one, which rounded ones do not quite.
    total, missing = logsumexp(x, axis, True), 1 - plain(label).sum(axis, keepdims=True)
    return None, classification.soft_entropy(x, label, axis) + (total - detached(total)) * Tracked(missing)


def dropout(x: Any, seed: Any, p: float, is_test: bool, mode: str, *_: Any, kept: Any = None) -> Any:
    """`kept` is where the device's result is not zero. A zero in `x` hides what the device did with it."""
    upscaled, share = mode == "upscale_in_train", 1 - constant(float(p))
    if is_test:
        return x if upscaled else x * share
    factor = stored(1 / share) if upscaled and p < 1 else constant(1)
    # A dropped NaN or infinity is 0 where the kernel selects, and NaN where it multiplies by its mask.
    is_wild = ~np.isfinite(plain(x))
    result = x * roughly(np.where(kept, factor, 0), np.where((plain(x) == 0) | is_wild, plain(factor), 0))
    result.value = np.where(is_wild, 0.0, result.value)
    return roughly(result, np.where(is_wild, np.inf, 0.0))


def interpolate(x: Any, size: Any, sizes: Any, scale: Any, layout: str, *rest: Any) -> Any:
    _, height, width, factors, mode, align_corners, align_mode = rest
    if size is not None or sizes:
        height, width = (int(np.ravel(size)[0]) for size in (sizes or size))
    factors = None if scale is None and not factors else factors if scale is None else plain(scale).tolist()
    size = None if factors else [height, width]
    return resizing.interpolate(
        x, mode, size, factors, align_corners, align_mode * (mode == "bilinear"), data_format=layout
    )


def reduction(name: str) -> Definition:
    def reduced(x: Any, axis: Any = None, keepdim: bool = False) -> Any:
        return _truth(name)(x, None if axis is None or not np.size(axis) else np.ravel(axis).tolist(), keepdim)

    return reduced


def total(x: Any, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Any:
    return reduction("sum")(x if isinstance(x, Tracked) else x.astype("int64"), axis, keepdim)


def index_of_extreme(sign: int, x: Any, axis: Any = None, keepdim: bool = False, *more: Any, dtype: str = "") -> Any:
    """In older versions, the next argument says whether to flatten."""
    values, axis = sign * plain(x), None if more and more[0] is True else axis
    tied = (values == values.max(axis, keepdims=True)).sum(axis, keepdims=keepdim) != 1
    return np.ma.masked_where(tied, values.argmax(axis, keepdims=keepdim))


def topk(x: Any, k: Any, axis: int, largest: bool, in_order: bool = True, kept: Any = None) -> Any:
    """`kept` is the device's indices. They are the truth if they are one of the right answers."""
    values, positions = sorting.topk(x, _number(k), axis, largest)
    if kept is None or kept.shape != positions.shape or not np.all((kept >= 0) & (kept < x.shape[axis])):
        return values, positions
    chosen = np.take_along_axis(x, kept, axis)
    ordered = kept if in_order else np.take_along_axis(kept, sorting.order(chosen, axis, largest), axis)
    return (chosen, kept) if all(sorting.names(x, ordered, values, axis).values()) else (values, positions)


def argsort(x: Any, axis: int, descending: bool, stable: bool = False, kept: Any = None) -> Any:
    return topk(x, x.shape[axis], axis, descending, kept=sorting.order(x, axis, descending) if stable else kept)


def sliced(x: Any, axes: Any, starts: Any, ends: Any, flags: Any, dropped: Sequence[int]) -> Any:
    return np.squeeze(x[subscript(x.ndim, axes, _numbers(starts), _numbers(ends))], tuple(dropped))


def assigned(x: Any, index: Any, value: Any) -> Any:
    if any(np.ndim(plain(item)) and plain(item).dtype != bool for item in np.s_[index,][0:] if hasattr(item, "dtype")):
        raise TypeError("an index that repeats leaves the result free")
    x = x.copy()
    x[_as_in_numpy(index)] = value
    return x


def _as_in_numpy(index: Any) -> Any:
    """Paddle, like PyTorch, applies integers first. NumPy counts them as tensors when it places the result's axes."""
    parts = index if isinstance(index, tuple) else (index,)
    ranks = {i: np.ndim(part) for i, part in enumerate(parts) if isinstance(part, int | list | np.ndarray)}
    if 0 in ranks.values() and any(ranks.values()) and max(ranks) - min(ranks) >= len(ranks):
        raise TypeError("an integer and a tensor stand apart in the subscript")
    return index


def warpctc(logits: Any, labels: Any, steps: Any, counts: Any, blank: int, norm_by_times: bool) -> Any:
    """`norm_by_times` divides the gradient by the number of steps, and leaves the loss as it is."""
    losses = alignment.ctc(logits, labels, steps, counts, "none", blank)
    if norm_by_times:
        losses = derive(losses.value, losses.error, [(losses, lambda upstream: upstream / steps)])
    return losses[:, None]


def unscaled(gradients: Sequence[Any], scale: Any) -> Any:
    """After an overflow the step is skipped, so a device may leave anything in the gradients."""
    overflowed = not all(np.isfinite(plain(gradient)).all() for gradient in gradients)
    results = [
        Tracked(plain(gradient), np.inf) if overflowed else stored(gradient / scale.reshape(()))
        for gradient in gradients
    ]
    return [result.astype("float32") for result in results], np.array([overflowed])


def rescaled(gradients: Sequence[Any], overflowed: Any, scale: Any, good: Any, bad: Any, *settings: Any) -> Any:
    rule = dict(zip(("grow_after", "shrink_after", "growth", "shrinkage", "stop"), settings, strict=False))
    scale, good, bad, *gradients = scaling.rescaled(None, list(gradients), overflowed, scale, good, bad, **rule)
    return gradients, scale, good, bad


def full(shape: Any, value: Any, dtype: str, *_: Any) -> Any:
    return creation.full(_numbers(shape), _number(value), dtype)


def full_like(x: Any, value: Any, dtype: str | None = None, *_: Any) -> Any:
    return creation.full_like(x, _number(value), dtype)


def cast(x: Any, dtype: str) -> Any:
    return casts.cast(x, dtype)


def prelu(x: Any, alpha: Any, data_format: str, mode: str) -> Any:
    return _truth("leaky_relu")(x, alpha) if mode == "element" else _truth("prelu")(x, alpha, data_format)


def sigmoid_loss(x: Any, label: Any, weight: Any, normalize: bool, ignore_index: int) -> Any:
    """The kernel's weight is `1 + label * (pos_weight - 1)`, which the API has computed."""
    if normalize:
        raise TypeError("a normalised loss has no definition")
    loss = losses.with_logits(x, label) if weight is None else (1 - label) * x + weight * losses.softplus(-x)
    return np.where(plain(label) == ignore_index, 0, loss)


def kl_div(x: Any, label: Any, reduction: str, log_target: bool = False) -> Any:
    if reduction != "none":
        raise TypeError("the API reduces the loss with other kernels")
    return losses.kl_div(x, label, log_target)


def cumsum(x: Any, axis: Any = -1, flatten: bool = False, exclusive: bool = False, reverse: bool = False) -> Any:
    if exclusive or reverse:
        raise TypeError("only the plain running sum has a definition")
    return _truth("cumsum")(x, None if flatten else _number(axis))


def _number(value: Any) -> Any:
    return float(value) if isinstance(value, str) else np.ravel(plain(value))[0].item()


def _numbers(values: Any) -> list[int]:
    return [int(_number(value)) for value in values]


def _operator(name: str, reflected: bool) -> Definition:
    def apply(x: Any, y: Any) -> Any:
        operands = (y, x) if reflected else (x, y)
        if isinstance(y, Tracked | np.ndarray) and isinstance(x, Tracked) and name in _OPERATORS:
            return _truth(_OPERATORS[name])(*operands)
        if name in ("eq", "ne", "lt", "le", "gt", "ge") and isinstance(y, float):
            return _compared(getattr(operator, name), x, y)
        return getattr(operator, name.replace("div", "truediv") if name == "div" else name)(*operands)

    return apply


def _compared(comparison: Callable[[Any, Any], Any], x: Any, number: float) -> Any:
    """Paddle may round the number to the tensor's dtype first."""
    rounded = (number_format.round(number) for name, number_format in FORMATS.items() if name not in FLOAT8)
    answers = [comparison(plain(x), threshold) for threshold in (number, *rounded)]
    return np.ma.masked_where(np.any(answers, 0) != np.all(answers, 0), answers[0])


@cache
def _definitions() -> dict[str, Definition]:
    pointwise = [name for name, op in _catalogue().items() if op.pointwise and op.kernels[0] == name and op.truth]
    operators = (*_OPERATORS, "floordiv", "mod", "matmul", "eq", "ne", "lt", "le", "gt", "ge")
    return {
        **{name: _truth(name) for name in (*pointwise, *_ALIKE.split())},
        **{name: _truth(api) for name, api in _RENAMED.items()},
        **{f"__{side}{name}__": _operator(name, bool(side)) for name in operators for side in ("", "r")},
        **{name: reduction(name) for name in ("mean", "max", "min", "all", "any")},
        **dict.fromkeys(["conv2d", "conv3d"], conv),
        **dict.fromkeys(["conv2d_transpose", "depthwise_conv2d_transpose"], conv_transpose),
        **dict.fromkeys(["pool2d", "pool3d"], pool),
        **dict.fromkeys(["bilinear_interp", "nearest_interp", "bicubic_interp"], interpolate),
        **{
            function.__name__: function
            for function in (batch_norm, layer_norm, group_norm, dropout, cast, full_like, linear)
        },
        **fused.DEFINITIONS,
        **attention.DEFINITIONS,
        "__getitem__": lambda x, index: x[_as_in_numpy(index)],
        "__setitem__": assigned,
        "c_identity": lambda x, *_: x,
        "accuracy": lambda _, ranked, label: np.float32((ranked == label.reshape(-1, 1)).any(1).mean()),
        ADD_IN_TURN: partial(reduce, _truth("add")),
        "add_n": lambda tensors: _truth("add_n")(tensors),
        "argmax": partial(index_of_extreme, 1),
        "argmin": partial(index_of_extreme, -1),
        "argsort": argsort,
        "check_finite_and_unscale": unscaled,
        "coalesce_tensor": lambda tensors, *_: tensors,
        "cross_entropy_with_softmax": cross_entropy,
        "cumsum": cumsum,
        "depthwise_conv2d": depthwise_conv,
        "embedding": lambda ids, table, padding, *_: _truth("embedding")(ids, table, None if padding < 0 else padding),
        "fill": full_like,
        "full": full,
        "gather": lambda x, index, axis=0: np.take(x, index.ravel() if index.ndim else index, _number(axis)),
        "hardswish": _truth("hardswish"),
        "index_select": lambda x, index, axis=0: np.take(x, index, axis),
        "instance_norm": normalization.instance_norm,
        "kldiv_loss": kl_div,
        "linear_v2": lambda x, weight, bias, transposed=False: linear(x, weight.T if transposed else weight, bias),
        "log_softmax": log_softmax,
        "max_pool2d_with_index": max_pool_with_index,
        "mish": lambda x, threshold=20: _truth("mish")(x),
        "pow": _truth("pow.scalar"),
        "prelu": prelu,
        "sigmoid_cross_entropy_with_logits": sigmoid_loss,
        "slice": sliced,
        "split": lambda x, sections, axis=0: _truth("split")(x, _numbers(sections), _number(axis)),
        "squeeze": lambda x, axis=None: _truth("squeeze")(x, None if axis in ([], ()) else axis),
        "sum": total,
        "take_along_axis": lambda x, index, axis: x[elements_along(index, axis)],
        "topk": topk,
        "update_loss_scaling": rescaled,
        "warpctc": warpctc,
    }
