"""The short-time Fourier transform, and the incomplete gamma functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import COMPLEX, between, call, drawn, op, special, tensor
from parity.cases.ops.fourier import WIDE, Parts, as_called, in_parts, transform
from parity.cases.ops.linalg_solvers import dense


def frame(x: Any, frame_length: int, hop_length: int, axis: int = -1) -> Any:
    count = (x.shape[axis] - frame_length) // hop_length + 1
    places = np.arange(count)[:, None] * hop_length + np.arange(frame_length)
    return x[places] if axis == 0 else x[..., places.T]


def overlap_add(x: Any, hop_length: int, axis: int = -1) -> Any:
    if not x.size:
        raise ValueError("there are no frames to add")
    frames = x if axis == 0 else x.T
    places = np.arange(len(frames))[:, None] * hop_length + np.arange(frames.shape[1])
    total = np.zeros_like(x, shape=(places.max() + 1, *frames.shape[2:]))
    np.add.at(total, places, frames)
    return total if axis == 0 else total.T


def centred(window: Any, win_length: int | None, n_fft: int, like: Any) -> Any:
    window = np.ones_like(like, shape=win_length or n_fft) if window is None else window
    return np.pad(window, ((n_fft - len(window)) // 2, (n_fft - len(window) + 1) // 2))


def stft(
    x: Parts, n_fft: int, hop_length: Any = None, win_length: Any = None, window: Any = None,
    center: bool = True, pad_mode: Any = "reflect", normalized: bool = False, onesided: bool = True,
) -> Any:  # fmt: skip
    window, margins = (
        centred(window, win_length, n_fft, x[0]),
        [(0, 0)] * (x[0].ndim - 1) + [(n_fft // 2 * center,) * 2],
    )
    real, imag = (
        frame(np.pad(part, margins, pad_mode), n_fft, hop_length or n_fft // 4) * window[:, None] for part in x
    )
    kernel = "fft_r2c" if onesided else "fft_c2c"
    return transform(kernel, -1, (real, imag), axes=[-2], norm="ortho" if normalized else "backward")


def istft(
    x: Parts, n_fft: int, hop_length: Any = None, win_length: Any = None, window: Any = None, center: bool = True,
    normalized: bool = False, onesided: bool = True, length: Any = None, return_complex: bool = False,
) -> Any:  # fmt: skip
    """Overlapping frames are averaged, with the window's square for their weight."""
    window, hop = centred(window, win_length, n_fft, x[0])[:, None], hop_length or n_fft // 4
    frames = transform(
        "fft_c2c" if return_complex else "fft_c2r", 1, x, [n_fft], [-2], "ortho" if normalized else "backward"
    )
    envelope = overlap_add(np.broadcast_to(window * window, (n_fft, x[0].shape[-1])), hop)
    start = n_fft // 2 * center
    kept = slice(start, start + length if length else len(envelope) - start)

    def signal(part: Any) -> Any:
        return overlap_add(part * window, hop)[..., kept] / envelope[kept]

    return tuple(map(signal, frames)) if return_complex else signal(frames)


def tapered(win_length: int | None) -> Any:
    return tensor(win_length or 8, domain=between(0.25, 1))


def analysed(b: int = 2, n: int = 9, *, win_length: Any = None, _window: bool = True, _complex: bool = False) -> Any:
    imag, sides = (tensor(b, n + 8), {"onesided": False}) if _complex else (None, {})
    return call(
        "signal.stft", tensor(b, n + 8), imag, n_fft=8, window=tapered(win_length) if _window else None, **sides
    )


def synthesised(b: int = 1, n: int = 4, *, win_length: Any = None, onesided: bool = True, _window: bool = True) -> Any:
    real, imag = (tensor(b + 1, 5 if onesided else 8, n + 2) for _ in range(2))
    return call("signal.istft", real, imag, n_fft=8, window=tapered(win_length) if _window else None)


_FRAMING: list[dict[str, Any]] = [{"hop_length": 3}, {"win_length": 5}, {"center": False}, {"normalized": True}]
_STFT = [*_FRAMING, {"pad_mode": "constant"}, {"onesided": False}]
_ISTFT = [*_FRAMING, {"length": 7}, {"onesided": False}, {"onesided": False, "return_complex": True}]
_EAGER: dict[str, Any] = {"modes": ["eager"], "largest": 1025}  # they take the len() of a window

op(
    "signal.frame",
    frame,
    lambda b=2, n=9, *, axis=-1: call(tensor(n + 4, b) if axis == 0 else tensor(b, n + 4), 4, hop_length=3),
    attrs={"hop_length": [1, 5], "axis": [0]},
    as_declared=["axis"],
    modes=["eager", "static"],
)
op(
    "signal.overlap_add",
    overlap_add,
    lambda b=2, length=2, frames=4: call(tensor(b, length + 3, frames), hop_length=2),
    attrs=[{"hop_length": 1}, {"hop_length": 3}, {"axis": 0}],
    as_declared=["axis"],
)
op(
    "signal.stft",
    as_called(stft),
    lambda b=2, n=9, *, win_length=None, _window=True: call(
        tensor(b, n + 8), 8, window=tapered(win_length) if _window else None
    ),
    attrs=[*_STFT, {"_window": False}],
    dtypes=WIDE,
    kernel="fft_r2c",
    grad=False,
    **_EAGER,
)
op(
    "signal.istft",
    as_called(istft),
    lambda b=2, n=4, *, onesided=True: (tensor(b, 5 if onesided else 8, n + 2), 8),
    attrs=_ISTFT,
    dtypes=COMPLEX,
    kernel=["fft_c2r", "fft_c2c"],
    **_EAGER,
)
in_parts(
    "signal.stft",
    stft,
    analysed,
    attrs=[*_STFT, {"_window": False}, {"_complex": True}],
    kernel=["fft_r2c", "fft_c2c"],
    **_EAGER,
)
in_parts(
    "signal.istft", istft, synthesised, attrs=[*_ISTFT, {"_window": False}], kernel=["fft_c2r", "fft_c2c"], **_EAGER
)
op(
    "Tensor.stft",
    as_called(stft),
    lambda b=2, n=9: call(dense(b + 1, n + 8), 8, window=tensor(8, domain=drawn(lambda *_: np.hamming(8)))),
    attrs={"hop_length": [3], "center": [False], "normalized": [True]},
    dtypes=["float32", "float64"],
    kernel="fft_r2c",
    modes=["eager"],  # it takes the len() of its window
    grad=False,
    largest=1025,
)
op(
    "Tensor.istft",
    as_called(istft),
    lambda n=4: call(dense(8, n + 2), 8, onesided=False, return_complex=True),
    attrs={"hop_length": [3]},
    dtypes=COMPLEX,
    kernel="fft_c2c",
    largest=1025,
)

INCOMPLETE: dict[str, Any] = {
    "inputs": lambda *shape: (
        tensor(*shape, domain=between(0.25, 8), grad=False),
        tensor(*shape, domain=between(0, 12)),
    ),
    "dtypes": ["float32", "float64"],
    "kernel": "gammaincc",
}
op("gammaincc", lambda x, y: special.gammaincc(x, y), **INCOMPLETE)
op("gammainc", lambda x, y: 1 - special.gammaincc(x, y), **INCOMPLETE)
