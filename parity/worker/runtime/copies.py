"""Probes of the eight entries that copy."""

from __future__ import annotations

import ctypes
import itertools
from typing import Any, Iterator, Sequence

import numpy as np
import paddle
from paddle.device import stream_guard

from parity.protocol.ops import POISON
from parity.protocol.runtime import Probed
from parity.worker.runtime.delivery import Delivery, hold_up, telling_size
from parity.worker.runtime.probing import (
    HOST,
    calling,
    difference,
    host_places,
    pattern,
    place_of,
    poison,
    put,
    read,
    view,
)
from parity.worker.runtime.streams import finish, settle, side_stream

_GUARD = 64  # bytes after a destination
_OFFSETS = ((1, 0), (0, 3), (13, 7), (256, 48))  # of the source and of the destination
_WITH_OFFSETS = (1, 33, 4099)  # sizes
_IN_ORDER = (8, 4099, 1 << 20)  # bytes; a plug-in may treat small and large copies in ways of their own
_MOST_AT_ONCE = 100  # copies


def sizes(entry: str, counts: list[int], others: list[int]) -> Iterator[Probed]:
    """Copies of so many bytes, and copies between views that begin at offsets."""
    for route, (origin, destination) in _routes(entry, others).items():
        plain = ((count, 0, 0) for count in counts)
        for count, start, end in (*plain, *((count, *pair) for count in _WITH_OFFSETS for pair in _OFFSETS)):
            name = "/".join(filter(None, [route, f"bytes={count}", f"offsets={start},{end}" * bool(start or end)]))
            yield _copied(name, entry, origin, destination, count, start, end)


def _routes(entry: str, others: list[int]) -> dict[str, tuple[Any, Any]]:
    own = place_of()
    if entry.endswith("p2p"):
        outward = {f"to={card}": (own, place_of(card)) for card in others}
        return {**outward, **{f"from={card}": (place_of(card), own) for card in others}}
    if entry.endswith("d2d"):
        return {"": (own, own)}
    return {name: (host, own) if entry.endswith("h2d") else (own, host) for name, host in host_places().items()}


def _copied(name: str, entry: str, origin: Any, destination: Any, count: int, start: int, end: int) -> Probed:
    values, want = pattern(start + count), poison(end + count + _GUARD)
    source, target = put(values, origin), put(want, destination)
    if count:
        source_view, target_view = view(source, start, start + count), view(target, end, end + count)
    else:  # Paddle makes no view of nothing.
        source_view, target_view = source, put(values, destination)
    with calling(entry):
        target_view.copy_(source_view, not entry.startswith("async"))
    if entry.startswith("async"):
        settle(*(place for place in (origin, destination) if _is_card(place)))
    was_unfinished = (
        count > _IN_ORDER[-1] and entry == "memory_copy_d2d" and _byte_at(target, end + count - 1) == POISON
    )
    want[end : end + count] = values[start:]
    if not (wrong := difference(read(target), want)):
        return (
            Probed(name, 0, "the copy was still at work after it had returned")
            if was_unfinished
            else Probed(name, count)
        )
    if entry == "memory_copy_h2d":
        return Probed(name, count, wrong, _writer_or_reader(target, want))
    if entry == "memory_copy_d2h" and difference(read(source), values):
        return Probed(name, count, wrong, _writer_or_reader(source, values))
    return Probed(name, count, wrong)


def _byte_at(tensor: Any, index: int) -> int:
    """To read a view Paddle reads all of its memory, which gives a large copy the time to finish."""
    byte = view(tensor, index, index + 1)._copy_to(tensor.place, False)
    settle()
    return read(byte)[0]


def _is_card(place: Any) -> bool:
    return not any(type(place) is type(host) for host in host_places().values())


def _writer_or_reader(tensor: Any, want: np.ndarray) -> str:
    """The entry to blame for bytes that went to the device and came back wrong. Other ways of reading them tell."""
    at = int(np.argmax(read(tensor)[: len(want)] != want))
    with calling("async_memory_copy_d2h"):
        in_stream = tensor._copy_to(HOST, False)
    settle()
    if want[at] in (in_stream.numpy()[at], read(view(tensor, at, at + 1))[0]):
        return "memory_copy_d2h"
    # Where both ways share one function, only bytes that a kernel wrote can show whether it reads at all.
    return "memory_copy_h2d" if np.all(read(paddle.full([16], 7.0)) == 7) else "memory_copy_d2h"


