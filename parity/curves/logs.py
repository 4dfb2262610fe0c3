"""The lines in which Paddle's training suites log a step."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

Line = tuple[int, dict[str, str]]  # a step, counted from 0, and the text of each number by its name

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan|inf)"
_NAMED_NUMBER = re.compile(rf"(?<![\w/])([A-Za-z][\w/]*+)(?:\(\w+\))?'?: ?\[?({_NUMBER})\b", re.IGNORECASE)
_FIT_EPOCH = re.compile(r"Epoch (\d+)/\d+\s*$")


@dataclass(frozen=True)
class Suite:
    name: str
    pattern: str  # of a training step's line; its groups are numbers
    step: Callable[..., int]  # takes those numbers
    is_averaged: bool  # over the steps since the line before

    def lines(self, text: str) -> Iterator[Line]:
        pattern = re.compile(self.pattern)
        for line in text.splitlines():
            if match := pattern.search(line):
                yield self.step(*map(int, match.groups())), dict(_NAMED_NUMBER.findall(line))


class _ModelFit(Suite):
    def lines(self, text: str) -> Iterator[Line]:
        """A step's line does not tell its epoch, and those of an evaluation look the same."""
        epoch, length, is_training = 1, 0, True
        for line in text.splitlines():
            if match := _FIT_EPOCH.search(line):
                epoch, is_training = int(match[1]), True
            elif "Eval begin" in line or "Predict begin" in line:
                is_training = False
            elif is_training and (match := re.search(self.pattern, line)):
                length = int(match[2] or 0) or max(length, int(match[1]))
                yield self.step(epoch, length, int(match[1])), dict(_NAMED_NUMBER.findall(line))


_N = r"(\d{1,9})"
SUITES = (
    Suite("PaddleClas", rf"\[Train\]\[Epoch {_N}/\d+\]\[Iter: {_N}/{_N}\]", lambda e, i, n: (e - 1) * n + i, True),
    Suite("PaddleDetection", rf"Epoch: \[{_N}\] \[ *{_N}/{_N}\]", lambda e, i, n: e * n + i, True),
    Suite("PaddleSeg", rf"\[TRAIN\] epoch: \d+, iter: {_N}/", lambda i: i - 1, True),
    Suite("PaddleOCR", rf"epoch: \[\d+/\d+\], (?:global_step|iter): {_N}", lambda i: i - 1, True),
    Suite("PaddleNLP", rf"^(?!.*eval_loss).*global_step'?: {_N}", lambda i: i - 1, True),
    Suite("PaddleNLP", rf"global step:? {_N}", lambda i: i - 1, False),
    _ModelFit("Model.fit", rf"\bstep +{_N}(?:/{_N})?(?= \[| - )", lambda e, n, i: (e - 1) * n + i - 1, False),
)


def training_lines(text: str) -> tuple[Suite, list[Line]] | None:
    """The lines of the first suite that has any."""
    text = _COLOUR.sub("", text)
    return next(((suite, lines) for suite in SUITES if (lines := list(suite.lines(text)))), None)
