"""Probes of the entries that wait, ask, and record events."""

from __future__ import annotations

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator

import paddle
from paddle.device import stream_guard

from parity.protocol.runtime import Probed
from parity.worker import device
from parity.worker.runtime.delivery import Delivery, hold_up, telling_size
from parity.worker.runtime.probing import calling, pattern, place_of, put
from parity.worker.runtime.streams import settle, side_stream

_ROUNDS = 6
_ATTEMPTS = 3  # The host may be held up itself, for long enough to hide a missing wait once.
_PATIENCE = 30  # seconds
_NEVER_EARLY = "the device finished its work before it could be read too early, so a missing wait could not be seen"
_MANY_EVENTS = (200, 256)  # In a ring of events whose length divides one of these, the first comes round again.

Scenario = Callable[[Delivery], str]  # It returns what went wrong.
Wait = Callable[[Delivery, Any], str]  # a way to make the reader wait for an event, which may return a complaint
History = Callable[[Delivery, Wait], Any]  # It sends the delivery, and returns an event that was recorded behind it.


def waits(entry: str) -> Iterator[Probed]:
    return _probed(*_SCENARIOS[entry])


def chained(entry: str) -> Iterator[Probed]:
    return _probed(_recorded_behind_a_wait)


def from_second_thread(entry: str) -> Iterator[Probed]:
    return _probed(_device_synchronized_by_another_thread)


def _probed(*scenarios: Scenario) -> Iterator[Probed]:
    blind = "" if telling_size() else _NEVER_EARLY
    for scenario in scenarios:
        wrong = next(filter(None, (scenario(Delivery()) for _ in range(_ATTEMPTS))), "")
        yield Probed(scenario.__name__.strip("_").replace("_", "-"), wrong=wrong, blind=blind)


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


def _another_stream_used_last(delivery: Delivery) -> str:
    target, source = (put(pattern(8), place_of()) for _ in range(2))
    delivery.send()
    target.copy_(source, False)
    with calling("synchronize_device"):
        paddle.device.synchronize()
    return delivery.missing()


def _device_synchronized_by_another_thread(delivery: Delivery) -> str:
    def synchronize() -> None:
        paddle.set_device(device.current().device)
        with calling("synchronize_device"):
            paddle.device.synchronize()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(synchronize).result()  # The thread is running before the work begins.
        delivery.send()
        pool.submit(synchronize).result()
    return delivery.missing()


def _freed_while_at_work(delivery: Delivery) -> str:
    streams = [side_stream()]
    delivery.send(streams[0])
    with calling("destroy_stream"):
        streams.clear()
    settle()
    return delivery.missing() and "the work that it still had was lost"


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


def _by_the_host(delivery: Delivery, event: Any) -> str:
    with calling("synchronize_event"):
        event.synchronize()
    return ""


def _by_the_reader(delivery: Delivery, event: Any) -> str:
    with calling("stream_wait_event"):
        delivery.reader.wait_event(event)
    return ""


def _by_polling(delivery: Delivery, event: Any) -> str:
    return _poll("query_event", event)


def _in_both_ways(delivery: Delivery, event: Any) -> str:
    """If neither way works, the event itself is at fault."""
    return _by_the_reader(delivery, event) or _by_the_host(delivery, event)


def _recorded_once(delivery: Delivery, wait: Wait) -> Any:
    delivery.send()
    return delivery.record()


def _recorded_again_after_it_was_awaited(delivery: Delivery, wait: Wait) -> Any:
    wait(delivery, event := delivery.record())
    delivery.send()
    return delivery.record(event)


def _recorded_again_while_pending(delivery: Delivery, wait: Wait) -> Any:
    with stream_guard(delivery.writer):
        hold_up()
    event = delivery.record()
    delivery.send()
    return delivery.record(event)


def _recorded_in_two_streams(delivery: Delivery, wait: Wait) -> Any:
    event = delivery.record(stream=delivery.reader)
    delivery.send()
    return delivery.record(event)


def _made_after_others_were_freed(delivery: Delivery, wait: Wait) -> Any:
    """A plug-in may hand out an old event again, with what it knew of its old stream, or of having finished."""
    freed = [delivery.record(stream=delivery.reader) for _ in range(_ROUNDS)]
    for event in freed:
        wait(delivery, event)
    with calling("destroy_event"):
        del freed, event
    return _recorded_once(delivery, wait)


