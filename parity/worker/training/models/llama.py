"""A Llama-style decoder, which computes the same with fused kernels and without."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.incubate.nn import functional as incubate
from paddle.nn import functional as F

from parity.worker.missing import exported

HEADS = 2
EPSILON = 1e-5


class Plain:
    """The steps of the model, in kernels that the CPU has."""

    linear = staticmethod(F.linear)

    @staticmethod
    def norm(x: Any, weight: Any) -> Any:
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + EPSILON) * weight

    @staticmethod
    def rotate(query: Any, key: Any, sin: Any, cos: Any) -> Any:
        halves = [paddle.split(operand, 2, -1) for operand in (query, key)]
        return [
            operand * cos + paddle.concat([-second, first], -1) * sin
            for operand, (first, second) in zip((query, key), halves)
        ]

    @staticmethod
    def attend(query: Any, key: Any, value: Any, mask: Any, softmax: Any = None) -> Any:
        query, key, value = (operand.transpose([0, 2, 1, 3]) for operand in (query, key, value))
        scores = paddle.matmul(query, key, transpose_y=True) * query.shape[-1] ** -0.5
        mask = mask.astype(scores.dtype).expand([scores.shape[0], 1, -1, -1])
        shares = softmax(scores, mask) if softmax else F.softmax(scores + mask)
        return paddle.matmul(shares, value).transpose([0, 2, 1, 3])

    @staticmethod
    def gate(x: Any) -> Any:
        gate, up = paddle.split(x, 2, -1)
        return F.silu(gate) * up


class Fused:
    linear = staticmethod(incubate.fused_linear)

    @staticmethod
    def norm(x: Any, weight: Any) -> Any:
        return F.rms_norm(x, x.shape[-1:], weight.astype(x.dtype), EPSILON)[0]

    @staticmethod
    def rotate(query: Any, key: Any, sin: Any, cos: Any) -> Any:
        return incubate.fused_rotary_position_embedding(query, key, None, sin, cos, use_neox_rotary_style=False)[:2]

    @staticmethod
    def attend(query: Any, key: Any, value: Any, mask: Any) -> Any:
        """CUDA's flash attention takes half precision alone."""
        if value.dtype == paddle.float32:
            return Plain.attend(query, key, value, mask, paddle.incubate.softmax_mask_fuse)
        return paddle._C_ops.flash_attn(query, key, value, None, None, 0.0, True, False, False, "")[0]

    @staticmethod
    def gate(x: Any) -> Any:
        return incubate.swiglu(x)


class Block(nn.Layer):
    def __init__(self, steps: Any, width: int) -> None:
        super().__init__()
        self.steps = steps
        self.scales = nn.ParameterList([new_scale(self, width) for _ in range(2)])
        self.to_qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width, bias_attr=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias_attr=False), nn.Linear(2 * width, width, bias_attr=False)

    def forward(self, states: Any, sin: Any, cos: Any, mask: Any) -> Any:
        steps, (_, length, width) = self.steps, states.shape
        joined = steps.linear(steps.norm(states, self.scales[0]), self.to_qkv.weight, self.to_qkv.bias)
        query, key, value = paddle.split(joined.reshape([-1, length, HEADS, 3 * width // HEADS]), 3, -1)
        query, key = steps.rotate(query, key, sin.astype(query.dtype), cos.astype(query.dtype))
        states = states + self.mix(steps.attend(query, key, value, mask).reshape([-1, length, width]))
        return states + self.down(steps.gate(self.up(steps.norm(states, self.scales[1]))))


class Llama(nn.Layer):
    def __init__(self, fused: bool, words: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        if fused:
            exported(F, "rms_norm")
        self.steps = Fused if fused else Plain
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias_attr=False)
        self.blocks = nn.LayerList([Block(self.steps, width) for _ in range(layers)])
        self.scale = new_scale(self, width)
        add_positions(self, length, width)

    def forward(self, ids: Any) -> Any:
        states = self.embedding(ids)
        for block in self.blocks:
            states = block(states, self.sin, self.cos, self.mask)
        return self.head(self.steps.norm(states, self.scale))


def new_scale(layer: nn.Layer, width: int) -> Any:
    return layer.create_parameter([width], default_initializer=nn.initializer.Constant(1))


def add_positions(layer: nn.Layer, length: int, width: int) -> None:
    """The buffers of the rotary embedding, and the causal mask."""
    size = width // HEADS
    angles = np.tile(np.outer(np.arange(length), 10000.0 ** (-np.arange(0, size, 2) / size)), 2)[None, :, None]
    mask = np.triu(np.full((1, 1, length, length), -8192), 1)
    for name, values in (("sin", np.sin(angles)), ("cos", np.cos(angles)), ("mask", mask)):
        layer.register_buffer(name, paddle.to_tensor(values.astype("float32")))
