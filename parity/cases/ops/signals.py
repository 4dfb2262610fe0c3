"""The short-time Fourier transform, and the incomplete gamma functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import COMPLEX, between, call, drawn, normwise, op, plain, special, tensor
from parity.cases.ops.linalg_solvers import dense
from parity.judge.tracked import Tracked


def stft(x: Any, n_fft: int, window: Any, hop_length: int = 2, center: bool = True, normalized: bool = False) -> Any:
    x = np.pad(plain(x), [(0, 0), (n_fft // 2 * center,) * 2], "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(x, n_fft, -1)[:, ::hop_length] * plain(window)
    return normwise(Tracked(np.fft.rfft(frames, norm="ortho" if normalized else None).swapaxes(-1, -2)))


def istft(x: Any, n_fft: int, hop_length: int = 2) -> Any:
    """Overlapping frames are averaged."""
    frames = np.fft.ifft(plain(x), axis=0).T
    places = np.arange(len(frames))[:, None] * hop_length + np.arange(n_fft)
    total = np.zeros(places.max() + 1, complex)
    np.add.at(total, places, frames)
    return normwise(Tracked((total / np.bincount(places.ravel()))[n_fft // 2 : -(n_fft // 2)]))


op(
    "Tensor.stft",
    stft,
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
    lambda x, n_fft, onesided, return_complex, **more: istft(x, n_fft, **more),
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