def _after(history: History, wait: Wait) -> Scenario:
    @functools.wraps(history)
    def scenario(delivery: Delivery) -> str:
        event = history(delivery, wait)  # It is kept, since Paddle would wait for it if it were freed.
        return wait(delivery, event) or delivery.missing()

    return scenario


def _after_each_history(wait: Wait) -> list[Scenario]:
    """A plug-in keeps state for an event, and each way of waiting may read another part of it."""
    histories = (
        _recorded_once,
        _recorded_again_after_it_was_awaited,
        _recorded_again_while_pending,
        _recorded_in_two_streams,
        _made_after_others_were_freed,
    )
    return [_after(history, wait) for history in histories]


def _recorded_by_two_threads(delivery: Delivery) -> str:
    def record_many() -> list:
        paddle.set_device(device.current().device)
        return [delivery.reader.record_event() for _ in range(50)]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(record_many).result()
        rival = pool.submit(record_many)
        wrong = _after(_recorded_once, _in_both_ways)(delivery)
        rival.result()
    return wrong


def _recorded_behind_a_wait(delivery: Delivery) -> str:
    """An event comes after all that its stream waits for, though that stream has no work of its own."""
    between = side_stream()
    _kept = _stream_awaits(delivery, between)
    return _in_both_ways(delivery, delivery.record(stream=between)) or delivery.missing()


def _one_of_many(delivery: Delivery) -> str:
    events = [delivery.record(stream=delivery.reader) for _ in range(max(_MANY_EVENTS) + 1)]
    delivery.send()
    delivery.record(events[0])
    for index in _MANY_EVENTS:
        delivery.record(events[index], delivery.reader)
    return _in_both_ways(delivery, events[0]) or delivery.missing()


def _used_after_another_was_freed(delivery: Delivery) -> str:
    delivery.send()
    event, others = delivery.record(), [delivery.record(stream=delivery.reader)]
    with calling("destroy_event"):
        others.clear()
    return _in_both_ways(delivery, event) or delivery.missing()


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


def _stream_awaits(delivery: Delivery, stream: Any) -> Any:
    delivery.send()
    event = delivery.record()
    with calling("stream_wait_event"):
        stream.wait_event(event)
    return event


def _awaited_by_two_streams(delivery: Delivery) -> str:
    first = side_stream()
    event = _stream_awaits(delivery, first)
    return _by_the_reader(delivery, event) or delivery.missing()


def _awaited_between_two_others(delivery: Delivery) -> str:
    idle = side_stream()
    before, after = (delivery.record(stream=idle) for _ in range(2))
    _by_the_reader(delivery, before)
    _kept = _stream_awaits(delivery, delivery.reader)
    return _by_the_reader(delivery, after) or delivery.missing()


def _recorded_again_after_the_wait(delivery: Delivery) -> str:
    _kept = delivery.record(_stream_awaits(delivery, delivery.reader), paddle.device.current_stream())
    return delivery.missing()


def _wait_stream(delivery: Delivery) -> str:
    delivery.send()
    with calling("stream_wait_event"):
        delivery.reader.wait_stream(delivery.writer)
    return delivery.missing()


_SCENARIOS: dict[str, tuple[Scenario, ...]] = {
    "synchronize_stream": (_stream_synchronized, _read_at_once),
    "synchronize_device": (_device_synchronized, _another_stream_used_last),
    "query_stream": (_stream_polled,),
    "record_event": (*_after_each_history(_in_both_ways), _recorded_by_two_threads),
    "create_event": (_one_of_many,),
    "synchronize_event": (*_after_each_history(_by_the_host),),
    "query_event": (*_after_each_history(_by_polling), _asked_without_waiting),
    "stream_wait_event": (
        *_after_each_history(_by_the_reader),
        _awaited_by_two_streams,
        _awaited_between_two_others,
        _recorded_again_after_the_wait,
        _wait_stream,
    ),
    "destroy_stream": (_freed_while_at_work,),
    "destroy_event": (_used_after_another_was_freed,),
}
