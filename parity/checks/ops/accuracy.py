"""How accurate one op is on ordinary inputs, on the device and on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.calls.record import Record, Status
from parity.calls.reference import LiveCpu
from parity.cases.samples import Sample
from parity.checks.ops.trial import Trial
from parity.judge.accuracy import ulp_errors
from parity.protocol.ops import Answer
from parity.vocabulary import HALVES

_LARGEST = 1 << 15  # elements; a larger sample would cost the CPU's time, and tell little more
_KEPT = 256  # errors of each tensor, for the median


@dataclass
class _Errors:
    worst: float = 0.0
    worst_sample: str = ""
    kept: list[np.ndarray] = field(default_factory=list)

    def add(self, record: Record, answer: Answer) -> None:
        for want, got in zip(record.expected, answer.values or (), strict=False):
            if (errors := ulp_errors(want, got)).size:
                if errors.max() > self.worst:
                    self.worst, self.worst_sample = float(errors.max()), record.sample.name
                self.kept.append(errors[np.linspace(0, errors.size - 1, min(errors.size, _KEPT)).astype(int)])

    def summary(self) -> dict[str, Any] | None:
        if not self.kept:
            return None
        median = float(np.quantile(np.concatenate(self.kept), 0.5, method="higher"))
        return {"worst": self.worst, "typical": median, "worst_sample": self.worst_sample}


@dataclass
class AccuracyMeter:
    device: _Errors = field(default_factory=_Errors)
    cpu: _Errors = field(default_factory=_Errors)

    def add(self, trial: Trial, records: Sequence[Record]) -> None:
        """Measure a batch that the trial has judged. A sample that meets a bug of Paddle's own is left out."""
        faults = trial.faults(with_known=True)
        counted = (record for record in records if record.status is Status.RIGHT or record in faults)
        measured = [record for record in counted if record.answer.values and _is_measured(record.sample)]
        for record in measured:
            self.device.add(record, record.answer)
        if self.device.kept and trial.target.backend.name != "cpu" and isinstance(cpu := trial.reference, LiveCpu):
            ask = cpu.from_float32 if trial.target.precision in HALVES else cpu.nearest
            for record, answer in zip(measured, ask(measured, "eager"), strict=True):
                self.cpu.add(record, answer)

    def details(self) -> dict[str, Any]:
        """The figures for a result's details. It is empty if no floating-point output has one right value."""
        device = self.device.summary()
        return {"ulps": {"device": device, "cpu": self.cpu.summary()}} if device else {}


def _is_measured(sample: Sample) -> bool:
    return not (sample.is_edge or sample.aliasing or sample.not_on_cpu) and sample.size <= _LARGEST
