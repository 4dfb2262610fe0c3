"""The loss of every step of a script, for `parity curves`."""

from __future__ import annotations

import time
from typing import Any, Callable, Sequence

import numpy as np
import paddle

from parity.protocol.recording import Losses
from parity.worker.recording.intercept import wrap

_SECONDS_KEPT = 1.0  # reading a loss waits for the device, so many are read at once


class LossLog:
    """A step's loss is the sum of the scalars on which it called `backward`, before any loss scaling."""

    def __init__(self, write: Callable[[Losses], None]) -> None:
        self._write, self._written = write, time.monotonic()
        self._unread: dict[int, list] = {}
        self._scaled: tuple[str, Any] = "", None  # the name of the scaled loss, and the loss
        wrap(paddle.amp.grad_scaler.AmpScaler, "scale", self._scale)

    def take(self, step: int, losses: Sequence) -> None:
        name, unscaled = self._scaled
        scalars = (loss for loss in losses if np.prod(loss.shape) == 1 and _has_value(loss))
        kept = [unscaled if getattr(loss, "name", None) == name else _detached(loss) for loss in scalars]
        if kept:
            self._unread.setdefault(step, []).extend(kept)

    def flush(self, at_once: bool = False) -> None:
        if self._unread and (at_once or time.monotonic() > self._written + _SECONDS_KEPT):
            unread, self._unread, self._written = self._unread, {}, time.monotonic()
            self._write(Losses(list(unread), np.array([sum(loss.item() for loss in own) for own in unread.values()])))

    def drop(self) -> None:
        self._unread = {}

    def _scale(self, scale: Callable, *args: Any, **kwargs: Any) -> Any:
        scaled, loss = scale(*args, **kwargs), [*args, *kwargs.values()][1]
        if isinstance(scaled, paddle.Tensor) and scaled is not loss:
            self._scaled = scaled.name, loss.detach()
        return scaled


def _has_value(loss: Any) -> bool:
    """A stage of a pipeline frees its output before the backward pass."""
    return not isinstance(loss, paddle.Tensor) or loss._is_initialized()


def _detached(loss: Any) -> Any:
    return loss.detach() if isinstance(loss, paddle.Tensor) else loss
