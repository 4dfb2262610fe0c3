"""Bytes that one stream delivers late, and that another reads: the means of seeing a wait that does not wait."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from paddle.device import Event, stream_guard

from parity.protocol.ops import POISON
from parity.worker import memory
from parity.worker.runtime.probing import (
    HOST,
    allocate,
    calling,
    card_bytes,
    difference,
    pattern,
    place_of,
    poison,
    put,
    read,
    view,
)
from parity.worker.runtime.streams import finish, settle, side_stream, stall

_END = 4096  # bytes that are read at each end of a delivery
_SMALLEST, _LARGEST = 1 << 16, 1 << 26  # bytes
_CONTROLS = 5
_MARGIN = 4  # a probe's delivery is so many times larger than one that was always read too early
_HOLDING_COPIES = 2


class Delivery:
    """It is one long copy, so that the stream is still at work after it has taken its last task."""

    def __init__(self, size: int = 0) -> None:
        self.writer, self.reader, self._values = side_stream(), side_stream(), pattern(2 * _END)
        self._source, self._target = _buffers(size or _size())
        self._seen = [put(poison(_END), place_of()) for _ in range(2)]
        for buffer, contents in ((self._source, self._values), (self._target, poison(2 * _END))):
            for end, half in zip(_ends(buffer), np.split(contents, 2)):
                on_host = put(half, HOST)
                with calling("memory_copy_h2d"):
                    end.copy_(on_host, True)

    def send(self, stream: Any = None, held_up: bool = True) -> None:
        with stream_guard(stream or self.writer):
            if held_up:
                hold_up()
            self._target.copy_(self._source, False)

    def record(self, event: Any = None, stream: Any = None) -> Any:
        with calling("create_event"):
            event = event or Event()
        with calling("record_event"):
            event.record(stream or self.writer)
        return event

    def missing(self, at_once: bool = False, blocking: bool = False) -> str:
        """What the reader lacks. With `at_once`, the host reads in the current stream instead."""
        if not at_once:
            with stream_guard(self.reader):
                for seen, end in zip(self._seen, _ends(self._target)):
                    seen.copy_(end, blocking)
            finish(self.reader)
        got = np.concatenate([read(end) for end in (_ends(self._target) if at_once else self._seen)])
        finish(self.writer)
        settle()
        is_early = (got == POISON).any()
        return "it was read before the stream had written it" if is_early else difference(got, self._values)


def hold_up() -> None:
    """Give the current stream work that outlasts what the host does next."""
    if telling_size() in (0, _largest()):
        stall()
    if telling_size():
        target, source = _buffers(_size(), purpose="holding")
        with calling("async_memory_copy_d2d"):
            for _ in range(_HOLDING_COPIES):
                target.copy_(source, False)


@functools.lru_cache(maxsize=None)
def telling_size() -> int:
    """The size of a delivery that is read too early each time that nothing waits for it; or 0 if there is none.

    It is found by trying, since it depends on the device's speed and on how the host's threads are scheduled.
    """
    size, largest = _SMALLEST, _largest()
    while size <= largest:
        if all(_is_read_early(Delivery(size)) for _ in range(_CONTROLS)):
            _buffers(_MARGIN * size, purpose="holding")  # Its memory must belong to the usual stream.
            return size
        size *= 4
    # On a fast card, even the largest may need other work ahead of it.
    return largest if all(_is_read_early(Delivery(largest), stalled=True) for _ in range(_CONTROLS)) else 0


def _is_read_early(delivery: Delivery, stalled: bool = False) -> bool:
    if stalled:
        with stream_guard(delivery.writer):
            stall()
    delivery.send(held_up=False)
    return bool(delivery.missing())


@functools.lru_cache(maxsize=None)
def _largest() -> int:
    return min(_LARGEST, card_bytes() // (32 * _MARGIN))


def _size() -> int:
    return _MARGIN * telling_size() or _SMALLEST


@functools.lru_cache(maxsize=2)
def _buffers(size: int, purpose: str = "") -> tuple[Any, Any]:
    with calling("device_memory_deallocate"):
        memory.empty_cache()  # They stay, and must not pin a larger chunk.
    first, second = allocate(size), allocate(size)
    with calling("memory_copy_d2d"):  # The first copies map the pages, and would be slower than later ones.
        first.copy_(second, True)
        second.copy_(first, True)
    return first, second


def _ends(buffer: Any) -> list:
    """The last first, since a copy will most likely write it last."""
    return [view(buffer, buffer.shape[0] - _END, buffer.shape[0]), view(buffer, 0, _END)]
