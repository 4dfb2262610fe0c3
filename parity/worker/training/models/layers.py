"""One `nn` layer as a model, so that one training step shows all that the layer computes."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import paddle

from parity.worker.missing import exported

_OFFSET = 1000.0  # keeps the loss, a sum of terms of both signs, from being zero by chance


class OneLayer(paddle.nn.Layer):
    """Its loss is Σ `output_i` · the layer's output i, and `input_i`, which is zero, is added to input i.

    So the gradients of those parameters are the layer's outputs and its inputs' gradients, and each output gets an
    uneven upstream gradient. `takes` has a shape for each input, or None for one that has no gradient.
    """

    def __init__(
        self, api: str, args: Sequence, kwargs: dict, takes: Sequence, gives: Sequence, training: bool, backward: bool
    ) -> None:
        super().__init__()
        self.layer = exported(paddle.nn, api)(*args, **kwargs)
        for i, shape in enumerate(gives):
            self._add_zeros(f"output_{i}", shape)
        if paddle.in_dynamic_mode():  # a program gets the weights that the reference drew here
            self._scatter_state()
        self.differentiated = [i for i, shape in enumerate(takes) if shape is not None and backward]
        for i in self.differentiated:
            self._add_zeros(f"input_{i}", takes[i])
        self.backward_too, self.layer_trains = backward, training
        self.train()

    def train(self) -> None:
        super().train()
        for layer in self.layer.sublayers(include_self=True):
            layer.training = self.layer_trains

    def forward(self, *batch: Any) -> Any:
        arguments = list(batch)
        for i in self.differentiated:
            arguments[i] = arguments[i] + getattr(self, f"input_{i}").astype(arguments[i].dtype)
        loss = _OFFSET
        for i, output in enumerate(_leaves(self.layer(*arguments))):
            upstream = getattr(self, f"output_{i}")
            output = output if self.backward_too else output.detach()
            loss = (output * upstream.astype(output.dtype)).sum().astype(_wide(output)) + loss
        return loss

    def _add_zeros(self, name: str, shape: Sequence[int]) -> None:
        zeros = paddle.nn.initializer.Constant(0)
        setattr(self, name, self.create_parameter(list(shape) or [1], default_initializer=zeros))

    def _scatter_state(self) -> None:
        """A scale of one, a bias of zero and fresh running statistics would hide a kernel that ignored them."""
        for name, tensor in self.state_dict().items():
            if "variance" in name:
                value = np.random.uniform(0.5, 1.5, tensor.shape)
            elif name.startswith("output_") or tensor.ndim == 1:
                value = np.random.uniform(0.25, 1, tensor.shape) * np.random.choice([-1, 1], tensor.shape)
            else:
                value = np.random.standard_normal(tensor.shape) / np.sqrt(np.prod(tensor.shape) / min(tensor.shape[:2]))
            tensor.set_value(value.astype(paddle.get_default_dtype()))


def _leaves(nest: Any) -> list:
    return [leaf for item in nest for leaf in _leaves(item)] if isinstance(nest, (list, tuple)) else [nest]


def _wide(tensor: Any) -> str:
    return "float64" if "64" in str(tensor.dtype) else "float32"
