"""The time and memory of a whole tree of processes."""

import contextlib
import os
import subprocess
import tempfile
import threading
import time

import psutil


def seconds(command, times=1, **env):
    """The least of some runs."""
    taken = []
    for _ in range(times):
        began = time.perf_counter()
        with tempfile.TemporaryFile("w+") as output:
            status = subprocess.call(command, env={**os.environ, **env}, stdout=output, stderr=output)
            taken.append(time.perf_counter() - began)
            output.seek(0)
            assert not status, f"{command[:6]} exited with {status}:\n{output.read()[-3000:]}"
    return min(taken)


def peak_megabytes(work, every=0.1):
    """Of this process and all that it starts, while `work()` runs. Shared pages count once."""
    host, peak, done = psutil.Process(), 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(every):
            peak = max(peak, sum(map(_bytes, [host, *host.children(recursive=True)])))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return peak / 2**20


def _bytes(process):
    with contextlib.suppress(psutil.Error):  # it may just have ended
        return process.memory_full_info().pss
    return 0
