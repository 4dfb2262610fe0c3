"""The worker's side of the protocol: take a request, call the function that it names, answer.

The channel is a socket of its own. Standard output and error go to a log file, so nothing that Paddle or a plug-in
prints can reach the protocol.
"""

from __future__ import annotations

import array
import contextlib
import faulthandler
import gc
import glob
import importlib
import inspect
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import Iterator, NoReturn

from parity import wire
from parity.errors import ParityError
from parity.protocol.requests import Raised, Reply, Request
from parity.worker import log

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_MISTAKES = (AssertionError, AttributeError, ImportError, KeyError, NameError, StopIteration)  # no kernel throws these
_channel: socket.socket


def main() -> NoReturn:
    channel = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    _serve(channel)


def preload() -> bool:
    """Pay for the imports once, for all the workers to be forked from this one. Returns whether a fork is safe."""
    gc.disable()  # an import makes no garbage, and collecting takes a sixth of its time
    importlib.import_module("parity.worker.placement").trace(False)
    for module in ("numpy.random", "parity.worker.ops.batch"):
        importlib.import_module(module)
    importlib.import_module("parity.worker.device").registry()
    # Paddle's own handler allocates, so after a kernel has damaged the heap it turns the crash into a hang.
    importlib.import_module("paddle").disable_signal_handler()
    faulthandler.enable()
    gc.freeze()  # or each fork's first collection would copy every page
    gc.enable()
    return sys.platform == "linux" and _holds_nothing()


def _holds_nothing() -> bool:
    """A runtime that has reached its hardware, or a server, keeps a thread, a child, a file or shared memory for it."""
    with open("/proc/self/maps") as maps:
        shared = any(line.split()[1] == "rw-s" for line in maps)
    children = "".join(Path(file).read_text() for file in glob.glob("/proc/self/task/*/children"))
    files = [descriptor for descriptor in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{descriptor}")]
    own = {0, 1, 2, _channel.fileno()}
    return len(os.listdir("/proc/self/task")) == 1 and set(map(int, files)) <= own and not (shared or children)


def fork() -> Iterator[int | None]:
    """Start a worker on the channel and log that the host hands over, and yield its process id."""
    yield None  # the host waits for this, so that its descriptors arrive after the request has been read
    descriptors = array.array("i")
    _, ((_, _, data),), _, _ = _channel.recvmsg(1, socket.CMSG_SPACE(2 * descriptors.itemsize))
    descriptors.frombytes(data)
    channel, output = descriptors
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)
        _channel.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.set_inheritable(channel, False)
        _serve(socket.socket(fileno=channel))
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)  # on both sides, so that the group exists whichever runs first
    os.close(channel)
    os.close(output)
    yield pid


def wait(pid: int) -> int:
    """The exit status of a forked worker, negative for a signal."""
    _, status = os.waitpid(pid, 0)
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _serve(channel: socket.socket) -> NoReturn:
    global _channel
    _channel = channel
    status = 0
    try:
        while True:
            _answer(wire.decode(_fill))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    log.flush()
    os._exit(status)  # a device's exit handlers can hang, and a fork must not run its parent's


def _answer(request: Request) -> None:
    try:
        module, _, name = request.function.partition(":")
        value = getattr(importlib.import_module(module), name)(**request.arguments)
        if inspect.isgenerator(value):
            for item in value:
                _send(Reply(item, last=False))
            value = None
        _send(Reply(value))
    except Exception as error:
        _send(_described(error))


def _described(error: Exception) -> Raised:
    missing = sys.modules.get("parity.worker.missing")  # it needs Paddle, which may be what failed to load
    return Raised(
        type(error).__name__,
        str(error),
        traceback.format_exc(),
        deliberate=isinstance(error, ParityError),
        in_suite=isinstance(error, _MISTAKES)
        and traceback.extract_tb(error.__traceback__)[-1].filename.startswith(_PACKAGE),
        native=bool(missing and missing.is_native(error)),
        missing=missing.missing_inside(error) if missing else None,
        placement=sys.modules["parity.worker.placement"].interrupted() if missing else None,
    )


def _send(message: Reply | Raised) -> None:
    for buffer in wire.encode(message):
        _channel.sendall(buffer)


def _fill(buffer: memoryview) -> None:
    while buffer:
        count = _channel.recv_into(buffer)
        if not count:
            raise EOFError
        buffer = buffer[count:]
