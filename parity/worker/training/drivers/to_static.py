"""The model as one graph; the loss function, the backward call and the optimizers stay eager, as users have them."""

from __future__ import annotations

import shutil
from typing import Any

import paddle
from paddle.jit.dy2static.utils import get_temp_dir

from parity.worker.programs import as_outputs
from parity.worker.training.drivers.eager import Eager
from parity.worker.training.job import Job
from parity.worker.training.objective import Objective
from parity.worker.training.randomness import Recorder

_as_outputs = paddle.jit.not_to_static(as_outputs)


class ToStatic(Eager):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._graph = _Recorded(self.objective, self._recorder)
        strategy = paddle.static.BuildStrategy()
        for switch, value in job.options.get("build_strategy", {}).items():
            setattr(strategy, switch, value)
        inputs = self.objective.inputs_of(job.batches[0])
        specs = [[paddle.static.InputSpec.from_numpy(array) for array in inputs]] if job.options.get("specs") else None
        paddle.jit.to_static(self._graph, input_spec=specs, build_strategy=strategy, full_graph=True)

    def evaluate(self, batch: Any) -> tuple[float, Any]:
        calls = self._recorder.calls  # the training graph's, which will not be traced again
        try:
            return super().evaluate(batch)
        finally:
            self._recorder.calls = calls

    def close(self) -> None:
        super().close()
        shutil.rmtree(get_temp_dir(), ignore_errors=True)  # Paddle would at exit, but a worker runs no exit handlers

    def _forward(self, inputs: tuple) -> tuple[Any, list]:
        self._graph.training = self.model.training
        output, drawn = self._graph(list(inputs))
        return output, drawn


class _Recorded(paddle.nn.Layer):
    """A model whose graph also returns what it draws."""

    def __init__(self, objective: Objective, recorder: Recorder) -> None:
        super().__init__()
        self.model, self.objective, self.recorder = objective.model, objective, recorder

    def forward(self, inputs: list) -> Any:
        with self.recorder.recording() as drawn:
            output = self.objective.apply(self.model, inputs)
        return _as_outputs((output, drawn))
