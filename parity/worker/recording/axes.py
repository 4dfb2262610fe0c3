"""The axes along which an op's work divides, so that a slice of its inputs gives that slice of its results.

Axes are labelled as in an einsum. Axes with one label are sliced together, and one with none is kept whole. A result
can be judged on a slice along its own labels, and so can the gradient of an input.
"""

from __future__ import annotations

import re
from typing import Any, Callable, Hashable, Sequence, Tuple

Shape = Tuple[int, ...]
Labels = Tuple[Hashable, ...]
Rule = Callable[..., Any]  # from a call's shapes and arguments to the labels of its inputs and then of its results

_POINTWISE = re.compile(
    r"__r?(add|sub|mul|truediv|div|pow|mod|floordiv|eq|ne|lt|le|gt|ge)__|a?(sin|cos|tan)h?|atan2|log(2|10|1p|it)?|"
    r"add(_n)?|subtract|multiply|divide|remainder|floor_divide|(elementwise_)?pow|f?m(ax|in)imum|scale|cast|assign|"
    r"full(_like)?|fill|clip|abs|sign|ceil|floor|round|square|r?sqrt|reciprocal|exp(m1)?|erf|where|lerp|masked_fill|"
    r"(leaky_|thresholded_)?relu6?|[cgs]?elu|silu|swish|mish|(log|hard)?sigmoid|hard(swish|tanh)|soft(plus|sign)|"
    r"dropout|(not_)?equal|(less|greater)_\w+|logical_\w+|is(nan|inf|finite)|bce_loss|huber_loss|expand"
)
_UPDATES = re.compile(
    r"(merged_)?(sgd|momentum|adam[wa]?x?|adagrad|adadelta|rmsprop|asgd)|check_finite_and_unscale|update_loss_scaling"
)


