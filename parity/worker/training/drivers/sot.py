"""The model under `to_static` as Paddle has it by default: graphs where it can make them, and eager mode between."""

from __future__ import annotations

from typing import Any, Callable

import paddle
from paddle.jit.sot.symbolic.compile_cache import CompileSIRCache
from paddle.jit.sot.utils import BreakGraphError, no_eval_frame

from parity.worker.training.drivers.eager import Eager
from parity.worker.training.job import Job
from parity.worker.training.randomness import intercepted

_NO_GRAPH = "SOT made no graph of this model, and ran it in eager mode"


class Sot(Eager):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        for layer in self.model.sublayers():
            if any(map(_draws, layer.sublayers(include_self=True))):
                layer.register_forward_pre_hook(lambda layer, inputs: None)  # SOT then looks inside one of Paddle's
        CompileSIRCache().clear()
        paddle.jit.to_static(self.model, full_graph=False)

    def _forward(self, inputs: tuple) -> tuple[Any, list]:
        with self._recorder.recording() as drawn, intercepted(_outside_graphs):
            output = self.objective.apply(self.model, inputs)
        if not CompileSIRCache().cache and _NO_GRAPH not in self.notes:
            self.notes.append(_NO_GRAPH)
        return output, drawn


def _draws(layer: Any) -> bool:
    rate = getattr(layer, "p" if "Dropout" in type(layer).__name__ else "dropout", 0)
    return isinstance(rate, float) and rate > 0


@no_eval_frame
def _outside_graphs(name: str, kernel: Callable, *args: Any, **kwargs: Any) -> Any:
    """What a graph of SOT draws cannot be read, so it ends before each draw and another begins after it."""
    if not (paddle.in_dynamic_mode() or (name == "dropout" and args[3])):
        raise BreakGraphError(f"{name} draws random numbers")
    return kernel(*args, **kwargs)
