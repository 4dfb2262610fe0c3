"""Reading back what this worker, Paddle and its plug-ins have printed. The host opens the log for appending."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys

_STDERR = 2
_TAIL_BYTES = 1 << 16
_PADDING = b" " * 4096 + b"\n"  # a full disk still takes what fits in the file's last block
_libc = ctypes.CDLL(None)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError, OSError):
            stream.flush()
    _libc.fflush(None)


def mark() -> int:
    """The present end of the log."""
    flush()
    return os.fstat(_STDERR).st_size


def since(start: int) -> str:
    return os.pread(_STDERR, max(mark() - start, 0), start).decode(errors="replace")


def tail() -> str:
    return since(max(mark() - _TAIL_BYTES, 0))


def takes_more() -> bool:
    """Whether the log can still grow. If not, lines may have been lost, since Paddle ignores a failed write."""
    try:
        return os.write(_STDERR, _PADDING) == len(_PADDING)
    except OSError:
        return False


def cut(start: int) -> None:
    """Drop all that was printed since `start`."""
    os.ftruncate(_STDERR, start)