def labelled(name: str, arguments: Any, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> list[Labels]:
    """The axis labels of each input, and then of each output. An unknown op, or an unusual call, gets none."""
    shapes, (args, kwargs) = [*inputs, *outputs], arguments
    name = name if name.endswith("__") else name.rstrip("_")
    rule = _aligned if _POINTWISE.fullmatch(name) else _by_shape if _UPDATES.fullmatch(name) else _RULES.get(name)
    whole: list[Labels] = [(None,) * len(shape) for shape in shapes]
    operands = [key for key in kwargs if key in ("x", "y")]
    if operands == sorted(operands):  # the inputs are then in the order of the signature
        args, kwargs = (*args, *map(kwargs.get, operands)), {k: v for k, v in kwargs.items() if k not in operands}
    try:
        labels = rule(list(inputs), list(outputs), *args, **kwargs) if rule else whole
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        return whole
    # An axis of size one is broadcast, and so belongs to every slice. An empty one, as of a workspace, has no slices.
    labels = [tuple(None if size <= 1 else label for label, size in zip(*pair)) for pair in zip(labels, shapes)]
    sizes = {(label, size) for pair in zip(labels, shapes) for label, size in zip(*pair) if label is not None}
    fits = list(map(len, labels)) == list(map(len, shapes)) and len(sizes) == len(dict(sizes))
    return labels if fits else whole


def _aligned(inputs: list, outputs: list, *_: Any, **__: Any) -> list:
    return [range(-len(shape), 0) for shape in inputs + outputs]


def _by_shape(inputs: list, outputs: list, *_: Any, **__: Any) -> list:
    """Each of several parameters is updated apart, with the state that has its shape."""
    return [[(shape, axis) for axis in range(len(shape))] for shape in inputs + outputs]


def _leading(shape: Shape, *labels: Hashable) -> list:
    return [*labels, *[None] * len(shape)][: len(shape)]


def _image(shape: Shape, data_format: str, n: Hashable, c: Hashable) -> list:
    return [n, *[None] * (len(shape) - 2), c] if data_format.endswith("C") else _leading(shape, n, c)


def _layout(args: Sequence) -> str:
    return next(
        (argument for argument in args if isinstance(argument, str) and re.fullmatch("N[CDHWL]+", argument)), "NCHW"
    )


def _convolution(transposed: bool) -> Rule:
    def rule(inputs: list, outputs: list, *args: Any) -> list:
        (x, weight), (y,), layout = inputs, outputs, _layout(args)
        channels, filters = (shape[-1 if layout.endswith("C") else 1] for shape in (x, y))
        pair = weight[:2][::-1] if transposed else weight[:2]
        c = f = None
        if pair == (filters, channels):
            c, f, own = "c", "f", "cf" if transposed else "fc"
        elif weight[:2] == (channels, 1) and filters == channels:  # it is depthwise
            c = f = own = "c"
        return [_image(x, layout, "n", c), _leading(weight, *(own if c else "")), _image(y, layout, "n", f)]

    return rule


def _per_channel(n: Hashable, c: Hashable) -> Rule:
    """An op on images, whose other floating-point tensors are vectors of one number for each channel."""

    def rule(inputs: list, outputs: list, *args: Any) -> list:
        return [[c] if len(shape) == 1 else _image(shape, _layout(args), n, c) for shape in inputs + outputs]

    return rule


def _resampling(inputs: list, outputs: list, *args: Any) -> list:
    return [_image(shape, _layout(args), "n", "c") if len(shape) > 2 else _leading(shape) for shape in inputs + outputs]


def _grid_sample(inputs: list, outputs: list, *_: Any, **__: Any) -> list:
    points = list(range(len(inputs[1]) - 2))
    return [_leading(inputs[0], "n", "c"), ["n", *points, None], ["n", "c", *points]]


def _product(inputs: list, outputs: list, *args: Any, transpose_x: bool = False, transpose_y: bool = False) -> list:
    flags = [argument for argument in args if isinstance(argument, bool)]
    if flags:
        transpose_x, transpose_y = [False, *flags][-2:] if len(inputs) > 2 else [*flags, transpose_y][:2]
    m, n = ("m" if len(inputs[0]) > 1 else ""), ("n" if len(inputs[1]) > 1 else "")  # a vector has only `k`
    last = ["k" + m if transpose_x else m + "k", n + "k" if transpose_y else "k" + n, m + n]
    x, y, result = ([*range(len(own) - len(shape), 0), *own] for shape, own in zip([*inputs[:2], *outputs], last))
    return [x, y, *[result[-1:]] * (len(inputs) - 2), result]


def _along(position: int, default: Any = -1) -> Rule:
    """An op that works along the axes that one of its arguments names, and may drop or add them."""

    def rule(inputs: list, outputs: list, *args: Any, axis: Any = default, keepdim: Any = None, **others: Any) -> list:
        axis, rank = args[position] if len(args) > position else axis, max(len(inputs[0]), len(outputs[0]))
        if axis is None or axis in ([], ()) or others.keys() - {"dtype", "name", "kept"}:
            return []
        axes = [named % rank for named in (axis if isinstance(axis, (list, tuple)) else [axis])]
        kept = [None if position in axes else position for position in range(rank)]
        return [
            kept if len(shape) == rank else [label for label in kept if label is not None] for shape in inputs + outputs
        ]

    return rule


def _scan(inputs: list, outputs: list, *args: Any, **kwargs: Any) -> list:
    """With no axis it flattens its input, and nothing divides."""
    return _along(1, None)(inputs, outputs, *args, **kwargs) if inputs[0] == outputs[0] else []


def _gather(inputs: list, outputs: list, x: Any, index: Any, axis: int) -> list:
    axis %= len(inputs[0])
    source, result = ([label if i == axis else i for i in range(len(inputs[0]))] for label in (None, "index"))
    return [source, _leading(inputs[1], "index"), result]


def _unchanged(inputs: list, outputs: list, *_: Any) -> list:
    """An op that only lengthens some axes. The others divide."""
    (x,), (y,) = inputs, outputs
    return [[-i if i <= len(x) and x[-i] == y[-i] else None for i in range(len(shape), 0, -1)] for shape in (x, y)]


def _take_along_axis(inputs: list, outputs: list, x: Any, index: Any, axis: int) -> list:
    """An index that is shorter than the input reads its first rows, so that axis stays whole."""
    return [[i if a == b and i != axis % len(inputs[0]) else None for i, (a, b) in enumerate(zip(*inputs))]] * 3


def _unreduced(inputs: list, outputs: list, *_: Any) -> list:
    return _aligned(inputs, outputs) if outputs[0] == inputs[0] else []


def _sigmoid_loss(inputs: list, outputs: list, x: Any, label: Any, weight: Any, normalize: bool, *_: Any) -> list:
    return [] if normalize else _aligned(inputs, outputs)


def _nll_loss(inputs: list, outputs: list, *_: Any) -> list:
    """Its inputs are the scores, the labels and any weights of the classes. Only an unreduced loss divides."""
    places = list(range(len(inputs[1]))) if outputs[0] == inputs[1] else []
    return [[*places[:1], None, *places[1:]], places, *map(_leading, inputs[2:]), places, *map(_leading, outputs[1:])]


def _per_image(inputs: list, outputs: list, *_: Any) -> list:
    return _rows(inputs, outputs, 1)


def _rows(inputs: list, outputs: list, count: int) -> list:
    """The first `count` axes of the first input, and of the results, are independent."""
    return [_leading(shape, *range(count * (i == 0 or i >= len(inputs)))) for i, shape in enumerate(inputs + outputs)]


def _layer_norm(inputs: list, outputs: list, *args: Any) -> list:
    return _rows(inputs, outputs, args[4])


def _last_axis(inputs: list, outputs: list, *_: Any) -> list:
    return _rows(inputs, outputs, len(inputs[0]) - 1)


def _rms_norm(inputs: list, outputs: list, x: Any, weight: Any, shape: list, epsilon: float) -> list:
    return _rows(inputs, outputs, len(inputs[0]) - len(shape))


def _with_residual(position: int) -> Rule:
    """A norm from the axis that this argument names. A residual has the shape of the first input."""

    def rule(inputs: list, outputs: list, *args: Any) -> list:
        return [_leading(shape, *range(args[position] if shape == inputs[0] else 0)) for shape in inputs + outputs]

    return rule


def _rotary(inputs: list, outputs: list, q: Any, k: Any, v: Any, sin: Any, cos: Any, ids: Any, *rest: Any) -> list:
    """It is sliced by sequence. Without position ids, a token's index is its position, so that axis stays whole."""
    heads = [None, "n", None, None] if rest[1] else ["n", None, None, None]
    tables = [_leading(operand) for operand in inputs[len(outputs) : len(inputs) - (ids is not None)]]
    return [*[heads] * len(outputs), *tables, *([] if ids is None else [["n", None]]), *[heads] * len(outputs)]


def _slice(inputs: list, outputs: list, x: Any, axes: list, *_: Any) -> list:
    return _rows(inputs, outputs, min(axis % len(inputs[0]) for axis in axes))


def _transpose(inputs: list, outputs: list, x: Any, order: list) -> list:
    return [range(len(order)), [axis % len(order) for axis in order]]


def _one_hot(inputs: list, outputs: list, *_: Any) -> list:
    return _rows(inputs, outputs, len(inputs[0]))


def _matrices(inputs: list, outputs: list, *_: Any) -> list:
    return _along(0)(inputs, outputs, [-2, -1])


def _subscript(inputs: list, outputs: list, x: Any, index: Any) -> list:
    index = list(index) if isinstance(index, tuple) else [index]
    if len(inputs) > 1 or any(isinstance(item, (list, bool)) for item in index):
        return []
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = [slice(None)] * (len(inputs[0]) - sum(part not in (None, ...) for part in index))
    parts = [(i if part == slice(None) else None, part) for i, part in enumerate(index)]
    return [
        [label for label, part in parts if part is not None],
        [label for label, part in parts if part is None or isinstance(part, slice)],
    ]


def _embedding(inputs: list, outputs: list, *_: Any) -> list:
    ids = list(range(len(inputs[0])))
    return [ids, [None, "width"], [*ids, "width"]]


def _ctc(inputs: list, outputs: list, *_: Any) -> list:
    return [[None, "n", None], *(_leading(shape, "n") for shape in inputs[1:] + outputs)]


def _attention(inputs: list, outputs: list, *_: Any) -> list:
    """The heads divide unless some share a key. A fourth tensor is a mask, whose heads are its second axis."""
    heads = "heads" if inputs[0][2] == inputs[1][2] else None
    tokens = ["n", None, heads, None]
    return [*[tokens] * 3, *(_leading(operand, "n", heads) for operand in inputs[3:]), *[tokens] * len(outputs)]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(["conv2d", "conv3d", "depthwise_conv2d"], _convolution(transposed=False)),
    **dict.fromkeys(["conv2d_transpose", "depthwise_conv2d_transpose"], _convolution(transposed=True)),
    **dict.fromkeys(["pool2d", "pool3d", "max_pool2d_with_index", "pad3d"], _resampling),
    **dict.fromkeys(["bilinear_interp", "nearest_interp", "bicubic_interp"], _resampling),
    **dict.fromkeys(["matmul", "__matmul__", "bmm", "linear", "linear_v2", "fused_gemm_epilogue"], _product),
    **dict.fromkeys(["softmax", "log_softmax", "argsort", "flip"], _along(1)),
    **dict.fromkeys(["sum", "mean", "max", "min", "amax", "amin", "argmax", "argmin", "logsumexp"], _along(1, None)),
    **dict.fromkeys(["concat", "unbind", "stack", "unstack"], _along(1, 0)),
    **dict.fromkeys(["split", "split_with_num", "topk", "roll"], _along(2)),
    **dict.fromkeys(["swiglu", "fused_softmax_mask_upper_triangle", "tril", "triu"], _matrices),
    **dict.fromkeys(["flash_attn", "flashmask_attention"], _attention),
    **dict.fromkeys(["gather", "index_select"], _gather),
    **dict.fromkeys(["tile", "pad"], _unchanged),
    **dict.fromkeys(["pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "unfold"], _per_image),
    "take_along_axis": _take_along_axis,
    "cumsum": _scan,
    "kldiv_loss": _unreduced,
    "nll_loss": _nll_loss,
    "sigmoid_cross_entropy_with_logits": _sigmoid_loss,
    "prelu": _per_channel("n", "c"),
    "cross_entropy_with_softmax": _along(6),
    "grid_sample": _grid_sample,
    "batch_norm": _per_channel(None, "c"),
    "instance_norm": _per_channel("n", "c"),
    "group_norm": _per_channel("n", None),
    "layer_norm": _layer_norm,
    **dict.fromkeys(["fused_rms_norm_ext", "fast_rms_norm", "fast_ln", "fused_bias_act"], _last_axis),
    "rms_norm": _rms_norm,
    "fused_rms_norm_quant": _with_residual(6),
    "fused_bias_residual_layernorm": _with_residual(7),
    "fused_rotary_position_embedding": _rotary,
    "slice": _slice,
    "transpose": _transpose,
    "one_hot": _one_hot,
    "__getitem__": _subscript,
    "embedding": _embedding,
    "warpctc": _ctc,
}
