"""One step of a model on the reference, as the list of the ops that it calls and their inputs."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any, Iterator

import numpy as np

from parity import protocol
from parity.protocol.ops import Array, OpCall
from parity.protocol.recording import Observation
from parity.worker import placement
from parity.worker.ops.batch import resolve
from parity.worker.ops.calls import EagerCall
from parity.worker.recording.recorder import Recorder
from parity.worker.training.job import Job
from parity.worker.training.reference.replica import Replica

_MOST_CALLS = 500
_MOST_ELEMENTS = 1 << 26


def record(job: protocol.training.Job, state: dict, step: int) -> list[Observation]:
    """One step's distinct calls on floating-point tensors, in order, uncut and without their results."""
    replica = Replica(Job.from_message(job), "float32")
    with distinct_calls(step) as calls:
        replica.backward({**replica.initial, **state}, step)
    return list(calls.values())


def record_op(function: Any, sample: OpCall) -> list[Observation]:
    """The calls that one call of a composite op makes, in the form that `record` gives."""
    call = EagerCall(resolve(function), sample)
    call.prepare()
    with distinct_calls(0) as calls:
        call.forward()
    return list(calls.values())


@contextlib.contextmanager
def distinct_calls(step: int) -> Iterator[dict[str, Observation]]:
    calls: dict[str, Observation] = {}

    def note(seen: Any) -> None:
        if not isinstance(seen, Observation) or seen.raised or seen.name.rstrip("_") == "cast":
            return
        has_room = (
            len(calls) < _MOST_CALLS
            and sum(array.data.size for call in calls.values() for array in call.arrays) < _MOST_ELEMENTS
        )
        if has_room and any(array.data.dtype.kind == "f" for array in seen.arrays):
            key = repr([seen.name, seen.arguments, list(map(_outline, seen.arrays))])
            calls.setdefault(key, replace(seen, values=[]))

    with placement.observe(), Recorder(note, whole=True).recording(step):
        yield calls


def _outline(array: Array) -> tuple:
    """Two calls of one shape count as distinct if their values differ much in size."""
    sizes = np.abs(array.data[np.isfinite(array.data)]) if array.data.dtype.kind == "f" else np.zeros(0)
    return array.data.shape, array.data.dtype, array.grad, math.frexp(sizes.max(initial=1.0))[1] // 2
