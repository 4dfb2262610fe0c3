"""The small Llama as a row of stages, in a form whose weights and stages can be split among ranks."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet import meta_parallel
from paddle.nn import functional as F

from parity.worker.training.models.llama import HEADS, Plain, add_positions, new_scale


class Block(nn.Layer):
    """A rank holds whole heads, and each gate lies beside its value, so that a split needs no exchange inside."""

    def __init__(self, length: int, width: int, is_split: bool) -> None:
        super().__init__()
        self.head_size, self.scales = width // HEADS, nn.ParameterList([new_scale(self, width) for _ in range(2)])
        self.to_qkv, self.up = (_by_columns(width, times * width, is_split) for times in (3, 4))
        self.mix, self.down = (_by_rows(times * width, width, is_split) for times in (1, 2))
        add_positions(self, length, width)

    def forward(self, states: Any) -> Any:
        batch, length, _ = states.shape
        joined = self.to_qkv(Plain.norm(states, self.scales[0])).reshape([batch, length, -1, 3 * self.head_size])
        query, key, value = paddle.split(joined, 3, -1)
        query, key = Plain.rotate(query, key, self.sin, self.cos)
        attended = Plain.attend(query, key, value, self.mask)
        states = states + self.mix(attended.reshape([batch, length, -1]))
        gate, up = paddle.split(self.up(Plain.norm(states, self.scales[1])).reshape([batch, length, -1, 2]), 2, -1)
        return states + self.down((F.silu(gate) * up).reshape([batch, length, -1]))


class Head(nn.Layer):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.scale, self.linear = new_scale(self, width), nn.Linear(width, words, bias_attr=False)

    def forward(self, states: Any) -> Any:
        return self.linear(Plain.norm(states, self.scale))


def llama(words: int, length: int, width: int, layers: int, splits_weights: bool = False) -> nn.Layer:
    is_split = splits_weights and paddle.distributed.is_initialized()
    embedding = (meta_parallel.VocabParallelEmbedding if is_split else nn.Embedding)(words, width)
    return nn.Sequential(embedding, *(Block(length, width, is_split) for _ in range(layers)), Head(words, width))


def _by_columns(inputs: int, outputs: int, is_split: bool) -> nn.Layer:
    if is_split:
        return meta_parallel.ColumnParallelLinear(inputs, outputs, has_bias=False, gather_output=False)
    return nn.Linear(inputs, outputs, bias_attr=False)


def _by_rows(inputs: int, outputs: int, is_split: bool) -> nn.Layer:
    if is_split:
        return meta_parallel.RowParallelLinear(inputs, outputs, has_bias=False, input_is_parallel=True)
    return nn.Linear(inputs, outputs, bias_attr=False)
