"""The training loop's steps with nothing read back but the loss, for `parity bench`."""

from __future__ import annotations

import contextlib
import cProfile
from dataclasses import replace
from typing import Iterator

import paddle

from parity import protocol
from parity.protocol.training import StepRecord
from parity.worker import placement
from parity.worker.training import drivers, loop
from parity.worker.training.job import Job


def train(
    job: protocol.training.Job, start: int, stop: int, warm_up: int, profiler: str | None, output: str
) -> Iterator[StepRecord]:
    """The seconds of each step. A profiler covers those after the warm-up, on the first rank."""
    spec = Job.from_message(replace(job, options={**job.options, "hide_gradients": True}))
    paddle.seed(spec.seed)
    with contextlib.closing(drivers.build(spec)) as driver, contextlib.ExitStack() as profiling:
        driver.state()  # drivers finish building here
        feed = driver.read(batch for step in range(start, stop) for batch in spec.batches_of(step))
        for step in range(start, stop):
            if profiler and step == start + warm_up and not paddle.distributed.get_rank():
                profiling.enter_context(_PROFILERS[profiler](output))
            with placement.observe() if step == start else contextlib.nullcontext(placement.Seen()) as seen:
                record = loop.take_step(driver, feed, step)
            yield replace(record, gradients=None, draws=None, placement=seen.summary())


@contextlib.contextmanager
def _paddle_profile(path: str) -> Iterator[None]:
    with paddle.profiler.Profiler(on_trace_ready=lambda profile: profile.export(path, "json")):
        yield


@contextlib.contextmanager
def _python_profile(path: str) -> Iterator[None]:
    with cProfile.Profile() as profile:
        yield
    profile.dump_stats(path)


_PROFILERS = {"paddle": _paddle_profile, "cprofile": _python_profile}
