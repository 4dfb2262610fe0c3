"""Starting a job's processes: one, or several ranks. The judge sees a single run either way."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backends.base import Backend
from parity.calls.answers import is_poisoned
from parity.errors import Unsupported, UsageError
from parity.judge.training.ledger import Ledger, distance
from parity.protocol.training import Job, RunEnd, RunStart, Shard, State, StepRecord, kind_of
from parity.runner import cards, launch
from parity.runner.pool import WorkerPool
from parity.runner.process import RemoteError
from parity.runner.worker import Worker

_LOOP = "parity.worker.training.loop:train"


@contextlib.contextmanager
def training(
    pool: WorkerPool, backend: Backend, job: Job, ledger: Ledger, loop: str = _LOOP, reuse: bool = False, **span: Any
) -> Iterator[Iterator[Any]]:
    """The records of `loop`, which takes `span`. Ranks whose states differ are entered in the ledger."""
    count, form = job.options.get("ranks", 1), job.options.get("parallel", "data")
    if count == 1 or span.get("load"):  # What several ranks have saved is loaded by one.
        with _process(pool, backend, reuse and count == 1, reloads=bool(span.get("load"))) as worker:
            yield worker.stream(loop, job=replace(job, options={**job.options, "ranks": 1}), **span)
        return
    if job.mode != "eager":
        raise Unsupported("several ranks train only in eager mode")
    if span.get("save") and form == "data":
        raise Unsupported("several ranks are not resumed from a checkpoint")
    shares = count if form in ("data", "sharded") else 1
    if any(not array.ndim or len(array) % shares for batch in job.batches for array in batch):
        raise UsageError(f"every array of a batch must divide evenly among {count} ranks")
    on_cards = launch.cards_for_ranks(pool, backend, count)
    if (on_host := len(on_cards) < count) and form != "data":
        raise Unsupported(cards.too_few(pool, backend))

    def arguments(rank: int) -> dict[str, Any]:
        batches = [tuple(np.split(array, shares)[rank % shares] for array in batch) for batch in job.batches]
        return {"job": replace(job, batches=batches, options={**job.options, "on_host": on_host}), **span}

    on_cards = [pool.facts(backend).card] * count if on_host else on_cards
    with contextlib.closing(launch.start(pool, backend, on_cards, on_host=on_host)) as ranks:
        together = enumerate(ranks.stream(loop, arguments), span["start"] - 1)
        yield (_merged(step, records, ledger, are_replicas=shares > 1) for step, records in together)


@contextlib.contextmanager
def _process(pool: WorkerPool, backend: Backend, reuse: bool, reloads: bool) -> Iterator[Worker]:
    """A kept worker is used again only if a call that worked before an exception still does."""
    if not reuse:
        with pool.fresh(backend) as worker:
            yield worker
        return
    worker = pool.beside(backend) if reloads else pool.worker(backend)
    try:
        yield worker
    except RemoteError:
        worker.canary = pool.worker(backend).canary
        if worker.alive:
            is_poisoned(worker)
        raise


def _merged(step: int, records: Sequence[Any], ledger: Ledger, are_replicas: bool) -> RunStart | StepRecord | RunEnd:
    """Replicas that took their weights from one collective must hold the same bits."""
    first, *others = records
    if isinstance(first, RunEnd):
        return first
    for rank, record in enumerate(others if are_replicas else (), 1):
        # Each rank keeps running statistics of its own share.
        for key in (key for key in record.state if key in first.state and kind_of(key) is not State.BUFFER):
            if error := float(distance(record.state[key], first.state[key]).max(initial=0.0)):
                ledger.wrong(step, key, f"rank {rank} holds another value than rank 0", error)
    whole = replace(first, state=_joined([record.state for record in records]))
    if isinstance(first, RunStart):
        return whole
    return replace(
        whole,
        losses={name: float(np.mean([record.losses[name] for record in records])) for name in first.losses},
        gradients=first.gradients and _joined([record.gradients for record in records]),
        placement=functools.reduce(operator.or_, (record.placement for record in records)),
        exchanges=[exchange for record in records for exchange in record.exchanges],
    )


def _joined(by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each tensor whole: its shards end to end, or else the copy of the first rank that has it."""
    joined = {}
    for key in dict.fromkeys(key for tensors in by_rank for key in tensors):
        first, *_ = parts = [tensors[key] for tensors in by_rank if key in tensors]
        joined[key] = np.concatenate([part.values for part in parts], first.axis) if isinstance(first, Shard) else first
    return joined
