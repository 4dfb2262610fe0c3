"""Probes of the entries that wait, ask, and record events."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator

import paddle
from paddle.device import Event, stream_guard

from parity.protocol.ops import POISON
from parity.protocol.runtime import Probed
from parity.worker import device
from parity.worker.runtime.probing import calling, difference, pattern, place_of, poison, put, read
from parity.worker.runtime.streams import finish, settle, side_stream, stall

_BYTES = 4099
_ROUNDS = 6
_PATIENCE = 30  # seconds
_NEVER_EARLY = "the device finished its work before it could be read too early, so a missing wait could not be seen"


class Delivery:
    """Bytes that one stream delivers after a stall, and that another reads."""

    def __init__(self) -> None:
        self.writer, self.reader, self._values = side_stream(), side_stream(), pattern(_BYTES)
        self._source, self._target, self._seen = (
            put(array, place_of()) for array in (self._values, *[poison(_BYTES)] * 2)
        )

    def send(self, stream: Any = None) -> None:
        with stream_guard(stream or self.writer):
            stall()
            self._target.copy_(self._source, False)

    def record(self, event: Any = None, stream: Any = None) -> Any:
        with calling("create_event"):
            event = event or Event()
        with calling("record_event"):
            event.record(stream or self.writer)
        return event

    def missing(self, at_once: bool = False) -> str:
        """What the reader lacks. With `at_once`, the host reads in the current stream instead."""
        if not at_once:
            with stream_guard(self.reader):
                self._seen.copy_(self._target, False)
            finish(self.reader)
        got = read(self._target if at_once else self._seen)
        finish(self.writer)
        settle()
        return (
            "it was read before the stream had written it" if (got == POISON).any() else difference(got, self._values)
        )


Scenario = Callable[[Delivery], str]  # It returns what went wrong.


def waits(entry: str) -> Iterator[Probed]:
    blind = "" if any(_with_no_wait(Delivery()) for _ in range(_ROUNDS)) else _NEVER_EARLY
    for scenario in _SCENARIOS[entry]:
        yield Probed(scenario.__name__.strip("_").replace("_", "-"), wrong=scenario(Delivery()), blind=blind)


def _with_no_wait(delivery: Delivery) -> str:
    delivery.send()
    return delivery.missing()


def _stream_synchronized(delivery: Delivery) -> str:
    delivery.send()
    with calling("synchronize_stream"):
        delivery.writer.synchronize()
    return delivery.missing()


def _read_at_once(delivery: Delivery) -> str:
    delivery.send(paddle.device.current_stream())
    return delivery.missing(at_once=True)


def _device_synchronized(delivery: Delivery) -> str:
    delivery.send()
    with calling("synchronize_device"):
        paddle.device.synchronize()
    return delivery.missing()


def _stream_polled(delivery: Delivery) -> str:
    delivery.send()
    return _poll("query_stream", delivery.writer) or delivery.missing()


def _poll(entry: str, stream_or_event: Any) -> str:
    deadline = time.monotonic() + _PATIENCE
    with calling(entry):
        while not stream_or_event.query():
            if time.monotonic() > deadline:
                return f"it still said that the work was unfinished after {_PATIENCE} s"
    return ""


def _awaited_in_both_ways(delivery: Delivery, event: Any) -> str:
    """If neither way works, the record is at fault."""
    with calling("stream_wait_event"):
        delivery.reader.wait_event(event)
    with calling("synchronize_event"):
        event.synchronize()
    return delivery.missing()


def _recorded_once(delivery: Delivery) -> str:
    delivery.send()
    return _awaited_in_both_ways(delivery, delivery.record())


def _recorded_twice(delivery: Delivery) -> str:
    event = delivery.record()
    delivery.send()
    return _awaited_in_both_ways(delivery, delivery.record(event))


def _recorded_in_two_streams(delivery: Delivery) -> str:
    event = delivery.record(stream=delivery.reader)
    delivery.send()
    return _awaited_in_both_ways(delivery, delivery.record(event))


def _made_after_others_were_freed(delivery: Delivery) -> str:
    """A plug-in may hand out an old event again, with what it knew of its old stream."""
    freed = [delivery.record(stream=delivery.reader) for _ in range(_ROUNDS)]
    with calling("destroy_event"):
        freed.clear()
    return _recorded_once(delivery)


def _recorded_by_two_threads(delivery: Delivery) -> str:
    def record_many() -> list:
        paddle.set_device(device.current().device)
        return [delivery.reader.record_event() for _ in range(50)]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(record_many).result()
        rival = pool.submit(record_many)
        wrong = _recorded_once(delivery)
        rival.result()
    return wrong


def _event_synchronized(delivery: Delivery) -> str:
    delivery.send()
    event = delivery.record()
    with calling("synchronize_event"):
        event.synchronize()
    return delivery.missing()


def _event_polled(delivery: Delivery) -> str:
    delivery.send()
    return _poll("query_event", delivery.record()) or delivery.missing()


def _asked_without_waiting(delivery: Delivery) -> str:
    """No clock is needed: if the stream is always busy at that moment, and the event never, then asking has waited."""
    for _ in range(_ROUNDS):
        delivery.send()
        event = delivery.record()  # Paddle would wait for it if it were freed.
        with calling("query_stream"):
            is_idle = delivery.writer.query() or delivery.writer.query()
        settle()
        delivery.send()
        event = delivery.record()
        with calling("query_event"):
            is_done = event.query()
        settle()
        if is_idle or not is_done:
            return ""
    return "it never says that work is unfinished, so it waits for it; so does Paddle if the entry is null"


def _stream_awaits(delivery: Delivery) -> Any:
    delivery.send()
    event = delivery.record()
    with calling("stream_wait_event"):
        delivery.reader.wait_event(event)
    return event


def _event_awaited(delivery: Delivery) -> str:
    _kept = _stream_awaits(delivery)
    return delivery.missing()


def _recorded_again_after_the_wait(delivery: Delivery) -> str:
    _kept = delivery.record(_stream_awaits(delivery), paddle.device.current_stream())
    return delivery.missing()


def _used_after_another_was_freed(delivery: Delivery) -> str:
    delivery.send()
    event, others = delivery.record(), [delivery.record(stream=delivery.reader)]
    with calling("destroy_event"):
        others.clear()
    return _awaited_in_both_ways(delivery, event)


def _wait_stream(delivery: Delivery) -> str:
    delivery.send()
    with calling("stream_wait_event"):
        delivery.reader.wait_stream(delivery.writer)
    return delivery.missing()


_SCENARIOS: dict[str, tuple[Scenario, ...]] = {
    "synchronize_stream": (_stream_synchronized, _read_at_once),
    "synchronize_device": (_device_synchronized,),
    "query_stream": (_stream_polled,),
    "record_event": (
        _recorded_once,
        _recorded_twice,
        _recorded_in_two_streams,
        _made_after_others_were_freed,
        _recorded_by_two_threads,
    ),
    "synchronize_event": (_event_synchronized,),
    "query_event": (_event_polled, _asked_without_waiting),
    "stream_wait_event": (_event_awaited, _recorded_again_after_the_wait, _wait_stream),
    "destroy_event": (_used_after_another_was_freed,),
}
