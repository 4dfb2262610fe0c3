"""Taking Paddle's verbose log out of a script's standard error, and letting the rest through.

Paddle's log goes to the C library's `stderr` stream, and only that stream is pointed at a file. Python's own output and
that of child processes use the descriptor, which stays as it is.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re

from parity.protocol.log import without_trace

_libc = ctypes.CDLL(None)
_libc.fdopen.restype = ctypes.c_void_p
_stderr = ctypes.c_void_p.in_dll(_libc, "stderr")
_ORIGINAL = _stderr.value
_UNBUFFERED = 2
_LEAST_LEVEL = "_ZN3fLI17FLAGS_minloglevelE"  # glog's flag, which Paddle offers no way to set back


class StderrRedirect:
    """After a crash, the file holds what had not been read: the launch that was running, and any final output.

    Raises `OSError` if the file cannot be made.
    """

    def __init__(self, file: str) -> None:
        self._file = os.open(file, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o644)
        self._stream = _libc.fdopen(self._file, b"a")
        self._own_levels: dict[int, int] = {}  # what the script has set, for as long as that is overridden
        _libc.setvbuf(ctypes.c_void_p(self._stream), None, _UNBUFFERED, 0)
        _stderr.value = self._stream

    def trace(self, on: bool) -> None:
        """Log each launch, even if the script has turned off the log, as a predictor's `disable_glog_info` does."""
        from parity.worker import placement  # Paddle is imported only once its log has been diverted

        for i, level in enumerate(_least_levels()):
            if on and level.value:
                self._own_levels[i], level.value = level.value, 0
            elif not on and i in self._own_levels:
                level.value = self._own_levels.pop(i)
        _stderr.value = self._stream if not placement.trace_kernels(on) or on else _ORIGINAL

    def abandon(self) -> None:
        """Before Paddle 3.3 the trace cannot be switched off, and would fill the disk. So all of the log is dropped."""
        self.trace(False)
        with open(os.devnull, "r+") as nowhere:
            os.dup2(nowhere.fileno(), self._file, inheritable=False)

    def read(self) -> str:
        size = os.fstat(self._file).st_size
        if not size:
            return ""
        text = os.pread(self._file, size, 0).decode(errors="replace")
        os.ftruncate(self._file, 0)
        own = without_trace(text)
        with contextlib.suppress(OSError):
            os.write(2, (re.sub(r"(?m)^[IW]\d{4} .*\n", "", own) if self._own_levels else own).encode())
        return text


@functools.lru_cache(maxsize=None)
def _least_levels() -> list[ctypes.c_int]:
    """Each of Paddle's libraries may have a copy of the flag."""
    with open("/proc/self/maps") as maps:
        libraries = set(re.findall(r"/.*/lib(?:paddle|phi\w*|common)\.so$", maps.read(), re.MULTILINE))
    levels = {}
    for library in libraries:
        with contextlib.suppress(ValueError, OSError):
            level = ctypes.c_int.in_dll(ctypes.CDLL(library), _LEAST_LEVEL)
            levels[ctypes.addressof(level)] = level
    return list(levels.values())
