"""The device's memory around a call: poison in what is free, guard bytes around the results, and leaks."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
from collections import Counter
from typing import Any, Callable, Iterator

import numpy as np
import paddle
from paddle.base import core

_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: None)
_M_PERTURB = -6  # glibc's option that fills each block as it is allocated, with the complement of the value
_LEAK_CALLS = 20
_DenseTensor = getattr(core, "DenseTensor", None) or core.LoDTensor  # as Paddle 2 calls it
_TELLS_ALLOCATION = hasattr(paddle.Tensor, "_holder_size")
NAN = 0xFF  # such bytes are NaN in each float format, so they show even if a kernel multiplies them by zero
# It makes a whole call, calls its argument just before the step under test, and returns that step's tensors.
Run = Callable[[Callable[[], None]], list]


@contextlib.contextmanager
def poisoned(byte: int, size: int) -> Iterator[None]:
    """Inside it, new memory holds this byte: all of the host's, and the first `size` bytes of the device's."""
    held = _poison_device(byte, size) if size and _on_device() else None
    _mallopt(_M_PERTURB, 0x100 | byte ^ 0xFF)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)
        del held


def _poison_device(byte: int, size: int) -> Any:
    """Leaves the allocator with one large free block. The block that is returned keeps an overrun inside it."""
    empty_cache()
    paddle.to_tensor(np.full(size, byte, np.uint8))
    return block(4096)


def empty_cache() -> None:
    getattr(paddle.device, "empty_cache", paddle.device.cuda.empty_cache)()


def probe(run: Run) -> tuple[str, int]:
    """How a call writes outside its tensors, and the bytes that it leaks. Its last run is in memory that is all NaN."""
    with poisoned(NAN, 1 << 16):
        sizes = [_bytes_of(tensor) for tensor in run(lambda: None)]
    allocated = _statistic("current")
    damage = _between_guards(run, sizes if _on_device() else [])
    return damage, _leaked(run) if _statistic("current") > allocated else 0


def _between_guards(run: Run, sizes: list) -> str:
    with contextlib.ExitStack() as stack:
        guards = []

        def guard() -> None:
            stack.enter_context(poisoned(NAN, (1 << 16) + 8 * sum(size + 512 for size in sizes)))
            guards.append(_Guards(sizes))

        tensors = run(guard)
        return guards.pop().damage(tensors)


def _leaked(run: Run) -> int:
    """A cache stops growing, and a leak does not."""

    def growth() -> int:
        gc.collect()
        before = _statistic("current")
        for _ in range(_LEAK_CALLS):
            run(lambda: None)
        gc.collect()
        return _statistic("current") - before

    return max(growth(), 0) // _LEAK_CALLS if growth() > 0 else 0


class _Guards:
    """For each size, a row of blocks of which every other one is freed. The allocator then puts the results there."""

    def __init__(self, sizes: list) -> None:
        self._guards: list = []
        self._holes: set = set()  # their addresses
        rows = [self._row(size, count) for size, count in Counter(sizes).items() if size]
        # A plug-in may ask for room to overrun, and an older Paddle does not tell where a block ends.
        has_room = not rows or _allocation(block(4096)) > 4096
        rows.clear()
        if has_room or not (_TELLS_ALLOCATION and hasattr(core, "device_memory_stat_reset_peak_value")):
            self._holes.clear()
        else:
            core.device_memory_stat_reset_peak_value("Allocated", _card())

    def _row(self, size: int, count: int) -> list:
        """A block that lies in some older gap has not been poisoned, and tells nothing.

        Nor does a hole that is not closed at both ends, since a larger temporary may reach into it.
        """
        row = [block(size) for _ in range(2 * count + 3)]
        whole = _allocation(row[0])
        guards = [guard for guard in (_extended(block, whole) for block in row[::2]) if _is_poison(guard)]
        starts = {guard.data_ptr() for guard in guards}
        holes = (hole for hole in row[1::2] if {hole._ptr() - whole, hole._ptr() + whole} <= starts)
        self._guards += guards
        self._holes.update(hole._ptr() for hole in holes if _is_poison(_extended(hole, whole)))
        return row

    def damage(self, tensors: list) -> str:
        # A block is rounded up in size. Its end tells too, unless a temporary may have lain there first.
        for tensor in tensors if self._holes and _statistic("peak") <= _statistic("current") else ():
            # Two small tensors may share one hole, so each is read only to the end of its own block.
            whole, size = tensor._holder_size() * (tensor.data_ptr() in self._holes), _bytes_of(tensor)
            # A view of a part lies in a block with other elements after it.
            shares = (other for other in tensors if other.data_ptr() == tensor.data_ptr())
            if whole and tensor.is_contiguous() and all(_bytes_of(other) <= size for other in shares):
                padding = _extended(tensor.get_tensor(), whole // tensor.element_size()).numpy().view(np.uint8)[size:]
                if written := np.count_nonzero(padding != NAN):
                    return f"it wrote {written} bytes past the end of a tensor of {size} bytes"
        for guard in self._guards:
            if not _is_poison(guard):
                places = np.flatnonzero(guard.numpy() != NAN)
                where = "past the end" if places[0] < guard.shape[0] / 2 else "before the start"
                return f"it wrote {len(places)} bytes {where} of a tensor"
        return ""


def block(size: int, place: Any = None) -> Any:
    """Memory that no kernel and no copy has touched."""
    fresh = _DenseTensor()
    fresh._set_dims([size])
    fresh._mutable_data(place or _place(), core.VarDesc.VarType.UINT8)
    return fresh


def _allocation(block: Any) -> int:
    """The bytes that the allocator has set aside for it. An older Paddle tells only those that were asked for."""
    return paddle.Tensor(block)._holder_size() if _TELLS_ALLOCATION else block.shape()[0]


def _extended(block: Any, elements: int) -> Any:
    """A tensor of so many elements, which may be more than the block's own.

    To read a tensor is quick. To read a block, Paddle starts a thread.
    """
    longer = _DenseTensor()
    longer._share_data_with(block)
    longer._set_dims([elements])
    return paddle.Tensor(longer)


def _is_poison(tensor: Any) -> bool:
    return not tensor.numpy().tobytes().strip(bytes([NAN]))


def _bytes_of(tensor: Any) -> int:
    return math.prod(tensor.shape) * tensor.element_size()


def _place() -> Any:
    return paddle.framework._current_expected_place_()


def _on_device() -> bool:
    return not isinstance(_place(), paddle.CPUPlace)


def _card() -> int:
    return _place().get_device_id() if _on_device() else 0


def _statistic(which: str) -> int:
    """The allocated bytes: `current` or `peak`."""
    return getattr(core, f"{'device' if _on_device() else 'host'}_memory_stat_{which}_value")("Allocated", _card())
