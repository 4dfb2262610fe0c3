"""Starting ranks. Paddle's own launcher numbers them and has the hosts meet; they then run as any other worker."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from parity.backends.base import Backend
from parity.backends.cpu import REFERENCE
from parity.errors import Unsupported
from parity.runner import cards
from parity.runner.pool import START_SECONDS, WorkerPool
from parity.runner.ranks import Ranks
from parity.vocabulary import type_of

_WORKER = "parity.worker.distributed.launch"


def cards_for_ranks(pool: WorkerPool, backend: Backend, count: int) -> list[int]:
    """A card for each of at most so many ranks. They are out of order, so that no rank has its card's number."""
    if backend.shares_card and not pool.settings.named_cards(backend.name):
        return [pool.facts(backend).card] * count
    free = sorted(cards.free_cards(pool, backend)[:count])
    return free[1:] + free[:1]


def start(
    pool: WorkerPool, backend: Backend, on_cards: list[int], across_hosts: bool = False, on_host: bool = False
) -> Ranks:
    """A rank on each of these cards, in one process group. With `on_host`, that is gloo's, whatever the device."""
    settings, launcher = pool.settings, pool.new_worker(REFERENCE)
    hosts, master = (settings.hosts, settings.master) if across_hosts else (1, None)
    if len(on_cards) * hosts < 2:
        raise Unsupported(cards.too_few(pool, backend))
    pool.vacate(backend, own_too=True)
    ranks = Ranks(pool.clock, launcher)
    with contextlib.ExitStack() as on_failure, pool.apart(START_SECONDS):
        on_failure.callback(ranks.close)
        assigned = launcher.call(f"{_WORKER}:assign", count=len(on_cards), hosts=hosts, master=master)
        variables = {int(env["PADDLE_TRAINER_ID"]): env for env in assigned}
        for rank, card in zip(variables, on_cards, strict=True):
            own = replace(backend, device=f"{type_of(backend.device)}:{card}") if backend.has_runtime else backend
            pool.warm(own)
            ranks.workers[rank] = pool.new_worker(own)
            ranks.workers[rank].ready()
        ranks.size = int(assigned[0]["PADDLE_TRAINERS_NUM"])
        ranks.call(f"{_WORKER}:join", lambda rank: {"variables": variables[rank], "on_host": on_host})
        on_failure.pop_all()
    return ranks
