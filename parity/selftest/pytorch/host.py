"""Asking PyTorch for its answers to an op's samples."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from parity.backends.base import ONE_THREAD
from parity.cases.samples import Sample
from parity.checks.ops.answers import Answer
from parity.checks.ops.check import OpCheck
from parity.errors import UsageError
from parity.known.entries import load
from parity.result import Mismatch, Result, Verdict
from parity.runner.process import Countdown, Process, RemoteError, WorkerLost
from parity.runner.reaper import Reaper
from parity.runner.worker import Worker

_BATCH = "parity.selftest.pytorch.batch"
_DIFFERENCES = Path(__file__).with_name("differences.toml")


class PyTorch:
    def __init__(self, worker: Worker, clock: Countdown) -> None:
        self._worker, self._clock, self._differences = worker, clock, load(_DIFFERENCES)
        self.version, self.ops = worker.call(f"{_BATCH}:describe")

    def differs(self, check: OpCheck, sample: Sample) -> bool:
        """Whether PyTorch is listed as wrong on this sample, or as meaning something else by it."""
        where = {"name": check.name, "variant": check.variant, "precision": check.target.precision}
        result = Result(Verdict.FAIL, id="", kind="op", backend="pytorch", mode="eager", **where)  # type: ignore[arg-type]
        mismatch = Mismatch("", sample=sample.name)
        return any(each.concerns(result) and each.covers(result, mismatch) for each in self._differences)

    def answers(self, check: OpCheck, samples: Sequence[Sample]) -> list[Answer]:
        """One is `absent` where PyTorch has no such call."""
        asked = [each for each in samples if not (each.aliasing or each.empty or self.differs(check, each))]
        self._clock.restart(self._clock.limit)
        calls = [_packed(check, each) for each in asked]
        values = dict(zip(asked, self._worker.call(f"{_BATCH}:run", name=check.name, calls=calls), strict=True))
        return [Answer(values.get(each), absent=values.get(each) is None) for each in samples]


@contextlib.contextmanager
def pytorch(python: str, timeout: float) -> Iterator[PyTorch]:
    clock = Countdown(timeout)
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Reaper(scratch)) as reaper:
        worker = Worker(lambda: Process.spawn(python, ONE_THREAD, reaper), clock)
        with contextlib.closing(worker):
            try:
                started = PyTorch(worker, clock)
            except (RemoteError, WorkerLost) as error:
                raise UsageError(f"--torch: {python} cannot run PyTorch: {error}") from None
            yield started


def _packed(check: OpCheck, sample: Sample) -> dict[str, object]:
    return {
        "arguments": sample.arguments(lambda each: each.data),
        "arrays": [(each.grad, each.layout) for each in sample.arrays],
        "upstream": sample.upstream and sample.upstream.data,
        "unused": [*sample.unused, *filter(check.op.is_free, range(8))],
    }
