"""Which backends a pytest run is about, from its options and its `-m` expression."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import pytest

from parity.backends.cpu import REFERENCE
from parity.errors import Unavailable
from parity.plugin import markers
from parity.runner import discovery
from parity.runner.discovery import Discovery
from parity.runner.pool import WorkerPool
from parity.vocabulary import BACKENDS, type_of

_HARDWARE = "the hardware"  # its name where a plug-in will not load, and so cannot give one


def choose(config: pytest.Config, pool: WorkerPool) -> tuple[list[str], Discovery]:
    """Returns the names of the backends on which something must run, and the backends that were discovered."""
    expression = config.option.markexpr
    devices = [discovery.canonical(name) for name in pool.settings.devices]
    types = list(dict.fromkeys(map(type_of, devices)))
    marked = [name for name in markers.named(expression) if name in BACKENDS and name not in types]
    if pool.has_reference:  # it will be needed, and can load while the devices do
        with contextlib.suppress(Unavailable):
            pool.warm(REFERENCE)
    if devices and hasattr(config, "workerinput"):
        discovered = discovery.find(pool, _own_cards(devices, pool.turn[0]))
        return [*types, *marked], Discovery(
            discovered.backends, {type_of(name): why for name, why in discovered.absent.items()}
        )
    if devices:
        return [*devices, *marked], discovery.find(pool, devices)

    def is_selected(name: str) -> bool:
        return markers.may_select(expression, name, BACKENDS)

    discovered = discovery.find(pool, filter(is_selected, ["cpu", "sim", *marked]))
    if not is_selected("any other device"):
        return marked, discovered
    try:
        cards = discovery.hardware(pool)
    except Unavailable as error:
        return [*marked, _HARDWARE], Discovery(discovered.backends, {**discovered.absent, _HARDWARE: str(error)})
    empty = {name: "Paddle can drive it, but sees no card" for name, count in cards.items() if not count}
    more = discovery.find(
        pool, [name for name, count in cards.items() if count and name not in marked and is_selected(name)]
    )
    # A card that is there and will not start must not leave the run green.
    return [*marked, *more.absent], Discovery(
        discovered.backends + more.backends, empty | discovered.absent | more.absent
    )


def _own_cards(devices: Sequence[str], turn: int) -> list[str]:
    """Each of xdist's workers takes one of the named cards of each type, in turn."""
    by_type = {type_of(name): [other for other in devices if type_of(other) == type_of(name)] for name in devices}
    return [cards[turn % len(cards)] for cards in by_type.values()]
