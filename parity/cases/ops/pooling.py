"""Pooling. Each kind says where its windows lie, and what is made of the pixels in one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import call, drawn, op, plain, stored, tensor
from parity.cases.ops._images import (
    ANYTHING,
    CHANNELS_LAST,
    MOST,
    OUTSIDE,
    any_layout,
    fits,
    flat_pixels,
    gathered,
    image,
    margins,
    per_axis,
    require_pixels,
    sized,
    slide,
    taps,
)

Windows = Callable[..., np.ndarray]  # from an extent and attributes to taps


def sliding(
    extent: Sequence[int], kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False
) -> np.ndarray:
    return taps(slide(extent, kernel_size, stride or kernel_size, padding, 1, ceil_mode), extent)


def _between(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    along = starts[:, None] + np.arange((ends - starts).max())
    return np.where(along < ends[:, None], along, OUTSIDE)


def adaptive(extent: Sequence[int], output_size: Any) -> np.ndarray:
    def along(size: int, count: int) -> np.ndarray:
        return _between(np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count))

    counts = per_axis(output_size, len(extent))
    return taps([along(size, count or size) for size, count in zip(extent, counts, strict=True)], extent)


def fractional(extent: Sequence[int], output_size: int, random_u: float) -> np.ndarray:
    """Graham's pseudo-random sequence, with `random_u` scaled so that no step is more than one above the least."""

    def along(size: int) -> np.ndarray:
        ratio, least = size / output_size, size // output_size
        shift = random_u * min((least + 2) / ratio - 1, (size + 1 - least) / ratio - (output_size - 1))
        edges = ((np.arange(output_size + 1) + shift) * ratio).astype(int) - int(shift * ratio)
        return _between(edges[:-1], edges[1:])

    return taps([along(size) for size in extent], extent)


def where_covered(positions: np.ndarray, y: Any) -> Any:
    """`ceil_mode` can add a window that covers no pixel, and such a window has no agreed value."""
    empty = (positions == OUTSIDE).all(-1)
    return np.where(empty, ANYTHING, y) if empty.any() else y


def maximum(windows: Windows) -> Callable[..., Any]:
    @any_layout
    def truth(x: Any, return_mask: bool = False, **geometry: Any) -> Any:
        require_pixels(x)
        positions = windows(x.shape[2:], **geometry)
        y = where_covered(positions, gathered(x, positions, -np.inf).max(-1))
        return (y, np.zeros(y.shape, "int32")) if return_mask else y

    return truth


def points_at_a_maximum(windows: Windows) -> Callable[..., Any]:
    def holds(outputs: Any, x: Any, return_mask: bool, **geometry: Any) -> dict[str, Any]:
        y, mask = outputs
        inside = (mask != OUTSIDE) & (windows(x.shape[2:], **geometry) == mask[..., None]).any(-1)
        pointed_at = np.take_along_axis(flat_pixels(plain(x)), flat_pixels(mask), 2).reshape(y.shape)
        return {
            "index in its window": inside,
            "index of the maximum": np.array_equal(pointed_at, plain(y), equal_nan=True),
        }

    return holds


def average(x: Any, positions: np.ndarray, divisor: Any = None) -> Any:
    require_pixels(x)
    divisor = (positions != OUTSIDE).sum(-1) if divisor is None else divisor
    return where_covered(positions, gathered(x, positions).sum(-1) / divisor)


@any_layout
def avg_pool(x: Any, exclusive: bool = True, divisor_override: Any = None, **geometry: Any) -> Any:
    extent, divisor = x.shape[2:], divisor_override
    if not exclusive:  # the padding counts, but not what `ceil_mode` adds beyond it
        padded = margins(geometry["padding"], extent, geometry["kernel_size"], geometry["stride"]).sum(1) + extent
        divisor = (sliding(padded, **{**geometry, "padding": 0}) != OUTSIDE).sum(-1)
    y = average(x, sliding(extent, **geometry), divisor)
    if divisor_override:  # two more kernels rescale an average
        window = math.prod(per_axis(geometry["kernel_size"], len(extent)))
        return stored(stored(y / window) * window)
    return y


@any_layout
def adaptive_avg_pool(x: Any, output_size: Any) -> Any:
    return average(x, adaptive(x.shape[2:], output_size))


@any_layout
def lp_pool(x: Any, norm_type: float = 2, **geometry: Any) -> Any:
    require_pixels(x)
    return gathered(x**norm_type, sliding(x.shape[2:], **geometry)).sum(-1) ** (1 / norm_type)


def unpool(x: Any, indices: np.ndarray, kernel_size: int, output_size: Any = None) -> Any:
    require_pixels(x)
    extent = output_size[2:] if output_size else [size * kernel_size for size in x.shape[2:]]
    y = np.zeros_like(x, shape=(*x.shape[:2], math.prod(extent)))
    np.put_along_axis(y, flat_pixels(indices), flat_pixels(x), 2)
    return y.reshape(*x.shape[:2], *extent)


