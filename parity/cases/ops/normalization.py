"""Normalizations, and the distances between vectors. A variance is that of the centred values."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import HALVES, call, constant, detached, either, op, plain, positive, tensor
from parity.cases.ops._images import any_layout, batch_axis, channel_axis, image, require_pixels, sized
from parity.judge.arithmetic import working
from parity.judge.tracked.array import Tracked, derive, rounding

FULL = ("float32", "float64")
# Beside half-precision images, the parameters of a channel are float32.
PRECISIONS = ((FULL, None, ""), (HALVES, "float32", ".half"))
NO_BATCH = {"axes=2/rank:2": "Paddle wants an axis before those that it normalises"}
NO_MEAN = {"*inf*": "an infinity leaves no mean to subtract", "huge*": "the squares overflow"}


def affine(x: Any, mean: Any, variance: Any, epsilon: float, weight: Any, bias: Any) -> Any:
    """Kernels may fold the statistics and the parameters into one scale and one shift."""
    scale = (1 if weight is None else weight) / np.sqrt(variance + epsilon)
    shift = 0 if bias is None else bias
    common = constant(plain(scale))  # its own error is the same in both products
    return either((x - mean) * scale + shift, detached(x) * common + (shift - mean * common))


def standardized(x: Any, axes: tuple[int, ...], epsilon: float, weight: Any = None, bias: Any = None) -> Any:
    if not math.prod(x.shape[axis] for axis in axes):
        raise ValueError("nothing has no mean")
    return affine(x, x.mean(axes, keepdims=True), x.var(axes, keepdims=True), epsilon, weight, bias)


def per_channel(x: Any, *vectors: Any) -> list[Any]:
    return [None if vector is None else vector.reshape([len(vector)] + [1] * (x.ndim - 2)) for vector in vectors]


@any_layout
def batch_norm(
    x: Any,
    mean: Any,
    variance: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    epsilon: float = 1e-5,
    use_global_stats: bool = False,
) -> Any:
    mean, variance, weight, bias = per_channel(x, mean, variance, weight, bias)
    if training and not use_global_stats:
        if x.size == mean.size > 0:
            raise ValueError("one value has no variance; Paddle hands it on as it is, and PyTorch refuses it")
        return standardized(x, (0, *range(2, x.ndim)), epsilon, weight, bias)
    y = affine(x, mean, variance, epsilon, weight, bias)
    # With given statistics, a normalized value may overflow before a small weight brings it back.
    normalized = detached(x - mean) / detached(np.sqrt(variance + epsilon))
    return y if weight is None else either(y, normalized * plain(weight))


def running_statistics(
    x: Any, mean: Any, variance: Any, *_: Any, training: bool, momentum: float = 0.9, data_format: str = "NCHW"
) -> Any:
    """Paddle documents the biased variance here. Its CUDA kernel leaves the update to cuDNN, which is unbiased."""
    if not x.size:
        raise ValueError("nothing has no mean")
    axes = tuple(range(x.ndim - 1)) if data_format.endswith("C") else (0, *range(2, x.ndim))
    rest = 1 - constant(momentum)
    count, spread = x.size // mean.size, x.var(axes)
    if working().declared.unbiased_variance:
        spread = spread * np.float64(count / (count - 1))
    return mean * momentum + x.mean(axes) * rest, variance * momentum + spread * rest


def batch(training: bool, dtype: str | None, *sizes: int, data_format: str = "NCHW", _affine: bool = True) -> Any:
    if training and math.prod(sizes) == sizes[1] > 0:
        return None  # one value has no variance
    vector = partial(tensor, sizes[1], dtype=dtype)
    parameters = [vector(), vector()] if _affine else [None, None]
    statistics = vector(grad=False), vector(domain=positive, grad=False)
    return call(image(*sizes, data_format=data_format), *statistics, *parameters, training=training)


def batches(training: bool, dtype: str | None = None) -> dict[str, Any]:
    form = partial(batch, training, dtype)
    return {
        "": sized(form, 2, n=2, c=3),
        "rows": lambda n=6, c=5: form(n, c),
        "1d": sized(form, 1, n=2, c=3),
        "3d": sized(form, 3, n=2, c=2),
    }


for _training, _name in ((True, "batch_norm"), (False, "batch_norm.eval")):
    _attrs = {"data_format": "NHWC", "epsilon": 0.25, "_affine": False, "use_global_stats": True}
    for _dtypes, _own, _suffix in PRECISIONS:
        op(
            "nn.functional.batch_norm",
            batch_norm,
            batches(_training, _own),
            attrs=[{name: value} for name, value in _attrs.items()],
            dtypes=_dtypes,
            name=_name + _suffix,
            mutates=_training,
            keeps=(0, 3, 4),
            independent_axis=channel_axis,
            without=NO_MEAN if _training else {"*inf*": "a folded scale and shift may cancel infinities"},
        )
op(
    "nn.functional.batch_norm",
    running_statistics,
    batches(True),
    attrs={"momentum": [0.25], "data_format": ["NHWC"]},
    dtypes=FULL,
    grad=False,
    name="batch_norm.statistics",
    run="parity.worker.ops.networks:running_statistics",
    mutates=True,
    modes=["eager"],
    without={**NO_MEAN, "transposed": "the statistics are buffers", "sliced": "the statistics are buffers"},
)


def layer_norm(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, epsilon: float = 1e-5) -> Any:
    weight, bias = (None if parameter is None else parameter.reshape(normalized_shape) for parameter in (weight, bias))
    return standardized(x, tuple(range(-len(normalized_shape), 0)), epsilon, weight, bias)


@any_layout
def group_norm(x: Any, num_groups: int, weight: Any = None, bias: Any = None, epsilon: float = 1e-5) -> Any:
    require_pixels(x)
    shape = (num_groups, x.shape[1] // num_groups)
    weight, bias = (None if parameter is None else parameter.reshape(*shape, 1) for parameter in (weight, bias))
    grouped = x.reshape(len(x), *shape, math.prod(x.shape[2:]))
    y = standardized(grouped, (2, 3), epsilon, weight, bias)
    return from_saved_output(y, grouped, weight, epsilon).reshape(x.shape)


def from_saved_output(y: Any, x: Any, weight: Any, epsilon: float) -> Any:
    """Room for a gradient kernel that recovers the standardized input from the rounded output, which it is handed.

    Nothing can be recovered through a weight of zero, so there is no room for trying.
    """
    size, values = np.abs(1 if weight is None else plain(weight)), plain(x)
    lost = np.where(size > 0, 2 * rounding(plain(y), working().storage) / size, 0)
    inverse = 1 / np.sqrt(values.var((2, 3), keepdims=True) + epsilon)
    unit = np.abs(values - values.mean((2, 3), keepdims=True)) * inverse

    def of_input(g: Tracked) -> Tracked:
        along, doubt = ((np.abs(g.value) * size * error).mean((2, 3), keepdims=True) for error in (unit, lost))
        return Tracked(np.zeros(x.shape), inverse * (lost * along + unit * doubt))

    def of_weight(g: Tracked) -> Tracked:
        return Tracked(np.zeros(weight.shape), (np.abs(g.value) * lost).sum((0, 3))[..., None])

    return derive(
        y.value, y.error, [(y, lambda g: g), (x, of_input), *([] if weight is None else [(weight, of_weight)])]
    )


def instance_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return standardized(x, tuple(range(2, x.ndim)), eps, *per_channel(x, weight, bias))


def parameters(size: int, absent: str, dtype: str | None = None) -> dict[str, Any]:
    return {name: tensor(size, dtype=dtype) for name in ("weight", "bias") if absent not in (name, "both")}


def layered(*shape: int, _axes: int = 1, _without: str = "") -> Any:
    return call(tensor(*shape), list(shape[-_axes:]), **parameters(math.prod(shape[-_axes:]), _without))


def grouped(n: int, c: int, *extent: int, data_format: str = "NCHW", _groups: int = 2, _without: str = "") -> Any:
    return call(image(n, c * _groups, *extent, data_format=data_format), _groups, **parameters(c * _groups, _without))


def instances(dtype: str | None, *sizes: int, _without: str = "") -> Any:
    return call(tensor(*sizes), **parameters(sizes[1], _without, dtype))


ABSENT = {"_without": ["weight", "bias", "both"]}
op(
    "nn.functional.layer_norm",
    layer_norm,
    {"": layered, "rows": lambda rows=6, width=19: layered(rows, width)},
    attrs={"_axes": [2], "epsilon": [2.0**-11], **ABSENT},
    ranks=(2, 5),
    without=NO_MEAN | NO_BATCH,
    independent_axis=lambda x, normalized_shape, *_, **__: 0 if np.size(normalized_shape) < x.ndim else None,
)
op(
    "nn.functional.group_norm",
    group_norm,
    sized(grouped, 2, n=2, c=3),
    run="parity.worker.ops.networks:group_norm",
    attrs={"data_format": ["NHWC"], "_groups": [1, 3], "epsilon": [0.25], **ABSENT},
    independent_axis=batch_axis,
    without=NO_MEAN,
)
for _dtypes, _own, _suffix in PRECISIONS:
    op(
        "nn.functional.instance_norm",
        instance_norm,
        {form: sized(partial(instances, _own), rank, n=2, c=3) for form, rank in {"": 2, "1d": 1, "3d": 3}.items()},
        attrs={"eps": [0.25], "_without": ["both"]},
        dtypes=_dtypes,
        name=f"instance_norm{_suffix}",
        independent_axis=batch_axis,
        without=NO_MEAN,
    )


@any_layout
def local_response_norm(x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Any:
    require_pixels(x)
    squares = np.pad(x * x, [(0, 0), (size // 2, (size - 1) // 2)] + [(0, 0)] * (x.ndim - 2))
    return x / (k + alpha * np.lib.stride_tricks.sliding_window_view(squares, size, 1).mean(-1)) ** beta


def responses(*sizes: int, data_format: str = "NCHW") -> Any:
    """With the default `alpha`, the neighbours hardly count."""
    return call(image(*sizes, data_format=data_format), size=3, alpha=0.5)


op(
    "nn.functional.local_response_norm",
    local_response_norm,
    sized(responses, 2, n=2, c=4),
    attrs={"size": [2, 5], "beta": [0.5], "k": [2.0], "data_format": ["NHWC"]},
    composite=True,
    kernel="pool3d",
)


def length(x: Any, p: float = 2, axis: int = -1) -> Any:
    """The p-norm, keeping its axis."""
    if p == np.inf:
        return abs(x).max(axis, keepdims=True)
    total = np.sum(abs(x) ** p, axis, keepdims=True)
    return total if p == 1 else np.sqrt(total) if p == 2 else total ** (1 / p)


def normalize(x: Any, p: float = 2, axis: int = 1, epsilon: float = 1e-12) -> Any:
    return x / np.maximum(length(x, p, axis), epsilon)


def pairwise_distance(x: Any, y: Any, p: float = 2, epsilon: float = 1e-6, keepdim: bool = False) -> Any:
    distance = length(x - y + epsilon, p)
    return distance if keepdim else distance[..., 0]


def cosine_similarity(x: Any, y: Any, axis: int = 1, eps: float = 1e-8) -> Any:
    return np.sum(x * y, axis) / np.sqrt(np.maximum(np.sum(x * x, axis) * np.sum(y * y, axis), eps * eps))


def two(rows: int = 4, width: int = 7) -> Any:
    return tensor(rows, width), tensor(rows, width)


op(
    "nn.functional.normalize",
    normalize,
    attrs={"p": [1, 3], "axis": [0, -1], "epsilon": [4.0]},
    ranks=(2, 5),
    composite=True,
    kernel="p_norm",
)
op(
    "nn.functional.pairwise_distance",
    pairwise_distance,
    two,
    attrs={"p": [1, 3, np.inf], "epsilon": [0.25], "keepdim": [True]},
    composite=True,
    kernel="p_norm",
)
op("nn.functional.cosine_similarity", cosine_similarity, two, attrs={"axis": [0, -1], "eps": [16.0]}, composite=True)
op(
    "_C_ops.norm",
    lambda x, axis, epsilon: x / np.sqrt(np.sum(x * x, axis, keepdims=True) + epsilon),
    lambda *shape, axis=1, epsilon=1e-10: call(tensor(*shape), axis=axis, epsilon=epsilon),
    attrs={"axis": [0, -1], "epsilon": [4.0]},
    ranks=(2, 5),
    name="l2_normalize",
    run="parity.worker.ops.networks:l2_normalize",
)
