"""The one training loop. It streams what each step showed, so its memory does not grow with their number."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Iterator

import paddle

from parity.errors import Unsupported
from parity.worker.missing import missing_kernel
from parity.worker.training import drivers, schedules
from parity.worker.training.drivers.base import Driver
from parity.worker.training.job import Job


def train(job: dict, start: int, stop: int, load: str | None = None, save: str | None = None) -> Iterator[dict]:
    """Run steps `start` to `stop`, from and to a checkpoint's folder if one is given.

    Yields the opening state, a record of each step, then the closing remarks. After saving it takes one step more,
    to show what the run that never stopped would do next.
    """
    spec = Job(**job)
    paddle.seed(spec.seed)
    with _missing_kernels(), contextlib.closing(drivers.build(spec)) as driver:
        if load:
            driver.load(load)
        lost = list(driver.lost) if spec.options.get("save_again") else []
        yield {"state": driver.state(), "restores_optimizer": driver.restores_optimizer, "lost": lost}
        feed = driver.read(batch for step in range(start, stop + bool(save)) for batch in spec.batches_of(step))
        for step in range(start, stop):
            record = take_step(driver, feed, step, watched=step == start)
            record["state"] = driver.state()
            if spec.evaluates(step):
                record["evaluation"] = _evaluate(driver)
            yield record
        if save:
            driver.save(save)
        yield {"next": take_step(driver, feed, stop, watched=False) if save else None, "notes": driver.notes}


@contextlib.contextmanager
def _missing_kernels() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if missing := missing_kernel(error):
            raise Unsupported(f"a kernel is missing: {missing}") from error
        raise


def take_step(driver: Driver, feed: Iterator[Any], step: int, watched: bool) -> dict:
    rates = schedules.rates(driver.optimizers)
    began = time.perf_counter()
    batches = [next(feed) for _ in range(driver.job.accumulate)]
    read = time.perf_counter()
    with driver.observe() if watched else contextlib.nullcontext() as seen:
        shown = driver.step(batches)
    seconds = {"reader": read - began, "step": time.perf_counter() - read}
    schedules.advance(driver.job, driver.optimizers, step, shown.losses["loss"])
    return {**vars(shown), "rates": rates, "seconds": seconds, "placement": seen.summary() if seen else {}}


def _evaluate(driver: Driver) -> list | None:
    try:
        return [driver.evaluate(batch) for batch in driver.read(driver.job.held_out)]
    except Unsupported as reason:
        driver.notes.append(f"held-out data was not evaluated: {reason}")
        return None
