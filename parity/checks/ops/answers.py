"""Samples to a worker, and its answers back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.cases.op import Op
from parity.cases.samples import Sample
from parity.judge.formats import numpy_dtype
from parity.result import Placement
from parity.runner.process import WorkerCrash
from parity.runner.worker import Worker

_RUN = "parity.worker.ops.batch:run"


@dataclass
class Answer:
    """What came of one sample: `values`, or else why there are none."""

    values: list[np.ndarray] | None = None  # outputs or gradients
    changed: list[int] = field(default_factory=list)  # the inputs that were written to
    again: list[list[np.ndarray]] = field(default_factory=list)  # other values that the same call gave
    reseeded: list[list[np.ndarray]] = field(default_factory=list)  # under the same seed, then from the next call
    raised: str = ""
    crashed: str = ""
    lacking: str = ""  # the kernel or argument that is not there
    absent: bool = False  # there is no in-place variant


def fail_alike(a: Answer, b: Answer) -> bool:
    return bool((a.raised and b.raised) or (a.crashed and b.crashed))


Answers = tuple[list[Answer], Placement]


def ask(worker: Worker, op: Op, samples: Sequence[Sample], mode: str, repeats: int = 0) -> Callable[[], Answers]:
    """Start the samples as one batch. The function that is returned waits for them."""
    function: Any = op.run or op.api
    if isinstance(op.run, str):
        function = dict(zip(("module", "name"), op.run.split(":"), strict=True))
    request = {"function": function, "mode": mode, "seeds": [1234, 1234, None] if op.random else None}
    if op.run is not None and not isinstance(op.run, str):
        request["custom"] = op.kernels[0] + "_grad" * (samples[0].upstream is not None), samples[0].dtype
    calls = [packed(op, sample) for sample in samples]
    pending = worker.submit(_RUN, samples=calls, repeats=0 if op.random or op.mutates else repeats, **request)

    def wait() -> Answers:
        try:
            return _unpacked(op, samples, pending.result())
        except WorkerCrash as crash:
            if len(samples) == 1:
                return [Answer(crashed=str(crash))], Placement()
            alone = [ask(worker, op, [sample], mode)() for sample in samples]
            if not any(answers[0].crashed for answers, _ in alone):
                raise  # only the sequence does it
            placement = Placement()
            for _, each in alone:
                placement |= each
            return [answers[0] for answers, _ in alone], placement

    return wait


def packed(op: Op, sample: Sample) -> dict[str, Any]:
    position = itertools.count()
    free = range(64) if op.free is True else op.free or ()
    return {
        "arguments": sample.arguments(lambda _: {"tensor": next(position)}),
        "arrays": [vars(each) for each in sample.arrays],
        "upstream": sample.upstream and vars(sample.upstream),
        "unused": [*sample.unused, *free],
        "aliasing": sample.aliasing,
    }


def _unpacked(op: Op, samples: Sequence[Sample], reply: dict[str, Any]) -> Answers:
    answers = [Answer(**each) for each in reply["answers"]]
    for sample, answer in zip(samples, answers, strict=True):
        if sample.upstream is not None and answer.values is not None:
            inputs = [each.data for each in sample.arrays if each.grad]
            for values in (answer.values, *answer.again):  # no gradient is a gradient of zero
                values[:] = [np.zeros_like(x) if g is None else g for x, g in zip(inputs, values, strict=True)]
        elif sample.dtype in op.widens and answer.values is not None:
            for values in (answer.values, *answer.again):
                values[:] = [x.astype(numpy_dtype(sample.dtype)) if x.dtype == np.float32 else x for x in values]
    return answers, Placement.of(reply["placement"])
