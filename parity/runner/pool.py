"""The workers of one host process: one kept for each backend, and fresh ones on demand."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.backends.base import Backend, Target
from parity.backends.cpu import REFERENCE
from parity.backends.installation import NOT_INSTALLED
from parity.errors import Blind, Unavailable, Unsupported
from parity.known.entries import Known, load
from parity.protocol.devices import Facts
from parity.protocol.log import TRACE
from parity.protocol.recording import RUN_VARIABLE
from parity.runner.process import Countdown, Process, RemoteError, WorkerError, WorkerLost
from parity.runner.ranks import Ranks
from parity.runner.reaper import Reaper
from parity.runner.worker import Worker
from parity.settings import Settings

START_SECONDS = 600  # a vendor's runtime can take minutes to load
_WORKER_ENV = {"GLOG_vmodule": TRACE, "GLOG_logtostderr": "1", "PYTHONUNBUFFERED": "1"}


class WorkerPool:
    def __init__(self, settings: Settings | None = None, turn: tuple[int, int] = (0, 1)) -> None:
        self.settings = settings or Settings()
        self.turn = turn  # this process's index among the workers of xdist, and their number
        self.kept_ranks: dict[Backend, Ranks] = {}  # while one check of the collectives follows another
        self.hanging: set[tuple[Backend, str]] = set()  # the collectives that were seen to hang
        self.known = load(self.settings.known) if self.settings.known else Known()  # the user's known failures
        self.scratch = Path(tempfile.mkdtemp(prefix="parity-"))  # deleted with the pool, even after a kill
        self._reaper = Reaper(str(self.scratch))
        self.clock = Countdown(self.settings.timeout)
        self._workers: dict[Backend, Worker] = {}
        self._second_workers: dict[Backend, Worker] = {}
        self._exclusive: set[Backend] = set()  # those whose card was seen to refuse a second process
        self._facts: dict[Backend, Facts] = {}
        self._loading: dict[object, Process] = {}
        self._parents: dict[object, Process] = {}

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def worker(self, where: Target | Backend) -> Worker:
        backend = where.backend if isinstance(where, Target) else where
        if backend not in self._workers:
            self._workers[backend] = Worker(
                lambda: self._start(backend), self.clock, backend == REFERENCE, backend.forkable
            )
        return self._workers[backend]

    @property
    def has_reference(self) -> bool:
        """Whether the CPU can be asked. A run from a bundle does not start it."""
        return not self.settings.bundle

    def reference(self) -> Worker:
        return self.worker(REFERENCE)

    def beside(self, backend: Backend) -> Worker:
        """A second kept worker, which loads what the first saved. If the card admits one process, the first ends."""
        if backend not in self._second_workers:
            self._second_workers[backend] = self.new_worker(backend)
        second = self._second_workers[backend]
        try:
            if not second.alive and backend not in self._exclusive:
                second.ready().call("parity.worker.device:take_card", {}, Countdown(START_SECONDS))
        except (Unavailable, WorkerError):
            second.close()
            self._exclusive.add(backend)
        if backend in self._exclusive:
            self.worker(backend).close()
        return second

    @contextlib.contextmanager
    def fresh(self, backend: Backend, env: Mapping[str, str] | None = None) -> Iterator[Worker]:
        """Yields a worker in a new process. `env` is set before Paddle is imported."""
        if not backend.forkable:  # real hardware may let only one process hold a card
            self.worker(backend).close()
            self._close_second(backend)
        backend = replace(backend, env={**backend.env, **(env or {})})
        with contextlib.closing(self.new_worker(backend)) as worker:
            yield worker

    def facts(self, backend: Backend) -> Facts:
        """Raises `Unavailable` if the backend's device is not there, and `Blind` if its placement cannot be seen."""
        if backend not in self._facts:
            if backend != REFERENCE:
                self._prove_placement_is_visible(backend)
            self._facts[backend] = self.ask(backend, "parity.worker.device:facts")
        return self._facts[backend]

    def ask(self, backend: Backend, function: str) -> Any:
        """Call a function outside any case, so that its time does not count against a case's timeout."""
        return self.worker(backend).ready().call(function, {}, Countdown(START_SECONDS))

    def warm(self, backend: Backend) -> None:
        """Begin importing Paddle for a backend, without waiting for it."""
        if backend == REFERENCE and not self.has_reference:
            raise Unsupported("it needs the reference, which a run from a bundle does not start")
        key = _parent_key(backend)
        if key not in self._loading and not (key in self._parents and self._parents[key].alive):
            process = Process.spawn(backend.python or sys.executable, _environment(backend, self.scratch), self._reaper)
            self._loading[key] = process
            with _starting():
                process.send("parity.worker.serve:preload", {}, Countdown(START_SECONDS))

    @contextlib.contextmanager
    def case(self, seconds: float | None = None) -> Iterator[None]:
        """The span of one case. It gets the whole timeout, and workers that may not be reused are closed after it."""
        self.clock.restart(seconds or self.settings.timeout)
        try:
            yield
        finally:
            self.clock.restart(self.settings.timeout)
            for backend, worker in self._workers.items():
                if not backend.reusable:
                    worker.close()
            for backend in self._exclusive:
                self._close_second(backend)

    @contextlib.contextmanager
    def apart(self, seconds: float) -> Iterator[None]:
        """The block has a time limit of its own, and takes none of the case's."""
        limit, left = self.clock.limit, self.clock.left
        self.clock.restart(seconds)
        try:
            yield
        finally:
            self.clock.limit, self.clock.left = limit, left

    def turn_to(self, backend: Backend, keeps_ranks: bool) -> None:
        """Before a check, end the processes that hold other cards only for the checks before it."""
        for other, worker in self._workers.items():
            if other.is_visited and other != backend:
                worker.close()
        for other in [other for other in self.kept_ranks if not keeps_ranks]:
            self.kept_ranks.pop(other).close()

    def vacate(self, backend: Backend, own_too: bool = False) -> None:
        """End the workers on the other cards of this device, since real hardware may admit only one process."""
        for other in [other for other in self._workers if other.name == backend.name and not other.forkable]:
            if own_too or other != backend:
                self.worker(other).close()
                self._close_second(other)

    def new_worker(self, backend: Backend) -> Worker:
        """A worker that the caller closes."""
        return Worker(lambda: self._start(backend), self.clock, backend == REFERENCE)

    def release(self, backend: Backend) -> None:
        """End the backend's processes, so that the next one loads its plug-in anew."""
        self.worker(backend).close()
        self._close_second(backend)
        if parent := self._parents.pop(_parent_key(backend), None):
            parent.close()

    def close(self) -> None:
        for ranks in self.kept_ranks.values():
            ranks.close()
        for worker in [*self._workers.values(), *self._second_workers.values()]:
            worker.close()
        for process in [*self._loading.values(), *self._parents.values()]:
            process.close()
        self._reaper.close()

    def _close_second(self, backend: Backend) -> None:
        if backend in self._second_workers:
            self._second_workers[backend].close()

    def _prove_placement_is_visible(self, backend: Backend) -> None:
        try:
            self.ask(backend, "parity.worker.canary:prove_placement_is_visible")
        except (Blind, RemoteError, WorkerLost) as error:
            raise Blind(f"placement cannot be seen on {backend.label}, so the run ends here: {error}") from None

    def _start(self, backend: Backend) -> Process:
        clock = Countdown(START_SECONDS)
        self.warm(backend)
        key = _parent_key(backend)
        with _starting(), contextlib.ExitStack() as on_failure:
            if process := self._loading.pop(key, None):
                on_failure.callback(process.close)
                if process.receive(clock).value or backend.forkable:
                    on_failure.pop_all()
                    self._parents[key], process = process, None
            if process is None:
                process = self._parents[key].fork(clock)
                on_failure.callback(process.close)
            process.call("parity.worker.activation:activate", {"asked": backend.set_up}, clock)
            on_failure.pop_all()
            return process


def _environment(backend: Backend, scratch: Path) -> dict[str, str]:
    """The shell's variables, except those that would change the placement log or the reference's results."""
    dropped = ("GLOG_", "GOOGLE_LOG", *(() if backend.shell_flags else ("FLAGS_",)))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    # A test module that imports a plain Paddle leaves this empty, which would hide another build's plug-ins.
    if not inherited.get("CUSTOM_DEVICE_ROOT"):
        inherited.pop("CUSTOM_DEVICE_ROOT", None)
    return {**inherited, **_WORKER_ENV, **backend.env, RUN_VARIABLE: scratch.name}


def _parent_key(backend: Backend) -> object:
    """Backends that agree in this are forked from one process."""
    return backend.python or sys.executable, frozenset(backend.env.items()), backend.shell_flags, backend.forkable


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except (WorkerLost, RemoteError) as error:
        if "No module named 'paddle'" in str(error):
            raise Unavailable(NOT_INSTALLED) from None
        raise Unavailable(f"its worker did not start: {error}") from None
