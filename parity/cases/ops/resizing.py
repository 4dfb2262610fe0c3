"""Interpolation, sampling on a grid, shuffles of pixels, and padding."""

from __future__ import annotations

from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, between, call, constant, drawn, given, moved, op, plain, tensor
from parity.cases.ops._images import (
    CHANNELS_LAST,
    MOST,
    any_layout,
    blend,
    image,
    neighbours,
    per_axis,
    require_pixels,
    sampled,
    sized,
    tent,
)
from parity.cases.ops.pooling import adaptive_avg_pool
from parity.judge.arithmetic import working
from parity.judge.tracked import Tracked


def cubic(distance: Any) -> Any:
    """Keys' kernel, with a = -0.75."""
    d = abs(distance)
    d = np.where(plain(d) < 2, d, np.minimum(d, 2))
    return np.where(plain(d) <= 1, (1.25 * d - 2.25) * d * d + 1, ((-0.75 * d + 3.75) * d - 6) * d + 3)


def source_positions(count: int, step: Fraction, centred: bool) -> Tracked:
    """Where each output pixel lies in the input. Binary arithmetic gets that exactly only for some steps."""
    scaled = (np.arange(count) + 0.5 * centred) * step.numerator / step.denominator
    exact = step.denominator.bit_count() == 1 and count * step.numerator < 1 << 22
    return Tracked(scaled - 0.5 * centred, None if exact else 3 * working().wide.unit_roundoff * scaled, 2)


def resized_along_last(x: Any, count: int, step: Fraction, mode: str, align_corners: bool, align_mode: int) -> Any:
    last = x.shape[-1] - 1
    step = Fraction(last, count - 1) if align_corners and count > 1 else Fraction(0) if align_corners else step
    position = source_positions(count, step, mode != "nearest" and not align_corners and not align_mode)
    if mode == "nearest":
        above = neighbours(position, 0)[:, 0]
        return np.where(position < above, *(x[..., np.clip(index, 0, last)] for index in (above - 1, above)))
    near, weigh = (neighbours(position, 2), cubic) if mode == "bicubic" else (neighbours(position), tent)
    return blend(x[..., np.clip(near, 0, last)], weigh(position[:, None] - near))


@any_layout
def interpolate(
    x: Any, mode: str, size: Any = None, scale_factor: Any = None, align_corners: bool = False, align_mode: int = 0
) -> Any:
    require_pixels(x)
    if mode == "area":
        return adaptive_avg_pool(x, size)
    extent = list(x.shape[2:])
    requested = per_axis(scale_factor if size is None else size, len(extent))
    # A factor of 0.3 means three tenths, though its binary value is a little less.
    factors = list(map(Fraction, requested, extent) if size is not None else map(Fraction, map(str, requested)))
    counts = [int(length * factor) for length, factor in zip(extent, factors, strict=True)]
    for count, factor in zip(counts, factors, strict=True):
        step = Fraction(1) if counts == extent else 1 / factor  # a factor that adds no pixel gives a copy
        x = resized_along_last(np.moveaxis(x, 2, -1), count, step, mode, align_corners, align_mode)
    return x


