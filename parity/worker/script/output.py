"""One process's file of a recording."""

from __future__ import annotations

import os
import struct
from typing import Any

from parity import wire
from parity.protocol import RECORDING_FORMAT, Unseen, Watched


def stem_in(folder: str) -> str:
    """The path of this process's files, without their suffixes."""
    return os.path.join(folder, f"{os.uname().nodename}-{os.getpid()}")


class Output:
    """The file is made with its first entry, so that a launcher, which imports Paddle too, leaves none."""

    def __init__(self, folder: str, paddle_version: str) -> None:
        self._folder, self._version, self._pid = folder, paddle_version, 0
        self._file: Any = None
        self._unseen: set[str] = set()

    def write(self, entry: Any) -> None:
        """Each entry follows its length, so that the host can read the file while it grows."""
        if self._pid != os.getpid():  # a forked child has a file of its own
            self._pid = os.getpid()
            self._file = open(f"{stem_in(self._folder)}.calls", "ab", buffering=0)  # noqa: SIM115 - open until the end
            rank = os.environ.get("PADDLE_TRAINER_ID", "")
            self.write(Watched(RECORDING_FORMAT, int(rank) if rank.isdecimal() else None, self._version))
        data = b"".join(wire.encode(entry))
        self._file.write(struct.pack("<Q", len(data)) + data)

    def unseen(self, name: str, why: str) -> None:
        """Say, once, that something ran whose launches could not be recorded."""
        if name not in self._unseen:
            self._unseen.add(name)
            self.write(Unseen(name, why))
