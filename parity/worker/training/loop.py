"""The one training loop. It streams what each step showed, so its memory does not grow with their number."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from typing import Any, Iterator

import paddle

from parity import protocol
from parity.errors import Unsupported
from parity.protocol.recording import Site
from parity.protocol.training import RunEnd, RunStart, StepRecord
from parity.worker import placement
from parity.worker.distributed.recording import Collectives
from parity.worker.missing import broken_installation, missing_kernel, refusal
from parity.worker.recording.recorder import Recorder
from parity.worker.runtime.probing import calling
from parity.worker.training import drivers, schedules
from parity.worker.training.drivers.base import Driver
from parity.worker.training.job import Job


def train(
    job: protocol.training.Job, start: int, stop: int, load: str | None = None, save: str | None = None
) -> Iterator[RunStart | StepRecord | RunEnd]:
    """Run steps `start` to `stop`, from and to a checkpoint's folder if one is given.

    After saving it takes one step more, to show what the run that never stopped would do next. All of it is observed:
    a later step may take another way than the first, and a crash is put down to the last kernel in the log.
    """
    spec = Job.from_message(job)
    paddle.seed(spec.seed)
    exchanges: list = []
    if spec.options.get("ranks", 1) > 1:
        Collectives(exchanges.append, calling=calling)
    with _missing_kernels(), contextlib.ExitStack() as resources:
        with placement.observe():
            driver = resources.enter_context(contextlib.closing(drivers.build(spec)))
            if load:
                driver.load(load)
            lost = list(driver.lost) if spec.options.get("save_again") else []
            opening = RunStart(driver.state(), driver.restores_optimizer, lost)
        yield opening
        feed = driver.read(batch for step in range(start, stop + bool(save)) for batch in spec.batches_of(step))
        observed: list = []
        recorder = Recorder(observed.append) if spec.observed_steps else None
        for step in range(start, stop):
            recording = recorder.recording(step) if recorder and step < start + spec.observed_steps else None
            with placement.observe() as seen, recording or contextlib.nullcontext():
                record = take_step(driver, feed, step)
                record.evaluation = _evaluate(driver) if spec.evaluates(step) else None
            record.placement, record.state, record.observed = seen.summary(), driver.state(), observed
            yield replace(
                record,
                exchanges=[
                    replace(exchange, site=replace(exchange.site or Site(0), step=step)) for exchange in exchanges
                ],
            )
            exchanges.clear()
            observed.clear()
        next_step = None
        if save:
            with placement.observe():
                driver.save(save)
                next_step = take_step(driver, feed, stop)
        yield RunEnd(next_step, driver.notes)


@contextlib.contextmanager
def _missing_kernels() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if missing := missing_kernel(error) or refusal(error):
            raise Unsupported(f"a kernel is missing: {missing}") from error
        if broken := broken_installation(error):
            raise Unsupported(broken) from error
        raise


def take_step(driver: Driver, feed: Iterator[Any], step: int) -> StepRecord:
    rates = schedules.rates(driver.optimizers)
    began = time.perf_counter()
    batches = [next(feed) for _ in range(driver.job.accumulate)]
    read = time.perf_counter()
    record = driver.step(batches)
    record.rates, record.reader_seconds, record.step_seconds = rates, read - began, time.perf_counter() - read
    schedules.advance(driver.job, driver.optimizers, step, record.losses["loss"])
    return record


def _evaluate(driver: Driver) -> list | None:
    try:
        return [driver.evaluate(batch) for batch in driver.read(driver.job.held_out)]
    except Unsupported as reason:
        driver.notes.append(f"held-out data was not evaluated: {reason}")
        return None
