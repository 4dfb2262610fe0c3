"""Workers that are the ranks of one job, and so must answer together."""

from __future__ import annotations

import select
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from parity.errors import ParityError, Unsupported
from parity.runner.process import Countdown, WorkerError, WorkerLost
from parity.runner.worker import Worker

_GRACE = 2.0  # seconds for the other ranks, once one has raised; they may be waiting for it

Arguments = Callable[[int], Mapping[str, Any]]  # for each rank, by its number


class Ranks:
    """This host's ranks. Whatever goes wrong in one ends them all, unless they all refused the call."""

    def __init__(self, clock: Countdown, launcher: Worker) -> None:
        self.workers: dict[int, Worker] = {}  # by rank
        self.size = 0  # on all hosts
        self._clock, self._launcher = clock, launcher

    @property
    def alive(self) -> bool:
        return bool(self.workers) and all(worker.alive for worker in self.workers.values())

    def call(self, function: str, arguments: Arguments) -> list[Any]:
        return self.together([w.submit(function, **arguments(rank)).result for rank, w in self.workers.items()])

    def stream(self, function: str, arguments: Arguments) -> Iterator[list[Any]]:
        """The ranks' items, side by side."""
        streams = [worker.stream(function, **arguments(rank)) for rank, worker in self.workers.items()]
        while None not in (items := self.together([partial(next, stream, None) for stream in streams])):
            yield items

    def together(self, receivers: Sequence[Callable[[], Any]]) -> list[Any]:
        """Each rank's answer. All are listened to at once, since a rank that has died leaves the others waiting."""
        waiting, answers = dict(zip(self.workers, receivers, strict=True)), {}
        errors: list[Exception] = []
        while waiting and not any(isinstance(error, WorkerLost) for error in errors):
            if not (ready := self._readable(list(waiting), min(self._clock.left, _GRACE if errors else 1e9))):
                if errors:
                    break
                # The time is up. A sender that is stuck explains its receiver.
                ready = [min(waiting, key=lambda rank: self.workers[rank].called_entry() in (None, "xccl_recv"))]
            for rank in ready:
                try:
                    answers[rank] = waiting.pop(rank)()
                except (WorkerError, ParityError) as error:
                    error.args = (f"on rank {rank}, {error}",) if isinstance(error, WorkerError) else error.args
                    errors.append(error)
        if not errors:
            return [answers[rank] for rank in self.workers]
        if waiting or not all(isinstance(error, Unsupported) for error in errors):
            self.close()
        raise min(errors, key=lambda error: not isinstance(error, WorkerLost))  # A death explains the exceptions.

    def _readable(self, ranks: list[int], seconds: float) -> list[int]:
        if dead := [rank for rank in ranks if not self.workers[rank].alive]:
            return dead
        began, channels = time.monotonic(), {self.workers[rank].fileno(): rank for rank in ranks}
        ready, _, _ = select.select(list(channels), [], [], max(seconds, 0))
        self._clock.left -= time.monotonic() - began
        return [channels[channel] for channel in ready]

    def close(self) -> None:
        for worker in (*self.workers.values(), self._launcher):
            worker.close()
