"""One worker process as the host sees it: its channel, its log, and how it ends."""

from __future__ import annotations

import fcntl
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes

from parity import errors, wire
from parity.protocol.log import CALLING, called_entry, last_kernel, left_on_cpu, raising_kernel
from parity.protocol.requests import Raised, Reply, Request
from parity.runner.reaper import Reaper, kill_group

_ENTRY = Path(__file__).parent.with_name("worker") / "__main__.py"
_TAIL_BYTES = 1 << 16
_TAIL_LINES = 40
# Paddle's verbose log, which proves placement and would bury the last output before a crash.
_CHATTER = re.compile(
    rf"{CALLING}|"
    r"I\d{4} [\d:.]+ +\d+ |\s*$"  # glog's lines
    r'|\tbackend: |"(output|attribute)":\[|\t"[\w<>: ]+",?$|\][,}]$'  # a kernel's description
    r"| +\((%\d+.*)?\) = |IR (After|before|after) |\w*Program\b.*:\s*$|\s*[{}]$| +[%^]kw"  # a program's
)


class WorkerError(Exception):
    """A request that got no answer. `kernel` is the kernel or entry that was running, as far as the log shows."""

    kernel: str | None = None
    in_reference = False
    left_on_cpu = ""  # the reason, if it was oneDNN that failed


class WorkerLost(WorkerError):
    """The worker is gone. `output` is the last that it printed."""

    def __init__(self, what: str, log: str) -> None:
        entry, kernel = called_entry(log), last_kernel(log)
        self.output, self.kernel, self.left_on_cpu = _readable(log), entry or kernel, left_on_cpu(log)
        what += f", in {entry}" if entry else f", after launching {kernel}" if kernel else ""
        super().__init__(f"{what}\nIts last output:\n{self.output}" if self.output else what)


class WorkerCrash(WorkerLost):
    pass


class WorkerTimeout(WorkerLost):
    pass


class RemoteError(WorkerError):
    """An exception raised in a worker."""

    def __init__(self, raised: Raised, log: str) -> None:
        super().__init__(f"{raised.type}: {raised.message.strip()}")
        self.raised = raised
        self.kernel = called_entry(log) or (raising_kernel(raised.message, log) if raised.native else None)
        self.left_on_cpu = left_on_cpu(log)


class Countdown:
    """The time that may still be spent waiting on workers."""

    def __init__(self, limit: float) -> None:
        self.restart(limit)

    def restart(self, limit: float) -> None:
        self.limit = self.left = limit


class Process:
    def __init__(self, reaper: Reaper) -> None:
        self._reaper = reaper
        self._channel, self._their_end = socket.socketpair()
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - open for as long as the process lives
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)  # both sides truncate it
        self._wait: Callable[[], int | None] = lambda: None
        self.pid = 0
        self.alive = True

    @classmethod
    def spawn(cls, python: str, env: Mapping[str, str], reaper: Reaper) -> Process:
        self = cls(reaper)
        try:
            child = subprocess.Popen(
                [python, os.fspath(_ENTRY)],
                stdin=self._their_end.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=env,
                start_new_session=True,
            )
        except OSError as error:
            self.close()
            raise errors.Unavailable(f"cannot start {python}: {error}") from None
        return self._started(child.pid, child.wait)

    def fork(self, clock: Countdown) -> Process:
        """A new worker that begins as a copy of this one."""
        child = Process(self._reaper)
        self.send("parity.worker.serve:fork", {}, clock)
        self.receive(clock)
        socket.send_fds(self._channel, [b"."], [child._their_end.fileno(), child._log.fileno()])
        pid = self.receive(clock).value
        self.receive(clock)
        return child._started(pid, lambda: self._status_of(pid))

    def call(self, function: str, arguments: Mapping[str, Any], clock: Countdown) -> Any:
        self.send(function, arguments, clock)
        return self.receive(clock).value

    def send(self, function: str, arguments: Mapping[str, Any], clock: Countdown) -> None:
        for buffer in wire.encode(Request(function, dict(arguments))):
            self._transfer(self._channel.send, buffer, clock)

    def receive(self, clock: Countdown) -> Reply:
        """The next reply. An exception in its place is raised."""
        reply = wire.decode(lambda buffer: self._transfer(self._channel.recv_into, buffer, clock), ml_dtypes.bfloat16)
        if not isinstance(reply, Raised):
            return reply
        if reply.deliberate:
            raise getattr(errors, reply.type, errors.ParityError)(reply.message)
        raise RemoteError(reply, self.end_of_log())

    def fileno(self) -> int:
        """Its channel, which is readable once it has answered or died."""
        return self._channel.fileno()

    def clear_log(self) -> None:
        self._log.truncate(0)

    def output(self) -> str:
        return _readable(self.end_of_log())

    def end_of_log(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0)).decode(errors="replace")

    def close(self) -> int | None:
        """Kill it, and whatever it started. Returns its exit status, where that is known."""
        if not self.alive:
            return None
        self.alive = False
        for resource in (self._channel, self._their_end, self._log):
            resource.close()
        if not self.pid:
            return None
        kill_group(self.pid)
        self._reaper.forget(self.pid)
        return self._wait()

    def _started(self, pid: int, wait: Callable[[], int | None]) -> Process:
        self.pid, self._wait = pid, wait
        self._reaper.watch(pid)
        self._their_end.close()
        return self

    def _status_of(self, child: int) -> int | None:
        try:
            return self.call("parity.worker.serve:wait", {"pid": child}, Countdown(30)) if self.alive else None
        except WorkerLost:
            return None

    def _transfer(self, move: Callable[[memoryview], int], buffer: memoryview, clock: Countdown) -> None:
        while buffer:
            began = time.monotonic()
            try:
                self._channel.settimeout(max(clock.left, 1e-3))
                count = move(buffer)
            except TimeoutError:
                log = self.end_of_log()
                self.close()
                raise WorkerTimeout(f"the worker gave no answer within {clock.limit:g} s", log) from None
            except ConnectionError:
                count = 0
            except BaseException:  # after Ctrl-C, say, the channel is somewhere inside a message
                self.close()
                raise
            finally:
                clock.left -= time.monotonic() - began
            if not count:
                log = self.end_of_log()
                raise WorkerCrash(f"the worker {_ending(self.close())}", log)
            buffer = buffer[count:]


def _readable(log: str) -> str:
    return "\n".join([line[:400] for line in log.splitlines() if not _CHATTER.match(line)][-_TAIL_LINES:])


def _ending(status: int | None) -> str:
    if status is None:
        return "died"
    if status >= 0:
        return f"exited with status {status}"
    return f"died of {signal.Signals(-status).name if -status in list(signal.Signals) else f'signal {-status}'}"
