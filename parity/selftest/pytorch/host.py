"""Asking PyTorch for its answers to an op's samples."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from parity.backends.base import ONE_THREAD
from parity.cases.op import Op
from parity.cases.samples import Sample
from parity.checks.ops.check import OpCheck
from parity.errors import Unavailable, UsageError
from parity.known.entries import load
from parity.protocol.ops import Answer
from parity.result import Mismatch
from parity.runner.process import Countdown, Process, RemoteError, WorkerCrash, WorkerLost
from parity.runner.reaper import Reaper
from parity.runner.worker import Worker
from parity.selftest.bench import subject_of

_BATCH = "parity.selftest.pytorch.batch"
_DIFFERENCES = Path(__file__).with_name("differences.toml")


class PyTorch:
    def __init__(self, worker: Worker, clock: Countdown, device: str) -> None:
        self._worker, self._clock, self._differences = worker, clock, load(_DIFFERENCES)
        self._device = device
        self.version, self.card, self.ops = worker.call(f"{_BATCH}:describe", device=device)

    def has_differences(self, check: OpCheck) -> bool:
        return any(difference.concerns(subject_of(check, "pytorch")) for difference in self._differences)

    def answers(self, check: OpCheck, listed: bool, samples: Sequence[Sample], tf32: bool = False) -> list[Answer]:
        """PyTorch's answers to the samples listed as differences, or to the rest. One with no call is `absent`."""
        entries = [difference for difference in self._differences if difference.concerns(subject_of(check, "pytorch"))]

        def is_listed(sample: Sample) -> bool:
            return any(entry.covers(Mismatch("", sample=sample.name), "fail") for entry in entries)

        asked = [sample for sample in samples if not (sample.aliasing or sample.empty) and is_listed(sample) == listed]
        answers = dict(zip(asked, self._answers(check.op, asked, tf32), strict=True))
        return [answers.get(sample, Answer(absent=True)) for sample in samples]

    def _answers(self, op: Op, samples: Sequence[Sample], tf32: bool) -> list[Answer]:
        """If the batch kills the process, it is halved until the sample that does so is alone."""
        try:
            return [Answer(values, absent=values is None) for values in self.values(op, samples, tf32)]
        except WorkerCrash as error:
            if not (half := len(samples) // 2):
                return [Answer(crashed=str(error)) for _ in samples]
            return self._answers(op, samples[:half], tf32) + self._answers(op, samples[half:], tf32)

    def values(self, op: Op, samples: Sequence[Sample], tf32: bool = False) -> list[list[np.ndarray] | None]:
        self._clock.restart(self._clock.limit)
        calls = [_packed(op, sample) for sample in samples]
        return self._worker.call(f"{_BATCH}:run", name=op.name, calls=calls, device=self._device, tf32=tf32)


@contextlib.contextmanager
def pytorch(python: str, timeout: float, device: str = "cpu") -> Iterator[PyTorch]:
    clock = Countdown(timeout)
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Reaper(scratch)) as reaper:
        worker = Worker(lambda: Process.spawn(python, {**os.environ, **ONE_THREAD}, reaper), clock)
        with contextlib.closing(worker):
            try:
                started = PyTorch(worker, clock, device)
            except (RemoteError, Unavailable, WorkerLost) as error:
                raise UsageError(f"{python} cannot run PyTorch on {device}: {error}") from None
            yield started


def _packed(op: Op, sample: Sample) -> dict[str, object]:
    return {
        "arguments": sample.arguments(lambda array: array.data),
        "arrays": [(array.grad, array.layout) for array in sample.arrays],
        "upstream": sample.upstream and sample.upstream.data,
        "unused": [*sample.unused, *filter(op.is_free, range(8))],
    }
