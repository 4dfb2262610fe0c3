"""A checkpoint through `paddle.jit.save` and `paddle.jit.load`: training goes on in the loaded program."""

from __future__ import annotations

import os
from typing import Any, Iterator

import paddle

from parity.errors import BadCheckpoint
from parity.worker.training.drivers.eager import Eager


class Exported(Eager):
    restores_optimizer = False

    def save(self, folder: str) -> None:
        inputs = self.objective.inputs_of(self.job.batches[0])
        specs = [paddle.static.InputSpec([None, *array.shape[1:]], array.dtype) for array in inputs]
        paddle.jit.save(self.model, os.path.join(folder, "model"), input_spec=specs)

    def load(self, folder: str) -> None:
        try:
            program = paddle.jit.load(os.path.join(folder, "model"))
        except Exception as error:
            raise BadCheckpoint(f"paddle.jit.load cannot read what paddle.jit.save wrote: {error}") from error
        self.model = self.objective.model = _Renamed(program, self.model)
        self.optimizers = self.job.build_optimizers(self.model)


class _Renamed(paddle.nn.Layer):
    """A loaded program, whose parameters go by the names that they had in the model."""

    def __init__(self, program: Any, model: Any) -> None:
        super().__init__()
        self.program = program
        self.names = {parameter.name: name for name, parameter in model.named_parameters()}

    def forward(self, *inputs: Any) -> Any:
        self.program.train() if self.training else self.program.eval()  # it ignores what its parent is told
        return self.program(*inputs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        for generated, attribute in self.program._persistable_var_name_dict.items():
            yield self.names.get(generated, generated), getattr(self.program, attribute)
