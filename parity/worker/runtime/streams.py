"""Keeping a stream busy, so that work which does not wait its turn shows it, and waiting for one in every way."""

from __future__ import annotations

import functools
import math
import time
from typing import Any, Callable, Sequence

import numpy as np
import paddle

from parity.worker import memory
from parity.worker.runtime.probing import calling, place_of

_STALL_SECONDS = 0.002
_COPY_SECONDS = 0.0002  # A copy must take the device far longer than it takes Python to ask for it.
_LARGEST_COPY = 1 << 28  # bytes
_MOST_COPIES = 32


def stall() -> None:
    """Give the current stream a few milliseconds of work. Copies do, since every device has them."""
    target, source, copy_seconds = _ballast()
    with calling("async_memory_copy_d2d"):
        for _ in range(min(math.ceil(_STALL_SECONDS / copy_seconds), _MOST_COPIES)):
            target.copy_(source, False)


@functools.lru_cache(maxsize=None)
def _ballast() -> tuple[Any, Any, float]:
    """Two buffers on the worker's card, and the time that a copy between them takes."""
    size = 1 << 20
    while True:
        target, source = (paddle.Tensor(memory.block(size, place_of()), place_of()) for _ in range(2))
        for _ in range(2):  # The first copy also maps the pages.
            began = time.perf_counter()
            with calling("async_memory_copy_d2d"):
                target.copy_(source, False)
            settle()
        if (seconds := time.perf_counter() - began) >= _COPY_SECONDS or size >= _LARGEST_COPY:
            return target, source, seconds
        size *= 4


def side_stream() -> Any:
    _ballast()  # Its memory must belong to the usual stream, and measuring it waits for all of them.
    with calling("create_stream"):
        return paddle.device.Stream(place_of())


def finish(stream: Any) -> None:
    """Wait for one stream in two ways, so that one broken way spoils no other entry's probe."""
    event = paddle.device.Event()
    with calling("record_event"):
        event.record(stream)
    with calling("synchronize_event"):
        event.synchronize()
    with calling("synchronize_stream"):
        stream.synchronize()


def settle(*places: Any) -> None:
    """Wait for all the work of these cards, or else of the worker's own, likewise in two ways."""
    for place in places or [place_of()]:
        with calling("synchronize_stream"):
            paddle.device.current_stream(place).synchronize()
        with calling("synchronize_device"):
            paddle.device.synchronize(place)


def deliver_late(tensors: Sequence[Any], arrays: Sequence[np.ndarray], delay: Callable[[], None]) -> list:
    """The tensors hold zeros until the current stream comes to fill them. Keep what is returned until it has."""
    _ballast()
    sources = [paddle.to_tensor(array) for array in arrays]
    clear(tensors, arrays)
    delay()
    for tensor, source in zip(tensors, sources):
        tensor.get_tensor()._copy_from(source.get_tensor(), place_of())
    return sources


def clear(tensors: Sequence[Any], arrays: Sequence[np.ndarray]) -> None:
    """Zeros are a valid index and a valid count. Autograd does not learn of the write."""
    for tensor, array in zip(tensors, arrays):
        tensor.get_tensor().set(np.zeros_like(array), place_of())
