"""One process's files of a recording."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import sys
import time
from typing import Any

from parity import wire
from parity.protocol.recording import RECORDING_FORMAT, STOPPED, Unseen, Watched

_PART_BYTES = 16 << 20
_MOST_UNREAD = 32  # parts


class Output:
    """A file is made with its first entry, so that a launcher, which imports Paddle too, leaves none.

    A judge that reads along holds a lock on the file `reader`, and deletes each part that it has read.
    """

    def __init__(self, folder: str, reader: str | None, pid: int = 0) -> None:
        self.stem = os.path.join(folder, f"{os.uname().nodename}-{pid or os.getpid()}".replace(".", "-"))
        self.log = f"{self.stem}.log"
        self._reader = reader
        self._file: Any = None
        self._parts = 0
        self._unseen: set[str] = set()

    def write(self, entry: Any) -> None:
        """Each entry follows its length, so that the host can read the file while it grows. Raises `OSError`."""
        if self._file is None or self._file.tell() > _PART_BYTES:
            self._begin_part()
        data, end = b"".join(wire.encode(entry)), self._file.tell()
        unwritten = memoryview(struct.pack("<Q", len(data)) + data)
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError:
            self._file.truncate(end)
            raise

    def unseen(self, name: str, why: str) -> None:
        """Say, once, that something ran whose launches could not be recorded."""
        if name not in self._unseen:
            self._unseen.add(name)
            self.write(Unseen(name, why))

    def stop(self, why: str) -> None:
        """The reason goes into the log's name, since a full disk still allows that."""
        with contextlib.suppress(OSError):
            os.rename(self.log, f"{self.stem}.{why.replace('/', ' ')[:100]}{STOPPED}")
        with contextlib.suppress(OSError):
            os.write(2, f"parity: watching has stopped, and the script goes on: {why}\n".encode())

    def _part(self, number: int) -> str:
        return f"{self.stem}.{number:06}.calls"

    def _begin_part(self) -> None:
        while self._reader and os.path.exists(self._part(self._parts - _MOST_UNREAD)):
            if not _is_locked(self._reader):
                raise OSError("nothing is reading the recording any more")
            time.sleep(0.05)
        if self._file:
            self._file.close()
        self._file = open(self._part(self._parts), "wb", buffering=0)  # noqa: SIM115 - open until it is full
        self._parts += 1
        rank = os.environ.get("PADDLE_TRAINER_ID", "")
        self.write(
            Watched(RECORDING_FORMAT, int(rank) if rank.isdecimal() else None, sys.modules["paddle"].__version__)
        )


def _is_locked(path: str) -> bool:
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
