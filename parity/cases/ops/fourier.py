"""Fourier transforms. Each is declared twice: as it is called, and on real and imaginary parts, for its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import COMPLEX, call, constant, op, tensor, tested_dtype
from parity.judge.tracked.fourier import dft, joined, split

WIDE = ("float32", "float64")
NORMS = ["ortho", "forward"]
Parts = tuple[Any, Any]


def resized(x: Any, sizes: Sequence[int], axes: Sequence[int]) -> Any:
    """Cut, or padded with zeros."""
    for size, axis in zip(sizes, axes, strict=True):
        x = np.moveaxis(x, axis, 0)[:size]
        x = np.moveaxis(np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1)), 0, axis)
    return x


def transform(kernel: str, sign: int, x: Parts, s: Any = None, axes: Any = None, norm: str = "backward") -> Any:
    """What one of the three kernels gives: a pair of parts, or for `fft_c2r` a real array."""
    shape = x[0].shape
    axes = list(range(-len(s or shape), 0) if axes is None else axes)
    sizes, last = list(s or (shape[axis] for axis in axes)), axes[-1]
    if kernel == "fft_c2r" and s is None:
        sizes[-1] = 2 * (sizes[-1] - 1)
    if min(*sizes, *shape) < 1:
        raise ValueError("there is nothing to transform")
    bins = np.arange(sizes[-1] // 2 + 1)
    if kernel == "fft_c2r":  # a bin stands for its mirror image too, unless it is its own
        images = np.where(2 * bins % sizes[-1] == 0, 1, 2).reshape(-1, *[1] * (len(shape) - 1 - last % len(shape)))
        x = resized(x[0], [len(bins)], [last]) * images, resized(x[1], [len(bins)], [last]) * images
    power = 0.5 if norm == "ortho" else float((norm == "forward") == (sign < 0))
    real, imag = dft(resized(x[0], sizes, axes), resized(x[1], sizes, axes), axes, sign, math.prod(sizes) ** -power)
    if kernel == "fft_r2c":
        return np.take(real, bins, last), np.take(imag, bins, last)
    return real if kernel == "fft_c2r" else (real, imag)


def along_one(function: Callable[..., Any], x: Parts, n: Any = None, axis: int = -1, norm: str = "backward") -> Any:
    return function(x, n and [n], [axis], norm)


def along_two(function: Callable[..., Any], x: Parts, s: Any = None, axes: Any = (-2, -1), **more: Any) -> Any:
    return function(x, s, axes, **more)


def as_called(function: Callable[..., Any]) -> Callable[..., Any]:
    """A definition on parts, as one on the API's own real or complex tensor."""

    def truth(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(split(x), *args, **kwargs)
        return joined(*result) if isinstance(result, tuple) else result

    return truth


def in_parts(api: str, function: Callable[..., Any], inputs: Any, **more: Any) -> None:
    """Declare `api` on real tensors. `inputs` gives the API's path, the real part, and the imaginary one or None."""

    def truth(_: str, real: Any, imag: Any, **kwargs: Any) -> Any:
        return function(split(real) if imag is None else (real, imag), **kwargs)

    op(api, truth, inputs, name=f"{api}.parts", run="parity.worker.ops.fourier:in_parts", dtypes=WIDE, **more)


def declare(api: str, function: Callable[..., Any], kernel: str, least_rank: int, attrs: Any) -> None:
    def parts(*shape: int, _real: bool = kernel == "fft_r2c", axis: int = -1, axes: Sequence[int] = ()) -> Any:
        # Where `complex` falls back, an empty result stays on the CPU, and would take the transform there.
        real = whole(*shape, axis=axis, axes=axes)
        return (api, real, None if _real else tensor(*shape)) if real and all(shape) else None

    def whole(*shape: int, axis: int = -1, axes: Sequence[int] = ()) -> Any:
        last = axes[-1] if axes else axis
        has_one_bin = kernel == "fft_c2r" and last < len(shape) and shape[last] == 1  # that is no signal at all
        return None if has_one_bin else tensor(*shape)

    dtypes = {"fft_c2c": (*COMPLEX, *WIDE), "fft_r2c": WIDE, "fft_c2r": COMPLEX}[kernel]
    takes_either = kernel == "fft_c2c"
    kernels, ranks = [kernel, "fft_r2c"] if takes_either else [kernel], (least_rank, 4)
    of_parts = [*attrs, {"_real": True}] if takes_either else attrs

    # As it is called in float32, it has a real input, so only the op on parts is a direct check of `fft_c2c`.
    op(api, as_called(function), whole, attrs=attrs, dtypes=dtypes, grad=False, kernel=kernels[::-1], ranks=ranks)
    in_parts(api, function, parts, attrs=of_parts, kernel=kernels, ranks=ranks)


_NORMED = [{"norm": norm} for norm in NORMS]
_ONE = [*_NORMED, {"axis": 0}, {"n": 4}, {"n": 9}, {"n": 6, "axis": 1, "norm": "ortho"}]
_TWO = [*_NORMED, {"axes": (2, 0)}, {"s": (3, 8)}, {"s": (4, 3), "axes": (0, 1), "norm": "ortho"}]
_ANY = [*_TWO, {"axes": (1,)}, {"s": (2, 6, 4), "axes": (2, 0, 1)}]
for _name, _kernel, _sign in [
    ("fft", "fft_c2c", -1),
    ("ifft", "fft_c2c", 1),
    ("rfft", "fft_r2c", -1),
    ("ihfft", "fft_r2c", 1),
    ("hfft", "fft_c2r", -1),
    ("irfft", "fft_c2r", 1),
]:
    _transform = partial(transform, _kernel, _sign)
    declare(f"fft.{_name}", partial(along_one, _transform), _kernel, 1, _ONE)
    declare(f"fft.{_name}2", partial(along_two, _transform), _kernel, 2, _TWO)
    declare(f"fft.{_name}n", _transform, _kernel, 1, _ANY)


def shifted(way: int, x: Any, axes: Any = None) -> Any:
    axes = range(x.ndim) if axes is None else np.atleast_1d(axes)
    return np.roll(x, [way * (x.shape[axis] // 2) for axis in axes], tuple(axes))


def frequencies(bins: Callable[[int], np.ndarray], n: int, d: float = 1.0, dtype: str = "float32") -> Any:
    return (constant(np.rint(bins(n) * n)) / (constant(d) * n)).astype(dtype)


for _name, _way in (("fftshift", 1), ("ifftshift", -1)):
    op(f"fft.{_name}", partial(shifted, _way), attrs={"axes": [1, (0, 2)]}, ranks=(1, 4), kernel="roll", dtypes=WIDE)
for _bins in (np.fft.fftfreq, np.fft.rfftfreq):
    op(
        f"fft.{_bins.__name__}",
        partial(frequencies, _bins),
        lambda n=9: call(n, dtype=tested_dtype) if n else None,
        attrs={"d": [0.3]},
        kernel="scale",
        dtypes=WIDE,
        grad=False,
    )