def resized(mode: str, *sizes: int, data_format: str = "", scale_factor: Any = None, _to: str = "larger") -> Any:
    extent = sizes[2:]
    size = {
        "larger": [size + 2 + axis for axis, size in enumerate(extent)],
        "smaller": [size // 2 + 1 for size in extent],
        "same": list(extent),
        "one": [1] * len(extent),
    }["larger" if _to == "tensor" else _to]
    if scale_factor and (np.multiply(extent, scale_factor) < 1).any():
        return None
    target = {} if scale_factor else {"size": given(size, "int32") if _to == "tensor" else size}
    data_format = data_format or ("NCW", "NCHW", "NCDHW")[len(extent) - 1]
    return call(image(*sizes, data_format=data_format), mode=mode, data_format=data_format, **target)


def interpolation(mode: str, rank: int, api: str = "interpolate", name: str = "") -> None:
    attrs: list[dict[str, Any]] = [{"_to": target} for target in ("smaller", "same", "one")]
    attrs.append({"data_format": ("NWC", "NHWC", "NDHWC")[rank - 1]})
    if mode != "area":
        attrs += [{"_to": "tensor"}, *({"scale_factor": factor} for factor in (2, 0.5, [1.5, 2.25, 0.75][:rank]))]
    if mode not in ("area", "nearest"):
        attrs += [{"align_corners": True}, {"align_corners": True, "scale_factor": 2}]
    if mode.endswith("linear"):
        attrs.append({"align_mode": 1})
    op(
        f"nn.functional.{api}",
        interpolate,
        sized(partial(resized, mode), rank, n=2, c=2),
        attrs=attrs,
        largest=MOST[rank],
        kernel="pool2d" if mode == "area" else f"{mode}_interp",
        name=name or f"{api}.{mode}",
    )


for _mode, _rank in {"nearest": 2, "linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "area": 2}.items():
    interpolation(_mode, _rank)
interpolation("nearest", 3, name="interpolate.nearest3d")
interpolation("nearest", 2, "upsample", "upsample")


def grid_sample(
    x: Any, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Any:
    require_pixels(x)
    if not np.isfinite(grid).all():
        raise ValueError("a point that is not finite has no agreed value")
    points = grid.reshape(len(x), int(np.prod(grid.shape[1:-1])), grid.shape[-1])

    def position(unit: Any, size: int) -> Any:
        if padding_mode == "reflection":  # the image and its mirror image repeat every 4 units
            unit = np.where(abs(plain(unit)) > 2, unit - 4 * np.rint(plain(unit) / 4), unit)
            unit = np.where(abs(unit) > 1, 2 * np.sign(plain(unit)) - unit, unit)
        pixel = (unit + 1) * (size - 1) / 2 if align_corners else ((unit + 1) * size - 1) / 2
        return pixel if padding_mode == "zeros" else np.clip(pixel, 0, size - 1)

    def nearest(distance: Any) -> Any:
        return np.where(abs(distance) < 0.5, constant(1), 0)

    positions = [position(points[..., -1 - axis], size) for axis, size in enumerate(x.shape[2:])]
    return sampled(x, positions, tent if mode == "bilinear" else nearest).reshape(*x.shape[:2], *grid.shape[1:-1])


def gridded(n: int, c: int, points: int, *extent: int, align_corners: bool = True, _on_pixels: bool = False) -> Any:
    """A point on a pixel's centre lies on a kink, and rounding picks the side."""

    def centres(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        sizes = np.array(extent[::-1])
        return (2 * random.integers(0, sizes, shape) + 1 - sizes) / np.maximum(sizes - align_corners, 1)

    rank, domain = len(extent), drawn(centres) if _on_pixels else between(-1.4, 1.4)
    return tensor(n, c, *extent), tensor(n, *[2] * (rank - 1), points, rank, domain=domain)


def affine_grid(theta: Any, out_shape: Any, align_corners: bool = True) -> Any:
    def centres(size: int) -> Any:
        steps = constant(np.arange(size))
        return steps * 2 / (size - 1) - 1 if align_corners else (steps * 2 + 1) / size - 1

    extent = list(out_shape[2:])
    coordinates = np.meshgrid(*map(centres, extent), indexing="ij")[::-1]
    points = np.stack([*coordinates, np.ones(extent)], -1).reshape(-1, len(extent) + 1)
    # The points are in order, so the gradient's sum over them grows in stretches before it cancels.
    stretches = [np.einsum("pk,nak->npa", chunk, theta) for chunk in np.array_split(points, 8)]
    return np.concatenate(stretches, 1).reshape(len(theta), *extent, len(extent))


def affine(n: int, *extent: int, align_corners: bool = True) -> Any:
    """One pixel has no two corners to align."""
    return None if min(extent) < 1 + align_corners else (tensor(n, len(extent), len(extent) + 1), [n, 3, *extent])


PADDED_GRID = [
    {"padding_mode": mode, "align_corners": a} for mode in ("zeros", "border", "reflection") for a in (True, False)
]
op(
    "nn.functional.grid_sample",
    grid_sample,
    {"": sized(gridded, 2, n=2, c=2, points=4), "3d": sized(gridded, 3, n=2, c=2, points=2)},
    attrs=[
        *PADDED_GRID[1:],
        {"mode": "nearest"},
        {"mode": "nearest", **PADDED_GRID[-1]},
        {"_on_pixels": True},
        {"_on_pixels": True, **PADDED_GRID[-1]},
    ],
    largest=5000,
    composite=True,
)
op(
    "nn.functional.affine_grid",
    affine_grid,
    {"": sized(affine, 2, n=2), "3d": sized(affine, 3, n=2)},
    attrs={"align_corners": [False]},
    composite=True,
)


@any_layout
def pixel_shuffle(x: Any, factor: int) -> Any:
    n, c, h, w = x.shape
    c //= factor**2
    return x.reshape(n, c, factor, factor, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, c, h * factor, w * factor)


@any_layout
def pixel_unshuffle(x: Any, factor: int) -> Any:
    n, c, h, w = x.shape
    h, w = h // factor, w // factor
    return x.reshape(n, c, h, factor, w, factor).transpose(0, 1, 3, 5, 2, 4).reshape(n, c * factor**2, h, w)


@any_layout
def channel_shuffle(x: Any, groups: int) -> Any:
    return np.swapaxes(x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:]), 1, 2).reshape(x.shape)


@any_layout
def temporal_shift(x: Any, seg_num: int, shift_ratio: float = 0.25) -> Any:
    def shift(frames: np.ndarray) -> np.ndarray:
        first, second = int(x.shape[1] * shift_ratio), int(x.shape[1] * 2 * shift_ratio)
        clips = frames.reshape(len(x) // seg_num, seg_num, *x.shape[1:])
        clips = np.pad(clips, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)])
        parts = [clips[:, :-2, :first], clips[:, 2:, first:second], clips[:, 1:-1, second:]]
        return np.concatenate(parts, 2).reshape(x.shape)

    return moved(shift, x)


def shuffle(truth: Any, name: str, argument: int, multiples: tuple[int, ...], **attrs: Any) -> None:
    def form(n: int = 2, c: int = 2, h: int = 3, w: int = 4, *, data_format: str = "NCHW") -> Any:
        return image(*np.multiply((n, c, h, w), multiples).tolist(), data_format=data_format), argument

    op(f"nn.functional.{name}", truth, form, attrs={"data_format": ["NHWC"], **attrs})


shuffle(pixel_shuffle, "pixel_shuffle", 2, (1, 4, 1, 1))
shuffle(pixel_unshuffle, "pixel_unshuffle", 2, (1, 1, 2, 2))
shuffle(channel_shuffle, "channel_shuffle", 3, (1, 3, 1, 1))
shuffle(temporal_shift, "temporal_shift", 3, (3, 4, 1, 1), shift_ratio=[0.125])


def pad_all(x: Any, pad: Any, value: float = 0, pad_from_left_axis: bool = True) -> Any:
    widths = np.reshape(pad, (-1, 2))
    return np.pad(x, widths if pad_from_left_axis else widths[::-1], constant_values=value)


@any_layout
def pad_image(x: Any, pad: Any, mode: str = "constant", value: float = 0) -> Any:
    """The widths start from the last axis."""
    require_pixels(x)
    widths = [(0, 0), (0, 0), *np.reshape(pad, (-1, 2))[::-1]]
    if mode == "constant":
        return pad_all(x, widths, value)
    in_numpy: Any = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
    return np.pad(x, widths, in_numpy)


def padded(*sizes: int, mode: str = "constant", data_format: str = "", _tensor: bool = False) -> Any:
    rank = len(sizes) - 2
    if mode in ("reflect", "circular") and min(sizes[2:]) < 3:
        return None
    widths, data_format = [1, 2, 2, 0, 0, 1][: 2 * rank], data_format or ("NCL", "NCHW", "NCDHW")[rank - 1]
    x = image(*sizes, data_format=data_format)
    return call(x, given(widths, "int32") if _tensor else widths, data_format=data_format)


PADDABLE = (*FLOATS, "int32", "int64")
op(
    "nn.functional.pad",
    pad_all,
    lambda *shape: (tensor(*shape), [1, 2, 0, 1, 3, 0, 0, 0, 1, 1][: 2 * len(shape)]),
    attrs={"value": [-3.0], "pad_from_left_axis": [False]},
    ranks=(1, 5),
    dtypes=PADDABLE,
)
for _rank, _last in CHANNELS_LAST.items():
    _modes: list[dict[str, Any]] = [{"mode": mode} for mode in ("reflect", "replicate", "circular")]
    _kinds: list[dict[str, Any]] = [{"value": -3.0}, *_modes]
    op(
        "nn.functional.pad",
        pad_image,
        sized(padded, _rank, n=2, c=3),
        attrs=[*_modes, {"_tensor": True}, *({**kind, "data_format": _last} for kind in _kinds)],
        dtypes=PADDABLE,
        kernel="pad3d",
        name=f"pad.{_rank}d",
    )
op("nn.functional.zeropad2d", pad_image, sized(padded, 2, n=2, c=3), attrs={"data_format": ["NHWC"]}, kernel="pad3d")
