"""Convolutions, their transposes, and the unfolding into columns that they are made of."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import call, op, plain, stored, tensor
from parity.cases.ops._images import (
    ANYTHING,
    CHANNELS_LAST,
    MOST,
    OUTSIDE,
    any_layout,
    batch_axis,
    fits,
    gathered,
    image,
    margins,
    per_axis,
    require_pixels,
    scattered,
    sized,
    slide,
    taps,
)

KERNELS = {1: (3,), 2: (3, 2), 3: (2, 3, 2)}


def biased(y: Any, bias: Any) -> Any:
    return y if bias is None else stored(y) + bias.reshape([-1] + [1] * (y.ndim - 2))


def mixed(columns: Any, weight: Any, groups: int) -> Any:
    """Each group's filters applied to its channels of `columns`, which are [n, c, *windows, kernel]."""
    (n, c, *windows, kernel), filters = columns.shape, len(weight)
    columns = columns.reshape(n, groups, c // groups, math.prod(windows), kernel)
    weight = weight.reshape(groups, filters // groups, c // groups, kernel)
    return np.einsum("ngcpk,gfck->ngfp", columns, weight).reshape(n, filters, *windows)


@any_layout
def conv(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    require_pixels(x)
    require_pixels(weight[None])
    positions = taps(slide(x.shape[2:], weight.shape[2:], stride, padding, dilation), x.shape[2:])
    y = mixed(gathered(x, positions), weight, groups)
    if (wild := ~np.isfinite(plain(weight))).any():  # a kernel may multiply these by the padding, or skip it
        wild = wild.any(1).reshape(len(weight), -1)
        y = np.where(np.tensordot(wild, positions == OUTSIDE, (1, -1)), ANYTHING, y)
    return biased(y, bias)


def transposed_extent(extent: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, extra: Any = 0) -> list[int]:
    spans = np.multiply(dilation, np.subtract(kernel, 1)) + 1
    cut = margins(padding, extent, spans, stride).sum(1)
    return (np.multiply(np.subtract(extent, 1), stride) + spans - cut + extra).tolist()


@any_layout
def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = 0,
    output_size: Any = None,
) -> Any:
    require_pixels(x)
    require_pixels(weight)
    (n, c, *source), (_, filters, *kernel) = x.shape, weight.shape
    extent = output_size or transposed_extent(source, kernel, stride, padding, dilation, output_padding)
    positions = taps(slide(extent, kernel, stride, padding, dilation), extent)
    columns = np.einsum(
        "ngcp,gcfk->ngfpk",
        x.reshape(n, groups, c // groups, math.prod(source)),
        weight.reshape(groups, c // groups, filters, math.prod(kernel)),
    )
    y = scattered(columns.reshape(n, groups * filters, *positions.shape), positions, extent)
    if (wild := ~np.isfinite(plain(weight))).any():  # a kernel may put zeros around the inputs, and multiply those too
        wild = wild.reshape(groups, c // groups, filters, -1).any(1).reshape(groups * filters, -1)
        missed = [~np.isin(np.arange(math.prod(extent)), tap) for tap in np.moveaxis(positions, -1, 0)]
        y = np.where((wild @ np.array(missed)).reshape(-1, *extent), ANYTHING, y)
    return biased(y, bias)


def operands(
    transposed: bool,
    depthwise: bool,
    *sizes: int,
    stride: Any = 1,
    padding: Any = None,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    _kernel: Any = None,
    _bias: bool = False,
    _output_size: bool = False,
) -> Any:
    """The channels and filters in `sizes` are those of one group; a depthwise group has a single channel."""
    n, c, filters, *extent = sizes
    padding = int(not transposed) if padding is None else padding  # so that one pixel is a valid image
    groups, c = (c, 1) if depthwise else (groups, c)
    kernel = per_axis(_kernel or KERNELS[len(extent)], len(extent))
    more: dict[str, Any] = {"bias": tensor(groups * filters)} if _bias else {}
    if transposed:
        weight, smallest = (groups * c, filters), transposed_extent(extent, kernel, stride, padding, dilation)
        more |= {"output_size": [size + 1 for size in smallest]} if _output_size else {}
        possible = min(smallest) > 0 or 0 in extent
    else:
        weight, possible = (groups * filters, c), fits(extent, kernel, stride, padding, dilation)
    x = image(n, groups * c, *extent, data_format=data_format)
    return call(x, tensor(*weight, *kernel), padding=padding, groups=groups, **more) if possible and groups else None


def settings(rank: int, transposed: bool, depthwise: bool) -> list[dict[str, Any]]:
    last, uneven = {"data_format": CHANNELS_LAST[rank]}, [2, 1, 3][:rank]
    grouped = {} if depthwise else {"groups": 2}
    common: list[dict[str, Any]] = [
        {"_bias": True},
        {"stride": uneven},
        {"dilation": 2},
        *({"padding": padding} for padding in (int(transposed), uneven, [0, 2, 1, 0, 2, 1][: 2 * rank], "VALID")),
        {"_kernel": 1, "padding": 0},
        {"_kernel": 3, "stride": 2},
        last,
        {**last, **grouped, "stride": 2, "dilation": uneven, "_bias": True},
        *([grouped] if grouped else []),
    ]
    if transposed:
        return [*common, {"stride": 2, "output_padding": 1}, {"stride": 2, "_output_size": True}]
    return [*common, {"padding": "SAME"}, {"padding": "SAME", "stride": 2}]


def convolution(rank: int, transposed: bool = False, depthwise: bool = False) -> None:
    suffix, prefix = "_transpose" * transposed, "depthwise_" * depthwise
    op(
        f"nn.functional.conv{rank}d{suffix}",
        conv_transpose if transposed else conv,
        sized(partial(operands, transposed, depthwise), rank, n=2, c=3, filters=1 if depthwise else 2),
        attrs=settings(rank, transposed, depthwise),
        kernel=f"{prefix}conv{max(rank, 2)}d{suffix}",
        name=f"{prefix}conv{rank}d{suffix}",
        largest=MOST[rank],
        independent_axis=batch_axis,
    )


for _transposed in (False, True):
    for _rank in (1, 2, 3):
        convolution(_rank, _transposed)
    convolution(2, _transposed, depthwise=True)


def patches(extent: Any, kernel_sizes: Any, strides: Any = 1, paddings: Any = 0, dilations: Any = 1) -> np.ndarray:
    """[kernel, windows]. Four paddings are top, left, bottom and right here."""
    paddings = np.reshape(paddings, (2, 2)).T.tolist() if np.size(paddings) == 4 else paddings
    positions = taps(slide(extent, kernel_sizes, strides, paddings, dilations), extent)
    return positions.reshape(-1, positions.shape[-1]).T


def unfold(x: Any, **geometry: Any) -> Any:
    require_pixels(x)
    positions = patches(x.shape[2:], **geometry)
    return gathered(x, positions).reshape(len(x), x.shape[1] * len(positions), positions.shape[1])


def fold(x: Any, output_sizes: Any, **geometry: Any) -> Any:
    require_pixels(x)
    positions = patches(output_sizes, **geometry)
    return scattered(x.reshape(len(x), x.shape[1] // len(positions), *positions.shape), positions, output_sizes)


def patchwork(
    folded: bool, n: int, c: int, *extent: int, strides: Any = 1, paddings: Any = 0, dilations: Any = 1
) -> Any:
    kernel = list(KERNELS[2])
    elements, windows = patches(extent, kernel, strides, paddings, dilations).shape
    if not windows:
        return None
    if folded:
        return call(tensor(n, c, *extent), kernel_sizes=kernel)
    return call(tensor(n, c * elements, windows), list(extent), kernel_sizes=kernel)


PATCHES = {"strides": [[2, 1]], "paddings": [1, [2, 1], [1, 0, 2, 1]], "dilations": [[1, 2]]}
op("nn.functional.unfold", unfold, sized(partial(patchwork, True), 2, n=2, c=3), attrs=PATCHES)
op("nn.functional.fold", fold, sized(partial(patchwork, False), 2, n=2, c=3), attrs=PATCHES)
