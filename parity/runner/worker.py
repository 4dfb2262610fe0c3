"""Calling functions in a worker, which is started when first needed and again after it is lost."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from parity.errors import ParityError
from parity.protocol import Reply
from parity.runner.process import Countdown, Process, WorkerError

# Paddle's names for an error of the device's runtime, after which its context may be unusable.
_DEVICE_ERROR = re.compile(r"\((External|Fatal|ResourceExhausted)\)|(External|Fatal|ResourceExhausted|Memory)Error")


@dataclass(frozen=True)
class Pending:
    """A call that the worker is busy with."""

    result: Callable[[], Any]


class Worker:
    """Functions are named `module:function`. A new request abandons one that is still unanswered."""

    def __init__(self, start: Callable[[], Process], clock: Countdown, is_reference: bool = False) -> None:
        self._start = start
        self._is_reference = is_reference
        self._clock = clock
        self._process: Process | None = None
        self._request: object | None = None

    def call(self, function: str, /, **arguments: Any) -> Any:
        return self.submit(function, **arguments).result()

    def submit(self, function: str, /, **arguments: Any) -> Pending:
        request = self._send(function, arguments)
        return Pending(lambda: self._receive(request).value)

    def stream(self, function: str, /, **arguments: Any) -> Iterator[Any]:
        """The items of a generator function. It starts at once, and runs ahead only as far as the channel holds."""
        request = self._send(function, arguments)

        def items() -> Iterator[Any]:
            while not (reply := self._receive(request)).last:
                yield reply.value

        return items()

    def ready(self) -> Process:
        """Its process, idle."""
        if self._request is not None:
            self.close()
        if not (self._process and self._process.alive):
            self._process = self._start()
        return self._process

    def output(self) -> str:
        """The last that it printed during the latest request."""
        return self._process.output() if self._process and self._process.alive else ""

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process = self._request = None

    def _send(self, function: str, arguments: dict[str, Any]) -> object:
        process = self.ready()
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
                error.in_reference = self._is_reference
            if _DEVICE_ERROR.search(str(error)):
                self.close()
            raise
        if reply.last:
            self._request = None
        return reply
