"""Taking Paddle's verbose log out of a script's standard error, and letting the rest through.

Paddle's log goes to the C library's `stderr` stream, and only that stream is pointed at a file. Python's own output and
that of child processes use the descriptor, which stays as it is.
"""

from __future__ import annotations

import ctypes
import os

from parity.protocol import without_trace

_libc = ctypes.CDLL(None)
_libc.fopen.restype = ctypes.c_void_p
_stderr = ctypes.c_void_p.in_dll(_libc, "stderr")
_UNBUFFERED = 2


class Diversion:
    """After a crash, the file holds what had not been read: the launch that was running, and any final output."""

    def __init__(self, file: str) -> None:
        self._original, self._stream = _stderr.value, _libc.fopen(os.fsencode(file), b"ae")
        self._file = os.open(file, os.O_RDWR)
        _libc.setvbuf(ctypes.c_void_p(self._stream), None, _UNBUFFERED, 0)

    def switch(self, on: bool) -> None:
        _stderr.value = self._stream if on else self._original

    def read(self) -> str:
        size = os.fstat(self._file).st_size
        if not size:
            return ""
        text = os.pread(self._file, size, 0).decode(errors="replace")
        os.ftruncate(self._file, 0)
        if own := without_trace(text):
            os.write(2, own.encode())
        return text
