"""Four words predict the fifth."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn
from paddle.nn import functional as F


class NGram(nn.Layer):
    """One embedding is looked up four times, so its gradient is the sum of four."""

    def __init__(self, words: int, width: int, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.hidden = nn.Linear(4 * width, hidden)
        self.scores = nn.Linear(hidden, words)

    def forward(self, first: Any, second: Any, third: Any, fourth: Any) -> Any:
        context = paddle.concat([self.embedding(word) for word in (first, second, third, fourth)], axis=1)
        return self.scores(F.sigmoid(self.hidden(context)))
