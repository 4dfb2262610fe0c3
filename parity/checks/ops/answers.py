"""Samples to a worker, and its answers back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from parity.cases.op import Op
from parity.cases.samples import Sample
from parity.judge.formats import numpy_dtype
from parity.known.entries import signature
from parity.protocol import Answer, Answers, OpCall, Placement, Slot
from parity.runner.process import WorkerCrash
from parity.runner.worker import Worker

_RUN = "parity.worker.ops.batch:run"


def fail_alike(a: Answer, b: Answer) -> bool:
    """Whether both raised one exception, by its type and message, or both crashed in one kernel."""
    if a.raised and b.raised:
        return signature(a.raised) == signature(b.raised)
    return bool(a.crashed and b.crashed) and (a.kernel == b.kernel or None in (a.kernel, b.kernel))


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
            return _normalised(op, samples, pending.result())
        except WorkerCrash as error:
            crash = Answer(crashed=str(error), kernel=error.kernel)
        if len(samples) == 1:
            return Answers([crash], Placement())
        alone = [ask(worker, op, [sample], mode, 0 if i else repeats)() for i, sample in enumerate(samples)]
        answers = [each.answers[0] for each in alone]
        explained = any(each.crashed for each in answers)
        return Answers(answers, reduce(or_, (each.placement for each in alone)), None if explained else crash)

    return wait


def packed(op: Op, sample: Sample) -> OpCall:
    position = itertools.count()
    free = range(64) if op.free is True else op.free or ()
    arguments = sample.arguments(lambda _: Slot(next(position)))
    return OpCall(arguments, sample.arrays, sample.upstream, [*sample.unused, *free], sample.aliasing)


def _normalised(op: Op, samples: Sequence[Sample], reply: Answers) -> Answers:
    for sample, answer in zip(samples, reply.answers, strict=True):
        if sample.upstream is not None and answer.values is not None:
            inputs = [each.data for each in sample.arrays if each.grad]
            for values in (answer.values, *answer.again):  # no gradient is a gradient of zero
                values[:] = [np.zeros_like(x) if g is None else g for x, g in zip(inputs, values, strict=True)]
        elif sample.dtype in op.widens and answer.values is not None:
            for values in (answer.values, *answer.again):
                values[:] = [x.astype(numpy_dtype(sample.dtype)) if x.dtype == np.float32 else x for x in values]
    return reply
