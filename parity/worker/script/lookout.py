"""Between the watched steps: recording the first call of each kind, such as those that only an evaluation makes."""

from __future__ import annotations

import math
from typing import Any, Callable, Hashable, Sequence

import paddle
from paddle.base import core, framework

from parity.worker.ops.tensors import flattened
from parity.worker.recording.call import is_computed
from parity.worker.recording.intercept import Handler

_SWITCHES = {bool, str, type(None), core.VarDesc.VarType, type(paddle.float32)}


class Lookout:
    """A call's kind is its op, the AMP level and the sort of each argument. That is cheap to tell.

    Args:
        record_alone: Makes and records one call.
        before_new_gradient: Is called in a backward pass, just before the first gradient of a kind of call.
    """

    def __init__(self, record_alone: Handler, before_new_gradient: Callable[[], None]) -> None:
        self._record_alone, self._before_new_gradient = record_alone, before_new_gradient
        self._awaits_gradient: dict[Hashable, bool] = {}  # for each kind that has been met

    def call(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        tracer = framework._dygraph_tracer()
        kind = (name, tracer._amp_level, tracer._has_grad, *map(sort_of, (*args, *kwargs.values())))
        awaits_gradient = self._awaits_gradient.get(kind)
        if awaits_gradient is False:
            return function(*args, **kwargs)
        returned = function(*args, **kwargs) if awaits_gradient else self._record_alone(name, function, args, kwargs)
        wanting = list(filter(is_computed, flattened(returned)))
        self._awaits_gradient[kind] = bool(wanting)
        for result in wanting:
            result.register_hook(lambda _: self._take_gradient(kind, was_followed=not awaits_gradient))
        return returned

    def is_new(self, kind: Hashable) -> bool:
        """Whether this is the first time that it is asked."""
        is_new, self._awaits_gradient[kind] = kind not in self._awaits_gradient, False
        return is_new

    def _take_gradient(self, kind: Hashable, was_followed: bool) -> None:
        """If only a call that was not recorded has had a gradient, the next of its kind is recorded."""
        if was_followed:
            self._awaits_gradient[kind] = False
        elif self._awaits_gradient.get(kind):
            del self._awaits_gradient[kind]
        self._before_new_gradient()


def sort_of(argument: Any) -> Any:
    """What of an argument may select another kernel, or another branch in one. Numbers do not."""
    if isinstance(argument, paddle.Tensor):
        return argument.dtype, argument.stop_gradient, argument.place.is_cpu_place(), shape_class(argument.shape)
    kind = type(argument)
    if kind is list or kind is tuple:
        return kind, frozenset(map(sort_of, argument))
    return argument if kind in _SWITCHES else kind


def shape_class(shape: Sequence[int]) -> tuple[int, int]:
    """The rank, and the size to a factor of four."""
    return len(shape), (math.prod(shape).bit_length() + 1) // 2
