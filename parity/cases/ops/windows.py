"""The windows of `paddle.audio` that are sums of cosines."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import call, constant, op, tested_dtype

WEIGHTS = {
    "hann": [0.5, 0.5],
    "hamming": [0.54, 0.46],
    "blackman": [0.42, 0.5, 0.08],
    "nuttall": [0.3635819, 0.4891775, 0.1365995, 0.0106411],
}


def cosine_window(window: str, win_length: int, fftbins: bool = True, dtype: str = "float64") -> Any:
    """With `fftbins` it is periodic: the symmetric window of one more point, without the last."""
    if win_length < 2:
        return constant(np.ones(win_length)).astype(dtype)
    angles = constant(np.arange(win_length) * 1.0) * (2 * constant(np.pi) / (win_length - 1 + fftbins)) - np.pi
    first, *others = WEIGHTS[window]
    return sum((weight * np.cos(k * angles) for k, weight in enumerate(others, 1)), constant(first)).astype(dtype)


op(
    "audio.functional.get_window",
    cosine_window,
    lambda n=37, *, _window="hann": call(_window, n, dtype=tested_dtype),
    attrs={"_window": list(WEIGHTS)[1:], "fftbins": [False]},
    name="get_window",
    kernel="cos",
    dtypes=("float32", "float64"),
    composite=True,
    grad=False,
    modes=["eager"],
)
