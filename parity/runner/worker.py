"""Calling functions in a worker, which is started when first needed and again after it is lost."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from parity.errors import ParityError
from parity.protocol.log import called_entry
from parity.protocol.requests import Reply
from parity.runner.process import Countdown, Process, WorkerCrash, WorkerError

# Paddle's names for an error of the device's runtime, after which its context may be unusable.
_DEVICE_ERROR = re.compile(r"\((External|Fatal|ResourceExhausted)\)|(External|Fatal|ResourceExhausted|Memory)Error")
_HISTORY_LENGTH = 64


@dataclass(frozen=True)
class Pending:
    """A call that the worker is busy with."""

    result: Callable[[], Any]


class Worker:
    """Functions are named `module:function`. A new request abandons one that is still unanswered."""

    def __init__(
        self, start: Callable[[], Process], clock: Countdown, is_reference: bool = False, forked: bool = False
    ) -> None:
        self.is_reference = is_reference
        self.forked = forked  # so that a new process costs next to nothing
        self.history: deque[Any] = deque(maxlen=_HISTORY_LENGTH)  # the checks that its present process has run
        self.canary: tuple[dict[str, Any], Any] | None = None  # a call of an op that has worked, and what it gave
        self.requests = 0
        self._start = start
        self._clock = clock
        self._process: Process | None = None
        self._request: object | None = None

    def call(self, function: str, /, **arguments: Any) -> Any:
        return self.submit(function, **arguments).result()

    def submit(self, function: str, /, **arguments: Any) -> Pending:
        """A crash comes with the result, even if the process had died before the call reached it."""
        try:
            request = self._send(function, arguments)
        except WorkerCrash as error:
            error.in_reference = self.is_reference
            return Pending(partial(_raise, error))
        return Pending(lambda: self._receive(request).value)

    def stream(self, function: str, /, **arguments: Any) -> Iterator[Any]:
        """The items of a generator function. It starts at once, and runs ahead only as far as the channel holds."""
        request = self._send(function, arguments)

        def items() -> Iterator[Any]:
            while not (reply := self._receive(request)).last:
                yield reply.value

        return items()

    def ready(self) -> Process:
        """Returns its process, started and idle."""
        if self._request is not None:
            self.close()
        if not (self._process and self._process.alive):
            self.history.clear()
            self._process = self._start()
        return self._process

    @property
    def alive(self) -> bool:
        return bool(self._process and self._process.alive)

    def fileno(self) -> int:
        assert self._process
        return self._process.fileno()

    def called_entry(self) -> str | None:
        """The entry of the runtime that it is in."""
        return called_entry(self._process.end_of_log()) if self._process else None

    def output(self) -> str:
        """The last that it printed during the latest request."""
        return self._process.output() if self._process and self._process.alive else ""

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process = self._request = None
        self.history.clear()

    def _send(self, function: str, arguments: dict[str, Any]) -> object:
        process = self.ready()
        self.requests += 1
        process.clear_log()
        process.send(function, arguments, self._clock)
        self._request = object()
        return self._request

    def _receive(self, request: object) -> Reply:
        if request is not self._request or self._process is None:
            raise RuntimeError("this request was answered already, or abandoned for a later one")
        try:
            reply = self._process.receive(self._clock)
        except (WorkerError, ParityError) as error:
            self._request = None
            if isinstance(error, WorkerError):
                error.in_reference = self.is_reference
            if _DEVICE_ERROR.search(str(error)):
                self.close()
            raise
        if reply.last:
            self._request = None
        return reply


def _raise(error: Exception) -> NoReturn:
    raise error
