"""One `nn` layer as a model, so that one training step shows all that the layer computes."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import paddle

from parity.worker.training.models.common import exported

_OFFSET = 1000.0  # keeps the loss, a sum of terms of both signs, from being zero by chance


class OneLayer(paddle.nn.Layer):
    """Its loss is Σ `outputs[i]` · the layer's output i, and a zero in `inputs` is added to each input.

    So the gradients of those parameters are the layer's outputs and its inputs' gradients, and each output gets an
    uneven upstream gradient. `takes` has a shape for each input, or None for one that has no gradient.
    """

    def __init__(
        self, api: str, args: Sequence, kwargs: dict, takes: Sequence, gives: Sequence, training: bool, backward: bool
    ) -> None:
        super().__init__()
        self.layer = exported(paddle.nn, api)(*args, **kwargs)
        self.outputs = paddle.nn.ParameterList([self._zeros(shape) for shape in gives])
        if paddle.in_dynamic_mode():  # a program gets the weights that the reference drew here
            self._scatter_state()
        self.differentiated = [i for i, shape in enumerate(takes) if shape is not None and backward]
        self.inputs = paddle.nn.ParameterList([self._zeros(takes[i]) for i in self.differentiated])
        self.backward_too, self.layer_trains = backward, training
        self.train()

    def train(self) -> None:
        super().train()
        for layer in self.layer.sublayers(include_self=True):
            layer.training = self.layer_trains

    def forward(self, *batch: Any) -> Any:
        arguments = list(batch)
        for i, zero in zip(self.differentiated, self.inputs):
            arguments[i] = arguments[i] + zero.astype(arguments[i].dtype)
        loss = _OFFSET
        for output, upstream in zip(_leaves(self.layer(*arguments)), self.outputs):
            output = output if self.backward_too else output.detach()
            loss = (output * upstream.astype(output.dtype)).sum().astype(_wide(output)) + loss
        return loss

    def _zeros(self, shape: Sequence[int]) -> Any:
        return self.create_parameter(list(shape) or [1], default_initializer=paddle.nn.initializer.Constant(0))

    def _scatter_state(self) -> None:
        """A scale of one, a bias of zero and fresh running statistics would hide a kernel that ignored them."""
        for name, tensor in self.state_dict().items():
            if "variance" in name:
                value = np.random.uniform(0.5, 1.5, tensor.shape)
            elif name.startswith("outputs") or tensor.ndim == 1:
                value = np.random.uniform(0.25, 1, tensor.shape) * np.random.choice([-1, 1], tensor.shape)
            else:
                value = np.random.standard_normal(tensor.shape) / np.sqrt(np.prod(tensor.shape) / min(tensor.shape[:2]))
            tensor.set_value(value.astype(paddle.get_default_dtype()))


def _leaves(nest: Any) -> list:
    return [leaf for each in nest for leaf in _leaves(each)] if isinstance(nest, (list, tuple)) else [nest]


def _wide(tensor: Any) -> str:
    return "float64" if "64" in str(tensor.dtype) else "float32"
