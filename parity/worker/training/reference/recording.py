"""One step of a model on the reference, as the list of the ops that it calls and their inputs."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, ContextManager

import paddle
from paddle import _C_ops

from parity import protocol
from parity.protocol import Array, OpCall, RecordedCall, Slot
from parity.worker.ops.batch import resolve
from parity.worker.ops.calls import EagerCall
from parity.worker.training.job import Job
from parity.worker.training.patching import patched
from parity.worker.training.reference.noise import OPERATORS
from parity.worker.training.reference.replica import Replica

# These work in place or draw random numbers, so that two devices cannot be compared on one call.
_SKIPPED = re.compile(r"_.*|.*_$|.*(dropout|rand|uniform|gaussian|bernoulli|rnn|empty|rrelu|gumbel|run_program).*")
_MOST_CALLS = 300
_MOST_ELEMENTS = 1 << 26


def record(job: protocol.Job, state: dict, step: int) -> list[RecordedCall]:
    """Each distinct call once, in order."""
    replica, recorder = Replica(Job.of(job), "float32"), _Recorder()
    for name, layer in replica.model.named_sublayers():
        layer.register_forward_pre_hook(functools.partial(recorder.enter, name))
        layer.register_forward_post_hook(recorder.leave)
    with recorder.active():
        replica.backward({**replica.initial, **state}, step)
    return list(recorder.calls.values())


def record_op(function: Any, sample: OpCall) -> list[RecordedCall]:
    """The same for one call of an op that is made of several."""
    call, recorder = EagerCall(resolve(function), sample), _Recorder()
    call.prepare()
    with recorder.active():
        call.forward()
    return list(recorder.calls.values())


class _Recorder:
    def __init__(self) -> None:
        self.calls: dict[str, RecordedCall] = {}
        self.layers = [""]
        self._elements = 0

    def active(self) -> ContextManager[None]:
        owners = [(_C_ops, name) for name, each in vars(_C_ops).items() if callable(each) and not _SKIPPED.match(name)]
        owners += [(paddle.Tensor, name) for name in OPERATORS if hasattr(paddle.Tensor, name)]
        return patched([(owner, name, self.watching(name, getattr(owner, name))) for owner, name in owners])

    def enter(self, name: str, layer: Any, inputs: Any) -> None:
        self.layers.append(f"{name} ({type(layer).__name__})")

    def leave(self, *_: Any) -> None:
        self.layers.pop()

    def watching(self, name: str, kernel: Callable) -> Callable:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if len(self.calls) < _MOST_CALLS and self._elements < _MOST_ELEMENTS:
                self._note(name, args, kwargs)
            return kernel(*args, **kwargs)

        return watched

    def _note(self, name: str, args: tuple, kwargs: dict) -> None:
        tensors: list = []
        try:
            arguments = _plain((args, kwargs), tensors)
        except TypeError:
            return
        key = repr([name, arguments, [(each.shape, each.dtype, each.stop_gradient) for each in tensors]])
        if key not in self.calls and any(each.is_floating_point() for each in tensors):
            arrays = [Array(each.numpy(), not each.stop_gradient) for each in tensors]
            self._elements += sum(each.data.size for each in arrays)
            self.calls[key] = RecordedCall(name, self.layers[-1], arguments, arrays)


def _plain(value: Any, tensors: list) -> Any:
    if isinstance(value, paddle.Tensor) and value.is_dense() and value._is_initialized():
        tensors.append(value)
        return Slot(len(tensors) - 1)
    if isinstance(value, (list, tuple)):
        return type(value)(_plain(each, tensors) for each in value)
    if isinstance(value, dict):
        return {key: _plain(each, tensors) for key, each in value.items()}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise TypeError  # a dtype or a place: the call creates or casts, and the catalogue checks those
