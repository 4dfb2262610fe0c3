"""A decoder block that predicts the next token."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F


class Decoder(nn.Layer):
    def __init__(self, words: int, length: int, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.embedding = nn.Embedding(words, width)
        self.positions = self.create_parameter([length, width])
        self.norms = nn.LayerList([nn.LayerNorm(width) for _ in range(3)])
        self.to_qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, words)
        self.register_buffer("causal", paddle.to_tensor(np.triu(np.full((length, length), -8192, "float32"), 1)))

    def forward(self, ids: Any) -> Any:
        states = self.embedding(ids) + self.positions
        states = states + self.dropout(self.attend(self.norms[0](states)))
        states = states + self.dropout(self.feed_forward(self.norms[1](states)))
        return self.head(self.norms[2](states))

    def attend(self, states: Any) -> Any:
        _, length, width = states.shape
        size = width // self.heads
        by_head = self.to_qkv(states).reshape([-1, length, self.heads, 3 * size]).transpose([0, 2, 1, 3])
        query, key, value = paddle.split(by_head, 3, axis=-1)
        scores = paddle.matmul(query, key, transpose_y=True) * size**-0.5
        mixed = paddle.matmul(F.softmax(scores + self.causal.astype(scores.dtype)), value)
        return self.mix(mixed.transpose([0, 2, 1, 3]).reshape([-1, length, width]))


def optimizer(parameters: list, warm_up: int) -> Any:
    rate = paddle.optimizer.lr.LinearWarmup(0.01, warmup_steps=warm_up, start_lr=0.001, end_lr=0.01)
    clip = nn.ClipGradByGlobalNorm(0.5)
    return paddle.optimizer.AdamW(rate, parameters=parameters, weight_decay=0.1, grad_clip=clip)
