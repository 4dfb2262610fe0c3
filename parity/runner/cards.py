"""Which of a device's cards a run may use."""

from __future__ import annotations

from dataclasses import replace

from parity.backends.base import Backend
from parity.runner.lab import Lab
from parity.vocabulary import type_of


def visible_cards(lab: Lab, backend: Backend) -> list[int]:
    return lab.settings.named_cards(backend.name) or list(range(lab.facts(backend).cards))


def free_cards(lab: Lab, backend: Backend) -> list[int]:
    """The visible cards that no other worker of xdist holds. The backend's own comes first, if it is among them."""
    own, cards, (index, workers) = lab.facts(backend).card, visible_cards(lab, backend), lab.turn
    if named := lab.settings.named_cards(backend.name):
        held = {named[other % len(named)] for other in range(workers) if other != index}
        cards = _share([card for card in cards if card not in held | {own}], lab) + [own] * (
            own in named and own not in held
        )
    elif workers > 1 and not backend.simulated:  # They all compute on the same card. Each sim has cards of its own.
        cards = _share([card for card in cards if card != own], lab)
    return sorted(cards, key=lambda card: card != own)


def _share(spare: list[int], lab: Lab) -> list[int]:
    index, workers = lab.turn
    return spare[index::workers]


def further_cards(lab: Lab, backend: Backend) -> list[Backend]:
    """The backend on each card that would otherwise be left out. Under xdist, each named one has only some checks."""
    if not backend.has_runtime:
        return []
    if named := lab.settings.named_cards(backend.name):
        return [on_card(backend, card) for card in named if len(named) > 1 and lab.turn[1] > 1]
    return [on_card(backend, card) for card in visible_cards(lab, backend) if card != lab.facts(backend).card]


def on_card(backend: Backend, card: int) -> Backend:
    return replace(backend, device=f"{type_of(backend.device)}:{card}", one_of_several=True, is_visited=True)


def too_few(lab: Lab, backend: Backend) -> str:
    """Why a check that needs two cards cannot run."""
    if len(visible_cards(lab, backend)) > 1:
        return "it needs two cards that no other worker of xdist holds; run it without -n"
    return f"it needs two cards, and only one is {'named' if lab.settings.named_cards(backend.name) else 'visible'}"
