"""What every probe is made of: known bytes, places to keep them, and the name of the entry that is being called."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Iterator

import numpy as np
import paddle

from parity.protocol.log import CALLING
from parity.protocol.ops import POISON
from parity.worker import device, memory

HOST = paddle.CPUPlace()
_ASSUMED_CARD = 8 << 30  # bytes, where Paddle cannot tell
_PERIOD = 65521  # a prime, so that no shift by a power of two leaves the pattern as it is


def place_of(card: int | None = None) -> Any:
    """The place of that card, or else of this worker's own."""
    own = device.current()
    return paddle.device._convert_to_place(own.device if card is None else f"{own.type}:{card}")


def card_bytes() -> int:
    try:
        return paddle.device.get_device_properties(place_of()).total_memory or _ASSUMED_CARD
    except Exception:  # The plug-in has no entry for it, or this Paddle no function.
        return _ASSUMED_CARD


def host_places() -> dict[str, Any]:
    """The sorts of host memory, by name. Paddle gives Python no pinned memory on a plug-in."""
    pinned = {"gpu": "CUDAPinnedPlace", "xpu": "XPUPinnedPlace"}.get(device.current().type, "")
    return {"": HOST, "pinned": getattr(paddle, pinned)()} if hasattr(paddle, pinned) else {"": HOST}


@contextlib.contextmanager
def calling(entry: str) -> Iterator[None]:
    """The log names the entry while the block runs, and still does if it raises, crashes or hangs."""
    os.write(2, f"\n{CALLING}{entry}\n".encode())
    yield
    os.write(2, f"\n{CALLING}\n".encode())


@functools.lru_cache(maxsize=None)
def _random_bytes() -> np.ndarray:
    return np.random.default_rng(0).choice(np.delete(np.arange(256, dtype=np.uint8), [0, POISON]), _PERIOD)


_patterns_made = 0


def pattern(size: int) -> np.ndarray:
    """Bytes that are never zero or poison. No two patterns are alike, so stale memory cannot pass for one."""
    global _patterns_made
    _patterns_made += 1
    start = _patterns_made * 7919 % _PERIOD
    period = np.roll(_random_bytes(), -start)[:size]
    return np.tile(period, size // _PERIOD + 1)[:size]


def poison(size: int) -> np.ndarray:
    return np.full(size, POISON, np.uint8)


def allocate(size: int) -> Any:
    with calling("device_memory_allocate"):
        return paddle.Tensor(memory.block(size, place_of()), place_of())


def put(values: np.ndarray, place: Any) -> Any:
    with calling("memory_copy_h2d"):
        return paddle.to_tensor(values, place=place)


def view(tensor: Any, start: int, stop: int) -> Any:
    """A part of the tensor, made by no kernel. `Tensor._slice` would copy it to the current place."""
    return paddle.Tensor(tensor.get_tensor()._slice(start, stop), tensor.place)


def read(tensor: Any) -> np.ndarray:
    """On the device it waits for the current stream alone. On the host it waits for nothing."""
    with calling("memory_copy_d2h"):
        return tensor.numpy()


def difference(got: np.ndarray, want: np.ndarray) -> str:
    """How the bytes differ, in words; empty if they do not."""
    if got.shape != want.shape:
        return f"{got.size} bytes came in place of {want.size}"
    wrong = got != want
    if not wrong.any():
        return ""
    stale = ", and are as they were before" if np.all(got[wrong] == POISON) else ""
    return f"{np.count_nonzero(wrong):,} of {want.size:,} bytes are wrong, from byte {wrong.argmax():,} on{stale}"
