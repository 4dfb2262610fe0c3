"""Probes of `set_device`: in a second thread, and back and forth between cards; and of each card's generator."""

from __future__ import annotations

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Iterator

import paddle
from paddle.base import core

from parity.errors import Unsupported
from parity.protocol.requests import gist
from parity.protocol.runtime import Probed
from parity.worker import device
from parity.worker.runtime.probing import calling, difference, pattern, place_of, read

_ROUNDS = 40


def second_thread(entry: str) -> Iterator[Probed]:
    """A graph's executor and a data loader have threads of their own. The first thread's results are the truth."""
    arrays, place = [pattern(4096 + 64 * round) for round in range(_ROUNDS)], place_of()
    copies: dict[str, Callable] = {
        "memory_copy_h2d": paddle.to_tensor,
        "memory_copy_d2d": lambda tensor: tensor._copy_to(place, True),
        "memory_copy_d2h": lambda tensor: tensor.numpy(),
    }

    def round_trips(threads: int = 0, *in_threads: str) -> list:
        """Only the copies that are named are made in other threads."""
        items = arrays
        for name, copy in copies.items():
            with calling(entry if threads == 1 else name):
                items = _in_threads(threads, copy, items) if name in in_threads else list(map(copy, items))
        return items

    def wrong_in(threads: int, *in_threads: str) -> str:
        return _or_error(lambda: next(filter(None, map(difference, round_trips(threads, *in_threads), alone)), ""))

    alone = round_trips()
    yield Probed("after-the-first", wrong=(in_one_thread := wrong_in(1, *copies)))
    # If one other thread can copy, then it is the copy that two cannot share.
    for name in () if in_one_thread else copies:
        yield Probed(f"two-at-once/{name}", wrong=wrong_in(2, name), entry=name)


def _in_threads(count: int, copy: Callable, items: list) -> list:
    """Each thread takes an equal part, and they begin together."""
    start, share = threading.Barrier(count), len(items) // count

    def copy_part(number: int) -> list:
        start.wait()
        paddle.set_device(device.current().device)
        return [copy(item) for item in items[number * share :][:share]]

    with ThreadPoolExecutor(count) as pool:
        return [copied for part in pool.map(copy_part, range(count)) for copied in part]


def _or_error(attempt: Callable[[], str]) -> str:
    try:
        return attempt()
    except Exception as error:
        return f"what works in the first thread raised {gist(type(error).__name__, str(error))}"


@contextlib.contextmanager
def _back_on_own_card() -> Iterator[int]:
    try:
        yield place_of().get_device_id()
    finally:
        paddle.set_device(device.current().device)


def _turn_to(card: int) -> None:
    """Paddle tells the runtime only with the next call that uses the card."""
    with calling("set_device"):
        paddle.set_device(f"{device.current().type}:{card}")
        paddle.empty([1])


def _current_card() -> int:
    """As the runtime says, and not as Paddle remembers."""
    device_type = device.current().type
    with calling("get_device"):
        if device_type in ("gpu", "xpu"):
            return getattr(core, f"get_{device_type.replace('gpu', 'cuda')}_current_device_id")()
        return core._get_current_custom_device_stream(device_type, -1).place.get_device_id()


def between_cards(entry: str, others: list[int]) -> Iterator[Probed]:
    with _back_on_own_card() as own:
        for other in others:
            for name, card in ((f"to={other}", other), (f"back-from={other}", own)):
                _turn_to(card)
                now = _current_card()
                yield Probed(name, wrong=f"the current card is {now}, not {card}" * (now != card))
            with ThreadPoolExecutor(1) as pool:
                pool.submit(_turn_to, other).result()
            now = _current_card()
            wrong = f"another thread turned to card {other}, and this one is now on card {now}, not {own}"
            yield Probed(f"other-thread={other}", wrong=wrong * (now != own))


def seeds(entry: str, others: list[int]) -> Iterator[Probed]:
    """Each card has a generator of its own, and `paddle.seed` sets them all."""
    if "float32" not in device.kernels().get(entry, ()):
        raise Unsupported(f"the device has no {entry}")

    def draws(*cards: int) -> list[bytes]:
        paddle.seed(7)
        drawn = []
        for card in cards:
            _turn_to(card)
            drawn.append(read(paddle.uniform([64], "float32")).tobytes())
        _turn_to(own)
        return drawn

    with _back_on_own_card() as own:
        if (alone := draws(own, own)) != draws(own, own):
            yield Probed("first-card", blind="the first card's draws do not follow the seed")
            return
        for other in others:
            yield Probed(f"seeded={other}", wrong="the same seed gave other values" * (draws(other) != draws(other)))
            moved = draws(own, other, own)[::2] != alone
            yield Probed(f"apart={other}", wrong=f"a draw on card {other} moved the generator of card {own}" * moved)
