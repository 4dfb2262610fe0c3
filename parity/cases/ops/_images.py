"""What the ops on images share: layouts, sliding windows, and blends of neighbouring pixels."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parity.cases.declare import either, plain, real, stored, tensor
from parity.judge.tracked import Tracked

CHANNELS_LAST = {1: "NLC", 2: "NHWC", 3: "NDHWC"}
EXTENTS = {1: {"length": 7}, 2: {"height": 5, "width": 6}, 3: {"depth": 3, "height": 4, "width": 5}}
MOST = {1: 1 << 17, 2: 1 << 17, 3: 5000}  # the largest size: a definition holds every window of a volume at once
ANYTHING = Tracked(0.0, np.inf)
OUTSIDE = -1  # as a tap, it picks the padding value that `gathered` appends


def sized(form: Callable[..., Any], rank: int, **leading: int) -> Callable[..., Any]:
    """A form of `*sizes`, as one with the `leading` sizes and then `rank` spatial ones."""

    def named(*sizes: int, **attrs: Any) -> Any:
        return form(*sizes, **attrs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    sizes = [inspect.Parameter(name, kind, default=size) for name, size in {**leading, **EXTENTS[rank]}.items()]
    attrs = [
        parameter
        for parameter in inspect.signature(form).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]
    named.__signature__ = inspect.Signature(sizes + attrs)  # type: ignore[attr-defined]
    return named


def image(n: int, c: int, *extent: int, data_format: str = "NCHW", domain: Any = real) -> Any:
    return tensor(*(n, *extent, c) if data_format.endswith("C") else (n, c, *extent), domain=domain)


def any_layout(truth: Callable[..., Any]) -> Callable[..., Any]:
    """A definition for channels first, as one that takes `data_format`."""

    def laid_out(x: Any, *args: Any, data_format: str = "NCHW", **kwargs: Any) -> Any:
        if not data_format.endswith("C"):
            return truth(x, *args, **kwargs)
        return np.moveaxis(truth(np.moveaxis(x, -1, 1), *args, **kwargs), 1, -1)

    return laid_out


def require_pixels(x: Any) -> None:
    if 0 in x.shape[1:]:
        raise ValueError("only the batch may be empty")


def per_axis(value: Any, rank: int) -> list[Any]:
    return np.broadcast_to(plain(value), rank).tolist()


def margins(padding: Any, extent: Sequence[int], spans: Any, strides: Any) -> np.ndarray:
    """Before and after each axis, from any of the ways in which Paddle spells padding."""
    if padding == "SAME":
        total = np.maximum((-(-np.array(extent) // strides) - 1) * strides + spans - extent, 0)
        return np.stack([total // 2, total - total // 2], 1)
    given = np.ravel(0 if padding == "VALID" else padding)
    return np.broadcast_to(given.reshape(min(given.size, len(extent)), -1), (len(extent), 2))


def slide(
    extent: Sequence[int], kernel: Any, stride: Any, padding: Any, dilation: Any = 1, ceil_mode: bool = False
) -> list[np.ndarray]:
    """For each axis, the coordinates that each window covers, as [windows, kernel]. Some lie in the padding."""
    kernel, stride, dilation = (np.array(per_axis(setting, len(extent))) for setting in (kernel, stride, dilation))
    spans = dilation * (kernel - 1) + 1
    pads = margins(padding, extent, spans, stride)
    room = pads.sum(1) + extent - spans
    counts = np.where(room < 0, 0, (room + (stride - 1) * ceil_mode) // stride + 1)
    axes = zip(counts, stride, kernel, dilation, pads[:, 0], strict=True)
    return [np.arange(count)[:, None] * step + np.arange(k) * gap - before for count, step, k, gap, before in axes]


def fits(extent: Sequence[int], *geometry: Any) -> bool:
    """Whether there is a window. An empty image is tried all the same, since it must not crash."""
    return 0 in extent or all(map(len, slide(extent, *geometry)))


def taps(coordinates: Sequence[np.ndarray], extent: Sequence[int]) -> np.ndarray:
    """The flat position of each element of each window, as [*windows, elements]."""
    rank = len(extent)
    flat, inside = np.array(0), np.array(True)
    for axis, (along, size) in enumerate(zip(coordinates, extent, strict=True)):
        along = np.expand_dims(along, [other for other in range(2 * rank) if other % rank != axis])
        flat, inside = flat * size + along, inside & (along >= 0) & (along < size)
    return np.where(inside, flat, OUTSIDE).reshape(*flat.shape[:rank], math.prod(flat.shape[rank:]))


def cells(extent: Sequence[int]) -> np.ndarray:
    """The column and row of each pixel, along a last axis."""
    return np.moveaxis(np.indices(extent)[::-1], 0, -1)


def flat_pixels(x: Any) -> Any:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def gathered(x: Any, positions: np.ndarray, padding: float = 0) -> Any:
    """[n, c, *positions.shape]"""
    return np.concatenate([flat_pixels(x), np.full((*x.shape[:2], 1), float(padding))], 2)[:, :, positions]


def scattered(values: Any, positions: np.ndarray, extent: Sequence[int]) -> Any:
    """The transpose of `gathered`: what lands on one pixel is added up."""
    total = np.zeros_like(values, shape=(*values.shape[:2], math.prod(extent) + 1))
    np.add.at(total, np.s_[:, :, positions], values)  # type: ignore[arg-type]
    return total[:, :, :-1].reshape(*values.shape[:2], *extent)


def blend(values: Any, weights: Any) -> Any:
    """A weighted sum over the last axis. A kernel may or may not read a NaN or an infinity whose weight is zero."""
    if not (finite := np.isfinite(values)).all():
        values = np.where(~finite & (np.abs(plain(weights)) <= weights.bound()), ANYTHING, values)
    return np.sum(values * stored(either(weights, 1 - stored(1 - weights))), -1)  # one weight may be 1 - the other


def tent(distance: Any) -> Any:
    return np.maximum(np.minimum(1 - distance, 1 + distance), 0)


def neighbours(position: Any, reach: int = 1) -> np.ndarray:
    """The pixels around the nearest one, along a new last axis: all that a position may use, however it rounds."""
    return np.rint(plain(position)).astype(int)[..., None] + np.arange(-reach, reach + 1)


def sampled(x: Any, positions: Sequence[Any], weigh: Callable[[Any], Any] = tent) -> Any:
    """Each image of `x` at its own fractional `positions`, one [n, points] for each axis, as [n, c, points].

    There are zeros all around an image.
    """
    flat, inside, weights = np.array(0), np.array(True), []
    for axis, (position, size) in enumerate(zip(positions, x.shape[2:], strict=True)):
        near, others = neighbours(position), [2 + other for other in range(len(positions)) if other != axis]
        weights.append(np.expand_dims(weigh(position[..., None] - near), [1, *(other + 1 for other in others)]))
        near = np.expand_dims(near, others)
        flat, inside = flat * size + near, inside & (near >= 0) & (near < size)
    shape = (len(x), 1, flat.shape[1], 3 ** len(positions))
    pixels = gathered(x, np.arange(OUTSIDE, math.prod(x.shape[2:])))
    chosen = np.where(inside, flat + 1, 0).reshape(len(x), 1, shape[2] * shape[3])
    values = np.take_along_axis(pixels, chosen, 2).reshape(*x.shape[:2], *shape[2:])
    return blend(values, math.prod(weights[1:], start=weights[0]).reshape(shape))


def batch_axis(*args: Any, **kwargs: Any) -> int:
    return 0


def channel_axis(*args: Any, **kwargs: Any) -> int:
    layouts = (value for value in (*args, *kwargs.values()) if isinstance(value, str) and value.isupper())
    return -1 if next(layouts, "").endswith("C") else 1
