"""Samples to a worker, and its answers back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.cases.op import Op
from parity.cases.samples import Sample
from parity.judge.formats import numpy_dtype
from parity.protocol.devices import Placement
from parity.protocol.ops import POISON, Answer, Answers, OpCall, Slot
from parity.runner.process import RemoteError, WorkerCrash
from parity.runner.worker import Worker
from parity.vocabulary import kernel_of

_RUN = "parity.worker.ops.batch:run"
_LARGEST_CANARY = 4096  # elements
_DIFFERS = "a call that was right is wrong now"
_MOST_LOST = 2  # real processes; a kernel that has cost so many, and answered nothing, has no more to tell


def ask(
    worker: Worker, op: Op, samples: Sequence[Sample], mode: str, repeats: int = 0, poison: int = POISON
) -> Callable[[], Answers]:
    """Start the samples as one batch. The function that is returned waits for them.

    If the batch kills or poisons the process, each sample is put to a sound one alone, so that the blame is its own.
    """
    asking = _Asking(worker, op, mode, poison)
    wait = asking.submit(samples, repeats)

    def answers() -> Answers:
        reply = wait()
        if reply.crash and len(samples) > 1:
            return asking.one_by_one(samples, repeats, reply.crash)
        return Answers([reply.crash], reply.placement) if reply.crash else reply

    return answers


def is_poisoned(worker: Worker) -> str:
    """How a call that has worked goes wrong now, if it does. The worker is then closed; so is one with no such call."""
    trouble = _try_canary(worker)
    if trouble:
        worker.close()
    if trouble == _DIFFERS and _try_canary(worker) == _DIFFERS:  # it varies in a new process too, so it tells nothing
        worker.canary, trouble = None, ""
    return trouble


def _try_canary(worker: Worker) -> str:
    if not worker.canary:
        return "no call has worked yet"
    request, before = worker.canary
    try:
        now = worker.call(_RUN, **request).answers[0]
    except (RemoteError, WorkerCrash) as error:
        return str(error)
    return now.raised or ("" if _near(now.values or [], before) else _DIFFERS)


def _near(values: Sequence[Any], others: Sequence[Any]) -> bool:
    """Loosely, since a kernel need not add in the same order twice."""
    pairs = [(a, b) for a, b in zip(values, others, strict=False) if a is not None and b is not None]
    wide = ([np.asarray(value).astype(np.complex128) for value in pair] for pair in pairs)
    return len(values) == len(others) and all(a.shape == b.shape and np.allclose(a, b, 0.1, 0.1, True) for a, b in wide)


class _Asking:
    def __init__(self, worker: Worker, op: Op, mode: str, poison: int) -> None:
        self._worker, self._op = worker, op
        self._request = {"function": function_of(op), "mode": mode, "poison": poison, "flags": op.flags}
        self._request["seeds"] = [1234, 1234, None] if op.random else None

    def submit(self, samples: Sequence[Sample], repeats: int, doubted: bool = False) -> Callable[[], Answers]:
        """The reply has a `crash` if the process is lost. A `doubted` call may poison it and still return."""
        op, request = self._op, dict(self._request)
        if not isinstance(op.run, str | None):
            request["kernel"] = op.kernels[0], kernel_of("", samples[0].variant), samples[0].dtype
        calls = [packed(op, sample) for sample in samples]
        pending = self._worker.submit(_RUN, samples=calls, repeats=0 if op.random or op.mutates else repeats, **request)

        def wait() -> Answers:
            try:
                reply = _normalised(op, samples, pending.result())
            except WorkerCrash as error:
                return Answers([], Placement(), Answer(crashed=str(error), kernel=error.kernel))
            raised = next((answer for answer in reply.answers if answer.raised), None)
            if not self._worker.canary:
                self._choose_canary(calls[0], reply)
            if self._worker.is_reference or not (raised or (doubted and self._worker.canary)):
                return reply
            if trouble := is_poisoned(self._worker):
                return replace(reply, crash=replace(raised or Answer(raised=trouble), sticky=bool(self._worker.canary)))
            return reply

        return wait

    def one_by_one(self, samples: Sequence[Sample], repeats: int, together: Answer) -> Answers:
        answers, placement, lost, custom = list[Answer](), Placement(), 0, dict[str, None]()
        for index, sample in enumerate(samples):
            if lost >= _MOST_LOST and not (self._worker.forked or any(answer.values for answer in answers)):
                answers += [Answer(untried=True)] * (len(samples) - index)
                break
            alone = partial(self.submit, [sample], 0 if index else repeats, doubted=bool(together.raised))
            used, reply = self._worker.alive, alone()()
            if reply.crash and used and self._worker.is_reference:  # an earlier sample may have damaged its heap
                reply = alone()()
            answers.append(reply.crash or reply.answers[0])
            placement, lost = placement | reply.placement, lost + bool(reply.crash)
            custom |= dict.fromkeys(reply.custom)
        explained = lost or (together.raised and not together.sticky)
        return Answers(answers, placement, None if explained else together, custom=list(custom))

    def _choose_canary(self, call: OpCall, reply: Answers) -> None:
        small = sum(array.data.size for array in call.arrays) < _LARGEST_CANARY
        worked = reply.answers[0].values is not None and reply.placement.device and not reply.placement.fallback
        if (
            small
            and worked
            and not (call.stretch or call.guarded)
            and isinstance(self._op.run, str | None)
            and not (self._op.view or self._op.random or self._op.free)
        ):
            self._worker.canary = {**self._request, "samples": [call]}, reply.answers[0].values


def function_of(op: Op) -> Any:
    """The op's function, in the form in which a worker looks it up."""
    if isinstance(op.run, str):
        return dict(zip(("module", "name"), op.run.split(":"), strict=True))
    return op.run or op.api


def packed(op: Op, sample: Sample) -> OpCall:
    position = itertools.count()
    free = range(64) if op.free is True else op.free or ()
    arguments = sample.arguments(lambda _: Slot(next(position)))
    as_it_is = {
        name: getattr(sample, name) for name in ("second_order", "unknown_axes", "earlier", "stretch", "guarded")
    }
    return OpCall(arguments, sample.arrays, sample.upstream, [*sample.unused, *free], sample.aliasing, **as_it_is)


def _normalised(op: Op, samples: Sequence[Sample], reply: Answers) -> Answers:
    for sample, answer in zip(samples, reply.answers, strict=True):
        if sample.variant == "grad" and answer.values is not None:
            inputs = [array.data for array in sample.arrays if array.grad]
            for values in (answer.values, *answer.other_values):  # no gradient is a gradient of zero
                values[:] = [
                    np.zeros_like(operand) if g is None else g for operand, g in zip(inputs, values, strict=True)
                ]
        elif sample.dtype in op.widens and answer.values is not None:
            for values in (answer.values, *answer.other_values):
                values[:] = [
                    value.astype(numpy_dtype(sample.dtype)) if value.dtype == np.float32 else value for value in values
                ]
    return reply
