"""Sentiment of word sequences of different lengths, given as padded ids and lengths. Word 0 is the padding."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn


class Convolution(nn.Layer):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width, padding_idx=0)
        self.convolution = nn.Conv1D(width, width, 3, padding=1)
        self.head = nn.Linear(width, 2)

    def forward(self, ids: Any, lengths: Any) -> Any:
        states = paddle.tanh(self.convolution(self.embedding(ids).transpose([0, 2, 1])))
        return self.head(_pooled(states.transpose([0, 2, 1]), ids, lengths))


class Recurrent(nn.Layer):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width, padding_idx=0)
        self.lstm = nn.LSTM(width, width)
        self.head = nn.Linear(width, 2)

    def forward(self, ids: Any, lengths: Any) -> Any:
        states, _ = self.lstm(self.embedding(ids), sequence_length=lengths)
        return self.head(_pooled(states, ids, lengths))


def _pooled(states: Any, ids: Any, lengths: Any) -> Any:
    """The sum over a sentence's words, divided by the root of their number."""
    present = (ids > 0).astype(states.dtype).unsqueeze(2)
    return (states * present).sum(1) / paddle.sqrt(lengths.astype(states.dtype)).unsqueeze(1)
