"""Which of a device's cards a run may use."""

from __future__ import annotations

from dataclasses import replace

from parity.backends.base import Backend
from parity.runner.pool import WorkerPool
from parity.vocabulary import type_of


def visible_cards(pool: WorkerPool, backend: Backend) -> list[int]:
    return pool.settings.named_cards(backend.name) or list(range(pool.facts(backend).cards))


def free_cards(pool: WorkerPool, backend: Backend) -> list[int]:
    """The visible cards that no other worker of xdist holds. The backend's own comes first, if it is among them."""
    own, cards, (index, workers) = pool.facts(backend).card, visible_cards(pool, backend), pool.turn
    if named := pool.settings.named_cards(backend.name):
        held = {named[other % len(named)] for other in range(workers) if other != index}
        cards = _share([card for card in cards if card not in held | {own}], pool) + [own] * (
            own in named and own not in held
        )
    elif workers > 1 and not backend.simulated:  # They all compute on the same card. Each sim has cards of its own.
        cards = _share([card for card in cards if card != own], pool)
    return sorted(cards, key=lambda card: card != own)


def other_free_cards(pool: WorkerPool, backend: Backend) -> list[int]:
    return [card for card in free_cards(pool, backend) if card != pool.facts(backend).card]


def _share(spare: list[int], pool: WorkerPool) -> list[int]:
    index, workers = pool.turn
    return spare[index::workers]


def further_cards(pool: WorkerPool, backend: Backend) -> list[Backend]:
    """The backend on each card that would otherwise be left out. Under xdist, each named one has only some checks."""
    if not backend.has_runtime:
        return []
    if named := pool.settings.named_cards(backend.name):
        return [on_card(backend, card) for card in named if len(named) > 1 and pool.turn[1] > 1]
    return [on_card(backend, card) for card in visible_cards(pool, backend) if card != pool.facts(backend).card]


def on_card(backend: Backend, card: int) -> Backend:
    return replace(backend, device=f"{type_of(backend.device)}:{card}", one_of_several=True, is_visited=True)


def too_few(pool: WorkerPool, backend: Backend) -> str:
    """Why a check that needs two cards cannot run."""
    if len(visible_cards(pool, backend)) > 1:
        return "it needs two cards that no other worker of xdist holds; run it without -n"
    return f"it needs two cards, and only one is {'named' if pool.settings.named_cards(backend.name) else 'visible'}"
