"""Programs whose choices Hypothesis makes. It favours what repeats and what lies at a limit, as chance does not."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from random import Random
from typing import TypeVar

import hypothesis
from hypothesis import strategies

from parity.checks.seeding import only_the_seed

Drawn = TypeVar("Drawn")
_ROUND = 40  # programs; the next round keeps away from what this one has found
_SETTINGS = hypothesis.settings(
    max_examples=_ROUND,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)


def searched(draw: Callable[[Random], Drawn], seed: str) -> Iterator[Drawn]:
    for number in itertools.count():
        yield from _round(draw, f"{seed} {number}")


@only_the_seed()
def _round(draw: Callable[[Random], Drawn], seed: str) -> list[Drawn]:
    drawn: list[Drawn] = []

    @hypothesis.seed(seed)
    @_SETTINGS
    @hypothesis.given(strategies.randoms())
    def collect(random: Random) -> None:
        drawn.append(draw(random))

    collect()
    return drawn
