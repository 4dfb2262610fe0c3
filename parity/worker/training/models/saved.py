"""A model that `paddle.jit.save` wrote, as a Layer that calls its ops one by one, and so can be trained."""

from __future__ import annotations

import os
import re
from typing import Any

import paddle

from parity.errors import UsageError
from parity.worker.graphs import exported


class SavedModel(paddle.nn.Layer):
    def __init__(self, path: str) -> None:
        super().__init__()
        prefix = re.sub(r"\.(json|pdmodel|pdiparams)$", "", path)
        if not os.path.isfile(prefix + ".json"):
            if os.path.isfile(prefix + ".pdmodel"):
                raise UsageError(
                    f"{prefix}.pdmodel is in Paddle 2's format, which cannot be trained; use `parity infer`"
                )
            raise UsageError(f"{path} is neither FILE.py:NAME nor a saved model: there is no {prefix}.json")
        loaded = paddle.jit.load(prefix)
        self._program = loaded.program()
        self._held = {}
        for saved in loaded.state_dict().values():
            value, name = saved.numpy(), saved.name.replace(".", "_")
            if value.dtype.kind == "f" and not saved.stop_gradient:
                start = paddle.nn.initializer.Assign(value)
                self.add_parameter(name, self.create_parameter(value.shape, default_initializer=start))
            else:
                self.register_buffer(name, paddle.to_tensor(value))
            self._held[saved.name] = name
        self.specs = [(shape, dtype) for _, shape, dtype in exported.inputs_of(self._program)]

    @paddle.jit.not_to_static
    def forward(self, *inputs: Any) -> list:
        return exported.run(self._program, inputs, lambda name: getattr(self, self._held[name]))