def pooled(
    fixed: dict[str, Any],
    *sizes: int,
    kernel_size: Any = 3,
    stride: Any = 2,
    padding: Any = 1,
    data_format: str = "NCHW",
    norm_type: Any = None,
) -> Any:
    if not fits(sizes[2:], kernel_size, stride or kernel_size, padding):
        return None
    fixed = {**fixed, "norm_type": norm_type} if norm_type else fixed
    x = image(*sizes, data_format=data_format)
    return call(x, kernel_size=kernel_size, stride=stride, padding=padding, **fixed)


def adapted(fixed: dict[str, Any], *sizes: int, data_format: str = "NCHW") -> Any:
    return call(image(*sizes, data_format=data_format), output_size=3, **fixed)


def split_at_random(*sizes: int) -> Any:
    return call(tensor(*sizes), output_size=2, random_u=0.3, return_mask=True) if min(sizes[2:]) > 2 else None


def unpooled(*sizes: int, _larger: bool = False) -> Any:
    """One pixel of each window of two along each axis."""
    extent = [2 * size + _larger for size in sizes[2:]]

    def choose(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        windows = sliding(extent, 2)[None, None]
        return np.take_along_axis(windows, random.integers(windows.shape[-1], size=(*shape, 1)), -1)[..., 0]

    indices = tensor(*sizes, domain=drawn(choose, "int32"))
    return call(tensor(*sizes), indices, 2, **{"output_size": [*sizes[:2], *extent]} if _larger else {})


def settings(rank: int) -> list[dict[str, Any]]:
    return [
        {"kernel_size": 2, "stride": None, "padding": 0},
        {"kernel_size": [2, 3, 4][:rank], "stride": [1, 2, 3][:rank]},
        *({"padding": padding} for padding in (0, "SAME", "VALID", [0, 1, 1, 0, 0, 1][: 2 * rank])),
        {"ceil_mode": True},
        {"ceil_mode": True, "kernel_size": 2, "padding": 0},
    ]


def declare(rank: int) -> None:
    def pool(api: str, truth: Any, form: Any, **more: Any) -> None:
        op(f"nn.functional.{api}{rank}d", truth, sized(form, rank, n=2, c=3), largest=MOST[rank], **more)

    def with_mask(api: str, windows: Windows, form: Any, **more: Any) -> None:
        more = {"kernel": f"max_{kernel}_with_index", "name": f"{api}{rank}d.mask", **more}
        pool(api, maximum(windows), form, free=[1], holds=points_at_a_maximum(windows), **more)

    kernel, usual, mask = f"pool{max(rank, 2)}d", settings(rank), {"return_mask": True}
    last: list[dict[str, Any]] = [{"data_format": CHANNELS_LAST[rank]}] if rank > 1 else []
    inclusive = [{"exclusive": False}, {"exclusive": False, "ceil_mode": True}]
    divisors = [{"divisor_override": 5}, {"divisor_override": 5, "padding": 0}] if rank > 1 else []
    outputs = [{"output_size": size} for size in (1, 8, *([[2, None, 4][:rank]] if rank > 1 else []))]
    symmetric = [
        attributes for attributes in usual if np.size(attributes.get("padding", 1)) == 1
    ]  # all that a mask's kernel takes

    pool("max_pool", maximum(sliding), partial(pooled, {}), attrs=usual + last, kernel=kernel)
    with_mask("max_pool", sliding, partial(pooled, mask), attrs=symmetric)
    pool("avg_pool", avg_pool, partial(pooled, {}), attrs=usual + last + inclusive + divisors, kernel=kernel)
    pool("adaptive_avg_pool", adaptive_avg_pool, partial(adapted, {}), attrs=outputs + last, kernel=kernel)
    with_mask("adaptive_max_pool", adaptive, partial(adapted, mask), attrs=outputs, name=f"adaptive_max_pool{rank}d")
    pool("max_unpool", unpool, unpooled, attrs={"_larger": [True]}, kernel="unpool3d" if rank == 3 else "unpool")
    if rank < 3:
        norms = [{"norm_type": 4}, {"data_format": CHANNELS_LAST[rank]}]
        pool("lp_pool", lp_pool, partial(pooled, {"norm_type": 2}), attrs=usual + norms, kernel="lp_pool2d")
    if rank > 1:
        name = f"fractional_max_pool{rank}d"
        with_mask("fractional_max_pool", fractional, split_at_random, attrs={"random_u": [0.7]}, kernel=name, name=name)


for _rank in (1, 2, 3):
    declare(_rank)
