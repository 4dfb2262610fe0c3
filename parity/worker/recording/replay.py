"""Making calls once more on the device, under the recorder. A graph's own ops cannot be seen."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, Iterator

import paddle

from parity.protocol.ops import OpCall
from parity.protocol.recording import Observation, Tally
from parity.worker import placement
from parity.worker.ops.batch import resolve
from parity.worker.ops.calls import EagerCall
from parity.worker.ops.recorded import replay
from parity.worker.ops.tensors import dtype_of, filled, to_tensor, upstream_for
from parity.worker.recording.recorder import Recorder


def observe(calls: list[Observation]) -> Iterator[list[Observation | Tally]]:
    entries: list[Any] = []
    recorder = Recorder(entries.append)
    for call in calls:
        # The recorder notes what a kernel raises, and a call that has no kernel here launches nothing.
        with placement.observe(), recorder.recording(call.site.step), contextlib.suppress(Exception):
            _make(call)
        yield [replace(entry, site=call.site) if isinstance(entry, Observation) else entry for entry in entries]
        entries.clear()


def observe_op(function: Any, sample: OpCall) -> tuple[list[Observation | Tally], list]:
    """The calls that one eager call of an op is made of, and its outputs or gradients."""
    entries: list[Any] = []
    call = EagerCall(resolve(function), sample)
    call.prepare()
    with placement.observe(), Recorder(entries.append).recording():
        call.forward()
        if sample.upstream:
            call.prepare_backward()
            call.backward()
    return entries, call.read()


def _make(call: Observation) -> None:
    tensors = [to_tensor(array.data, grad=array.grad) for array in call.arrays]
    args, kwargs = filled(call.arguments, tensors.__getitem__)
    kwargs.pop("kept", None)
    results = [
        output for output in replay(call.name, *args, outputs=list(call.outputs), **kwargs) if not output.stop_gradient
    ]
    if call.upstream and results:
        upstreams = [
            to_tensor(upstream_for(call.upstream.data, 0, result.shape, dtype_of(result))) for result in results
        ]
        paddle.autograd.backward(results, upstreams)
