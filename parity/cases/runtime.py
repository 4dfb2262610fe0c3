"""The probes of a device's runtime. Each is of one entry of Paddle's `device_ext.h`, and comes after those it uses."""

from __future__ import annotations

from dataclasses import dataclass

ALLOCATE = "device_memory_allocate"
# Every check puts its inputs on the device, and reads its results.
TRANSFERS = (ALLOCATE, "memory_copy_h2d", "memory_copy_d2h")
ASYNC_COPIES = ("async_memory_copy_d2d", "async_memory_copy_h2d", "async_memory_copy_d2h")
EVENTS = ("record_event", "stream_wait_event", "synchronize_event", "destroy_event", "create_event", "query_event")
_STALLING = (*TRANSFERS, "memory_copy_d2d", "async_memory_copy_d2d")

SMALL = (1 << 20) + 1  # bytes; copies up to this size take no time
_SIZES = (0, 1, 2, 3, *(2**power + step for power in (4, 5, 8, 12, 16, 20) for step in (-1, 0, 1)))
_LARGE_SIZES = (1 << 24, (1 << 26) + 4097)  # A copy in chunks may lose the last one, be that whole or not.
_AT_FULL = ((1 << 26) - 1, 1 << 26, (1 << 28) + 1)


@dataclass(frozen=True)
class Probe:
    entry: str
    variant: str
    function: str  # under `parity.worker.runtime`
    uses: tuple[str, ...] = ()  # the entries whose faults would fail it too
    between_cards: bool = False


def copy_sizes(level: str) -> list[int]:
    return sorted((*_SIZES, *_LARGE_SIZES, *(_AT_FULL if level == "full" else ())))


def _copy(entry: str) -> Probe:
    """Where an asynchronous entry is null, Paddle calls the blocking one."""
    uses = dict.fromkeys([*TRANSFERS, "synchronize_stream", entry.removeprefix("async_")])
    return Probe(entry, "sizes", "copies:sizes", (ALLOCATE,) if entry in TRANSFERS else tuple(uses), "p2p" in entry)


def _waits(entry: str, *uses: str) -> Probe:
    return Probe(entry, "order", "order:waits", (*_STALLING, *uses))


PROBES = (
    Probe(ALLOCATE, "overlap", "allocation:live_blocks"),
    *map(_copy, ("memory_copy_h2d", "memory_copy_d2h", "memory_copy_d2d", *ASYNC_COPIES)),
    *(Probe(entry, "order", "copies:order", (*_STALLING, entry)) for entry in ASYNC_COPIES),
    _waits("synchronize_stream"),
    _waits("synchronize_device"),
    _waits("query_stream"),
    _waits("destroy_stream", "synchronize_device"),
    _waits("record_event"),
    _waits("synchronize_event", "record_event"),
    _waits("stream_wait_event", "record_event"),
    Probe("record_event", "chain", "order:chained", (*_STALLING, "record_event", "stream_wait_event")),
    _waits("destroy_event", "record_event", "stream_wait_event"),
    _waits("create_event", "record_event", "stream_wait_event", "destroy_event"),
    _waits("query_event", "record_event", "destroy_event"),
    Probe("set_device", "threads", "cards:second_thread", (*TRANSFERS, "memory_copy_d2d")),
    Probe(
        "synchronize_device", "threads", "order:from_second_thread", (*_STALLING, "synchronize_device", "set_device")
    ),
    Probe("set_device", "cards", "cards:between_cards", between_cards=True),
    *map(_copy, ("memory_copy_p2p", "async_memory_copy_p2p")),
    Probe("async_memory_copy_p2p", "order", "copies:order", (*_STALLING, "async_memory_copy_p2p"), between_cards=True),
    Probe("uniform", "seeds", "cards:seeds", (*TRANSFERS, "set_device"), between_cards=True),
    Probe("device_memory_deallocate", "reuse", "allocation:freed_blocks"),
    Probe(ALLOCATE, "full", "allocation:when_full"),
)
# A plug-in may do otherwise, so these are no checks. But Paddle then splits a collective's result into a list
# too early, or loads a distributed checkpoint wrongly.
OTHER_STREAMS = Probe("memory_copy_d2d", "streams", "copies:after_other_streams")
PAGEABLE = Probe("async_memory_copy_d2h", "pageable", "copies:read_at_once")
