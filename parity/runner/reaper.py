"""A small process that outlives the host just long enough to kill its workers and delete its scratch folder.

A worker that hangs in a kernel cannot notice that the host is gone, and a host that is killed runs no clean-up.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys


class Reaper:
    def __init__(self, scratch: str) -> None:
        command = [sys.executable, "-I", "-S", __file__, scratch]
        quiet = subprocess.DEVNULL
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, bufsize=0, start_new_session=True
        )

    def watch(self, group: int) -> None:
        self._tell(group)

    def forget(self, group: int) -> None:
        self._tell(-group)

    def close(self) -> None:
        self._tell(0)  # closing the pipe is not enough, since a fork of the host may hold it open
        self._process.communicate()

    def _tell(self, number: int) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"%d\n" % number)


def kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _reap(scratch: str) -> None:
    groups: set[int] = set()
    for number in map(int, sys.stdin):
        if number == 0:
            break
        if number > 0:
            groups.add(number)
        else:
            groups.discard(-number)
    for group in groups:
        kill_group(group)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1])