def order(entry: str, others: Sequence[int] = ()) -> Iterator[Probed]:
    """An asynchronous copy takes its turn in the stream that it is given. Between cards, that is the destination's."""
    origin, destination = (place_of(others[0]), place_of()) if others else _routes(entry, [])[""]
    scenarios = (_after_a_write, _in_another_stream, _after_its_source, _source_changed, _source_freed, _many_at_once)
    telling_size()
    for size, scenario in itertools.product(_IN_ORDER, scenarios[: 1 if others else None]):
        values = pattern(size)
        got = scenario(entry, [put(values, origin)], put(poison(size), destination), values)
        settle()
        name = scenario.__name__.strip("_").replace("_", "-")
        yield Probed(f"{name}/bytes={size}", size, difference(got, values))


def after_other_streams(entry: str) -> Iterator[Probed]:
    delivery = Delivery()
    delivery.send()
    why = "it does not wait for the card's other streams; Paddle relies on that when it splits a collective's result"
    yield Probed("after-other-streams", wrong=delivery.missing(blocking=True) and why)


def read_at_once(entry: str) -> Iterator[Probed]:
    values = pattern(_IN_ORDER[1])
    source, target = put(values, place_of()), put(poison(len(values)), HOST)
    hold_up()
    with calling(entry):
        target.copy_(source, False)
    is_early = difference(read(target), values)
    settle()
    why = "it returns before it has written pageable memory, which CUDA never does; Paddle's Tensor.to relies on that"
    yield Probed("read-at-once", wrong=is_early and why)


def _in_another_stream(entry: str, sources: list, target: Any, values: np.ndarray) -> np.ndarray:
    """The usual stream is kept busy, so that a copy which went there by mistake would come too late."""
    stream, reader, source = side_stream(), side_stream(), put(poison(len(values)), place_of())
    hold_up()
    with stream_guard(stream):
        if entry.endswith("d2h"):  # It may have finished when it returns, so only a stale source can tell.
            hold_up()
            source.copy_(sources[0], False)
        with calling(entry):
            target.copy_(source if entry.endswith("d2h") else sources[0], False)
    finish(stream)
    with stream_guard(reader):
        return read(target)


def _after_its_source(entry: str, sources: list, target: Any, values: np.ndarray) -> np.ndarray:
    source = sources[0]
    if not entry.endswith("h2d"):
        # The source is written by a copy of another size, which may take another way through the plug-in.
        padded = np.concatenate([values, pattern(_IN_ORDER[1])])
        origin, whole = put(padded, place_of()), put(poison(len(padded)), place_of())
        source = view(whole, 0, len(values))
        hold_up()
        whole.copy_(origin, False)
    return _copy_and_read(entry, source, target)


def _after_a_write(entry: str, sources: list, target: Any, values: np.ndarray) -> np.ndarray:
    earlier = put(pattern(len(values)), place_of())
    hold_up()
    target.copy_(earlier, False)
    return _copy_and_read(entry, sources[0], target)


def _source_changed(entry: str, sources: list, target: Any, values: np.ndarray) -> np.ndarray:
    """Paddle's kernels reuse pageable memory at once. A second copy may also take the first one's staging memory."""
    source, other = sources[0], put(pattern(len(values)), place_of())
    hold_up()
    with calling(entry):
        target.copy_(source, False)
        if entry.endswith("h2d"):
            ctypes.memset(source.data_ptr(), 0, len(values))
            other.copy_(source, False)
        else:
            source.copy_(other, False)
    settle()
    return read(target)


def _source_freed(entry: str, sources: list, target: Any, values: np.ndarray) -> np.ndarray:
    other = put(pattern(len(values)), sources[0].place)
    hold_up()
    with calling(entry):
        target.copy_(sources.pop(), False)
    successors = [other._copy_to(other.place, False) for _ in range(4)]  # One of them gets the freed memory.
    settle()
    del successors
    return read(target)


def _many_at_once(entry: str, sources: list, target: Any, values: np.ndarray) -> np.ndarray:
    """A queue, or a ring of staging memory, may have only so many places.

    The parts are neighbours in the target but not in their sources, so they cannot be joined into one copy.
    """
    bounds = np.unique(np.linspace(0, len(values), _MOST_AT_ONCE + 1, dtype=int)).tolist()
    parts = [(view(target, a, b), put(values[a:b], sources[0].place)) for a, b in zip(bounds, bounds[1:])]
    hold_up()
    with calling(entry):
        for part, source in parts:
            part.copy_(source, False)
    settle()
    return read(target)


def _copy_and_read(entry: str, source: Any, target: Any) -> np.ndarray:
    with calling(entry):
        target.copy_(source, False)
    settle()
    return read(target)
