"""Asking PyTorch for its answers to an op's samples."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from parity.backends.base import ONE_THREAD
from parity.cases.samples import Sample
from parity.checks.ops.check import OpCheck
from parity.errors import Unavailable, UsageError
from parity.known.entries import load
from parity.protocol import Answer
from parity.result import Mismatch
from parity.runner.process import Countdown, Process, RemoteError, WorkerLost
from parity.runner.reaper import Reaper
from parity.runner.worker import Worker
from parity.selftest.bench import Batch, subject_of

_BATCH = "parity.selftest.pytorch.batch"
_DIFFERENCES = Path(__file__).with_name("differences.toml")


class PyTorch:
    def __init__(self, worker: Worker, clock: Countdown) -> None:
        self._worker, self._clock, self._differences = worker, clock, load(_DIFFERENCES)
        self.version, self.ops = worker.call(f"{_BATCH}:describe")

    def has_differences(self, check: OpCheck) -> bool:
        return any(each.concerns(subject_of(check, "pytorch")) for each in self._differences)

    def answers(self, check: OpCheck, listed: bool, batch: Batch) -> list[Answer]:
        """To the samples that are listed as differences, or to the rest. One that it has no call for is `absent`."""
        subject, samples = subject_of(check, "pytorch"), batch.samples
        entries = [each for each in self._differences if each.concerns(subject)]

        def is_listed(sample: Sample) -> bool:
            return any(each.covers(Mismatch("", sample=sample.name), "fail") for each in entries)

        asked = [each for each in samples if not (each.aliasing or each.empty) and is_listed(each) == listed]
        self._clock.restart(self._clock.limit)
        calls = [_packed(check, each) for each in asked]
        values = dict(zip(asked, self._worker.call(f"{_BATCH}:run", name=check.name, calls=calls), strict=True))
        return [Answer(values.get(each), absent=values.get(each) is None) for each in samples]


@contextlib.contextmanager
def pytorch(python: str, timeout: float) -> Iterator[PyTorch]:
    clock = Countdown(timeout)
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Reaper(scratch)) as reaper:
        worker = Worker(lambda: Process.spawn(python, {**os.environ, **ONE_THREAD}, reaper), clock)
        with contextlib.closing(worker):
            try:
                started = PyTorch(worker, clock)
            except (RemoteError, Unavailable, WorkerLost) as error:
                raise UsageError(f"--torch: {python} cannot run PyTorch: {error}") from None
            yield started


def _packed(check: OpCheck, sample: Sample) -> dict[str, object]:
    return {
        "arguments": sample.arguments(lambda each: each.data),
        "arrays": [(each.grad, each.layout) for each in sample.arrays],
        "upstream": sample.upstream and sample.upstream.data,
        "unused": [*sample.unused, *filter(check.op.is_free, range(8))],
    }
