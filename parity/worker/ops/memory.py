"""The device's memory around a call: poison in what is free, guard bytes around the results, and leaks."""

from __future__ import annotations

import contextlib
import ctypes
import gc
from collections import Counter
from typing import Any, Callable, Iterator

import numpy as np
import paddle
from paddle.base import core

_M_PERTURB = -6  # glibc's option that fills each block as it is allocated, with the complement of the value
_LEAK_CALLS = 20
NAN = 0xFF  # such bytes are NaN in each float format, so they show even if a kernel multiplies them by zero
# It makes a whole call, calls its argument just before the step under test, and returns that step's tensors.
Run = Callable[[Callable[[], None]], list]


@contextlib.contextmanager
def poisoned(byte: int, size: int) -> Iterator[None]:
    """Inside it, new memory holds this byte: all of the host's, and the first `size` bytes of the device's."""
    held = _poison_device(byte, size) if _on_device() else None
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: None)
    mallopt(_M_PERTURB, 0x100 | byte ^ 0xFF)
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)
        del held


def _poison_device(byte: int, size: int) -> Any:
    """Leaves the allocator with one large free block. The block that is returned keeps an overrun inside it."""
    getattr(paddle.device, "empty_cache", paddle.device.cuda.empty_cache)()
    paddle.to_tensor(np.full(size, byte, np.uint8))
    return _block(4096)


def probe(run: Run) -> tuple[str, int]:
    """How a call writes outside its tensors, and the bytes that it leaks. Its last run is in memory that is all NaN."""
    with poisoned(NAN, 1 << 16):
        sizes = [_bytes_of(tensor) for tensor in run(lambda: None)]
    leaked = _leaked(run)
    with contextlib.ExitStack() as stack:
        guards = []

        def guard() -> None:
            stack.enter_context(poisoned(NAN, (1 << 16) + 12 * sum(size + 512 for size in sizes)))
            guards.append(_Guards(sizes if _on_device() else []))

        tensors = run(guard)
        return guards[0].damage(tensors), leaked


def _leaked(run: Run) -> int:
    """A cache stops growing, and a leak does not."""

    def growth(calls: int) -> int:
        before = _statistic("current")
        for _ in range(calls):
            run(lambda: None)
        if _statistic("current") > before:
            gc.collect()
        return _statistic("current") - before

    grows = growth(1) > 0 and growth(_LEAK_CALLS) > 0
    return max(growth(_LEAK_CALLS), 0) // _LEAK_CALLS if grows else 0


class _Guards:
    """For each size, a row of blocks of which every other one is freed. The allocator then puts the results there."""

    def __init__(self, sizes: list) -> None:
        rows = [[_block(size) for _ in range(2 * count + 5)] for size, count in Counter(sizes).items() if size]
        self._guards = {block._ptr(): (block, _contents(block)) for row in rows for block in row[::2]}
        self._holes = {block._ptr(): _contents(block) for row in rows for block in row[1::2]}
        self._may_pad = bool(rows) and len(_contents(_block(4096))) > 4096  # a plug-in may ask for room to overrun
        del rows
        self._has_peak = bool(self._guards) and hasattr(core, "device_memory_stat_reset_peak_value")
        if self._has_peak:
            core.device_memory_stat_reset_peak_value("Allocated", _card())

    def damage(self, tensors: list) -> str:
        # A block is rounded up in size. Its end tells too, unless a temporary may have lain there first.
        reads_padding = self._has_peak and not self._may_pad and _statistic("peak") <= _statistic("current")
        for tensor in tensors if reads_padding else ():
            before, size = self._holes.get(tensor.data_ptr()), _bytes_of(tensor)
            # A view of a part lies in a block with other elements after it.
            is_whole = all(_bytes_of(other) <= size for other in tensors if other.data_ptr() == tensor.data_ptr())
            if before is None or not is_whole:
                continue
            if changed := np.count_nonzero(_contents(tensor.get_tensor())[size:] != before[size:]):
                return f"it wrote {changed} bytes past the end of a tensor of {size} bytes"
        for block, before in self._guards.values():
            places = np.flatnonzero(_contents(block) != before)
            if len(places):
                where = "past the end" if places[0] < len(before) / 2 else "before the start"
                return f"it wrote {len(places)} bytes {where} of a tensor"
        return ""


def _block(size: int) -> Any:
    """Memory that no kernel and no copy has touched."""
    block = core.DenseTensor() if hasattr(core, "DenseTensor") else core.LoDTensor()
    block._set_dims([size])
    block._mutable_data(_place(), core.VarDesc.VarType.UINT8)
    return block


def _contents(block: Any) -> np.ndarray:
    """The bytes of the whole allocation, past the tensor's own."""
    whole = paddle.Tensor()
    whole.get_tensor()._share_data_with(block)
    whole.get_tensor()._set_dims([whole._holder_size() // whole.element_size()])
    return np.array(whole.get_tensor()).view(np.uint8)


def _bytes_of(tensor: Any) -> int:
    return int(np.prod(tensor.shape)) * tensor.element_size()


def _place() -> Any:
    return paddle.framework._current_expected_place_()


def _on_device() -> bool:
    return not isinstance(_place(), paddle.CPUPlace)


def _card() -> int:
    return _place().get_device_id() if _on_device() else 0


def _statistic(which: str) -> int:
    """The allocated bytes: `current` or `peak`."""
    return getattr(core, f"{'device' if _on_device() else 'host'}_memory_stat_{which}_value")("Allocated", _card())
