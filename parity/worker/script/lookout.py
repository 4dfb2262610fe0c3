"""After the watched steps: recording the first call of each kind, such as those that only an evaluation makes."""

from __future__ import annotations

from typing import Any, Callable

import paddle
from paddle.base import framework

from parity.protocol import Launch
from parity.worker.ops.tensors import flattened
from parity.worker.recording.launches import IN_ANOTHER_THREAD
from parity.worker.script.output import Output

_LATE_GRADIENT = "its op first ran after the watched steps; watch a step that has it, with --start"

# It makes and records one call, and returns the result with the launches that no earlier step had.
RecordAlone = Callable[[str, Callable, tuple, dict], "tuple[Any, list[Launch]]"]


class Lookout:
    """A call's kind is its op, its tensors' dtypes, its switches and the AMP level. That is cheap to tell."""

    def __init__(self, record_alone: RecordAlone, output: Output) -> None:
        self._record_alone, self._output = record_alone, output
        self._kinds: set = set()

    def call(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        if not paddle.in_dynamic_mode():
            return function(*args, **kwargs)
        parts = [arg.dtype if isinstance(arg, paddle.Tensor) else arg is True for arg in args]
        kind = (name, framework._dygraph_tracer()._amp_level, *parts)
        if kind in self._kinds:
            return function(*args, **kwargs)
        self._kinds.add(kind)
        returned, new = self._record_alone(name, function, args, kwargs)
        wanting = [result for result in flattened(returned) if not getattr(result, "stop_gradient", True)]
        for result in wanting if new else ():
            result.register_hook(lambda _: self._output.unseen(f"{new[-1].kernel}_grad", _LATE_GRADIENT))
        return returned

    def call_elsewhere(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        """A call of another thread, or of a forked process. A data loader's work on the CPU is no gap."""
        if any(isinstance(arg, paddle.Tensor) and not arg.place.is_cpu_place() for arg in flattened(args)):
            self._output.unseen("another thread or a forked process", IN_ANOTHER_THREAD)
        return function(*args, **kwargs)
