"""Between the watched steps: recording the first call of each kind, such as those that only an evaluation makes."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Callable, Hashable, Sequence

import paddle
from paddle.base import core, framework

from parity.worker.ops.tensors import flattened
from parity.worker.recording.call import is_computed
from parity.worker.recording.intercept import Handler
from parity.worker.script.schedule import next_after

_FEW_CALLS = 8
_SWITCHES = {bool, str, type(None), core.VarDesc.VarType, type(paddle.float32)}


@dataclass
class _Kind:
    step: int = 0
    calls: int = 0  # in that step
    due: int = 1  # the call of a step that is recorded next
    awaits_gradient: bool = False
    was_missed: bool = False  # only calls that were not recorded have had a gradient

    def is_due(self, step: int) -> bool:
        """Counts a call. After the first, one is due only in a step that is longer than any before it."""
        self.step, self.calls = step, self.calls + 1 if step == self.step else 1
        if self.calls < self.due and not self.was_missed:
            return False
        self.due, self.was_missed = max(self.due, next_after(max(self.calls, _FEW_CALLS))), False
        return True


class Lookout:
    """A call's kind is its op, the AMP level and the sort of each argument. That is cheap to tell.

    Args:
        record_alone: Makes and records one call.
        before_new_gradient: Is called in a backward pass, just before the first gradient of a kind of call.
    """

    def __init__(self, record_alone: Handler, before_new_gradient: Callable[[], None]) -> None:
        self._record_alone, self._before_new_gradient = record_alone, before_new_gradient
        self._kinds: dict[Hashable, _Kind] = defaultdict(_Kind)
        self.step = 0

    def call(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        tracer = framework._dygraph_tracer()
        kind = self._kinds[(name, tracer._amp_level, tracer._has_grad, *map(sort_of, (*args, *kwargs.values())))]
        is_due = kind.is_due(self.step)
        if not (is_due or kind.awaits_gradient):
            return function(*args, **kwargs)
        returned = self._record_alone(name, function, args, kwargs) if is_due else function(*args, **kwargs)
        wanting = list(filter(is_computed, flattened(returned)))
        kind.awaits_gradient = bool(wanting)
        for result in wanting:
            result.register_hook(lambda _: self._take_gradient(kind, was_followed=is_due))
        return returned

    def is_due(self, kind: Hashable) -> bool:
        """Counts a graph's run."""
        return self._kinds[kind].is_due(self.step)

    def _take_gradient(self, kind: _Kind, was_followed: bool) -> None:
        if was_followed or kind.awaits_gradient:
            kind.awaits_gradient = kind.was_missed = not was_followed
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
