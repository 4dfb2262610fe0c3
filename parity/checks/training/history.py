"""What a run leaves for its report: a few numbers a step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.protocol.training import LOSS_SCALE, StepRecord

WARM_UP = 5  # steps of each process that timing leaves out


@dataclass
class History:
    samples_per_step: int
    losses: list[float] = field(default_factory=list)
    series: dict[str, list[float]] = field(default_factory=dict)  # rates and the loss scale
    metrics: list[dict[str, Any]] = field(default_factory=list)
    _timed: int = 0
    _seconds: dict[str, float] = field(default_factory=lambda: {"reader": 0.0, "step": 0.0})

    def add(self, record: StepRecord, timed: bool) -> None:
        self.losses.append(record.losses["loss"])
        scale = {key: np.sum(value) for key, value in record.state.items() if key == LOSS_SCALE}
        for key, value in {**record.rates, **scale}.items():
            self.series.setdefault(key, []).append(float(value))
        if timed:
            self._timed += 1
            self._seconds["reader"] += record.reader_seconds
            self._seconds["step"] += record.step_seconds

    def timing(self) -> dict[str, float]:
        if not self._timed:
            return {}
        return {
            "reader_seconds": self._seconds["reader"] / self._timed,
            "step_seconds": self._seconds["step"] / self._timed,
            "samples_per_second": self.samples_per_step * self._timed / sum(self._seconds.values()),
        }
