"""Starting a job's processes: one, or a rank for each share of the batch. The judge sees a single run either way."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backends.base import Backend
from parity.calls.answers import is_poisoned
from parity.errors import Unsupported, UsageError
from parity.judge.training.ledger import Ledger, distance
from parity.protocol import Job, RunEnd, RunStart, State, StepRecord, kind_of
from parity.runner.lab import Lab
from parity.runner.process import RemoteError
from parity.runner.worker import Worker
from parity.vocabulary import card_of, type_of

_LOOP = "parity.worker.training.loop:train"


@contextlib.contextmanager
def training(
    lab: Lab, backend: Backend, job: Job, ledger: Ledger, loop: str = _LOOP, reuse: bool = False, **span: Any
) -> Iterator[Iterator[Any]]:
    """The records of `loop`, which takes `span`. Ranks whose states differ are entered in the ledger."""
    count = job.options.get("ranks", 1)
    if count == 1:
        with _process(lab, backend, reuse, reloads=bool(span.get("load"))) as worker:
            yield worker.stream(loop, job=job, **span)
        return
    if job.mode != "eager":
        raise Unsupported("several ranks train only in eager mode")
    if span.get("save"):
        raise Unsupported("several ranks are not resumed from a checkpoint")
    if any(not array.ndim or len(array) % count for batch in job.batches for array in batch):
        raise UsageError(f"every array of a batch must divide evenly among {count} ranks")
    device_type, cards = type_of(backend.device), _cards(lab, backend)
    shared = backend.simulated or len(cards) < count
    ports = _free_ports(count)
    with contextlib.ExitStack() as workers:
        streams = []
        for index in range(count):
            own = backend if shared else replace(backend, device=f"{device_type}:{cards[index]}")
            worker = workers.enter_context(lab.fresh(own))
            batches = [tuple(np.split(array, count)[index] for array in batch) for batch in job.batches]
            options = {**job.options, "rank": {"index": index, "ports": ports, "shares_card": shared}}
            streams.append(worker.stream(loop, job=replace(job, batches=batches, options=options), **span))
        together = enumerate(zip(*streams, strict=True), span["start"] - 1)
        yield (_merged(step, records, ledger) for step, records in together)


def _cards(lab: Lab, backend: Backend) -> list[int]:
    """The cards that were named, since the others may be someone else's. If none was named, all of them."""
    device_type = type_of(backend.device)
    named = [card_of(name) for name in lab.settings.devices if type_of(name).lower() == backend.name]
    if named and all(named):
        return [int(card[1:]) for card in named]
    return list(range(lab.ask(backend, "parity.worker.device:cards").get(device_type, 1)))


@contextlib.contextmanager
def _process(lab: Lab, backend: Backend, reuse: bool, reloads: bool) -> Iterator[Worker]:
    """A kept worker is used again only if a call that worked before an exception still does."""
    if not reuse:
        with lab.fresh(backend) as worker:
            yield worker
        return
    worker = lab.beside(backend) if reloads else lab.worker(backend)
    try:
        yield worker
    except RemoteError:
        worker.canary = lab.worker(backend).canary
        if worker.alive:
            is_poisoned(worker)
        raise


def _merged(step: int, records: tuple[Any, ...], ledger: Ledger) -> RunStart | StepRecord | RunEnd:
    first, *others = records
    if isinstance(first, RunEnd):
        return first
    for rank, record in enumerate(others, 1):
        for key, value in record.state.items():
            error = float(distance(value, first.state[key]).max(initial=0.0))
            if error and kind_of(key) is not State.BUFFER:  # each rank keeps running statistics of its own share
                ledger.wrong(step, key, f"rank {rank} holds another value than rank 0", error)
    if isinstance(first, RunStart):
        return first
    losses = {name: float(np.mean([record.losses[name] for record in records])) for name in first.losses}
    return replace(first, losses=losses)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
