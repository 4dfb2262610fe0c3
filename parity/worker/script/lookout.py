"""After the watched steps: recording the first call of each kind, such as those that only an evaluation makes."""

from __future__ import annotations

from typing import Any, Callable

import paddle
from paddle.base import core, framework

from parity.worker.ops.tensors import flattened
from parity.worker.recording.call import is_computed
from parity.worker.recording.launches import IN_ANOTHER_THREAD
from parity.worker.script.output import Output

_SWITCHES = {bool, str, type(None), core.VarDesc.VarType, type(paddle.float32)}


class Lookout:
    """A call's kind is its op, the AMP level and the sort of each argument. That is cheap to tell.

    Args:
        record_alone: Makes and records one call.
        before_new_gradient: Is called in a backward pass, just before the first gradient of a kind of call.
    """

    def __init__(self, record_alone: Callable, before_new_gradient: Callable[[], None], output: Output) -> None:
        self._record_alone, self._before_new_gradient, self._output = record_alone, before_new_gradient, output
        self._awaits_gradient: dict[tuple, bool] = {}  # for each kind that has been met

    def call(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        if not paddle.in_dynamic_mode():
            return function(*args, **kwargs)
        tracer = framework._dygraph_tracer()
        kind = (name, tracer._amp_level, tracer._has_grad, *map(_sort_of, (*args, *kwargs.values())))
        awaits_gradient = self._awaits_gradient.get(kind)
        if awaits_gradient is False:
            return function(*args, **kwargs)
        returned = function(*args, **kwargs) if awaits_gradient else self._record_alone(name, function, args, kwargs)
        wanting = list(filter(is_computed, flattened(returned)))
        self._awaits_gradient[kind] = bool(wanting)
        for result in wanting:
            result.register_hook(lambda _: self._take_gradient(kind))
        return returned

    def _take_gradient(self, kind: tuple) -> None:
        self._awaits_gradient[kind] = False
        self._before_new_gradient()

    def call_elsewhere(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        """A call of another thread, or of a forked process. A data loader's work on the CPU is no gap."""
        if any(isinstance(arg, paddle.Tensor) and not arg.place.is_cpu_place() for arg in flattened(args)):
            self._output.unseen("another thread or a forked process", IN_ANOTHER_THREAD)
        return function(*args, **kwargs)


def _sort_of(argument: Any) -> Any:
    """What of an argument may select another kernel. Sizes and numbers do not."""
    if isinstance(argument, paddle.Tensor):
        return argument.dtype, argument.stop_gradient, argument.place.is_cpu_place()
    kind = type(argument)
    if kind is list or kind is tuple:
        return kind, frozenset(map(_sort_of, argument))
    return argument if kind in _SWITCHES else kind
