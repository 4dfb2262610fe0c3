"""How accurate one op is on ordinary inputs, on the device and on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.calls.truth import Truth
from parity.cases.samples import Sample
from parity.judge.accuracy import ulp_errors
from parity.judge.compare import Expected
from parity.protocol import Answer

if TYPE_CHECKING:
    from parity.checks.ops.trial import Trial

_LARGEST = 1 << 15  # elements; a larger sample would cost the CPU's time, and tell little more
_KEPT = 256  # errors of each tensor, for the median


@dataclass
class _Errors:
    worst: float = 0.0
    worst_sample: str = ""
    kept: list[np.ndarray] = field(default_factory=list)

    def add(self, sample: Sample, wanted: Sequence[Expected], answer: Answer) -> None:
        for want, got in zip(wanted, answer.values or (), strict=False):
            if (errors := ulp_errors(want, got)).size:
                if errors.max() > self.worst:
                    self.worst, self.worst_sample = float(errors.max()), sample.name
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

    def add(self, trial: Trial, samples: Sequence[Sample], truths: Sequence[Truth], answers: Sequence[Answer]) -> None:
        """Measure a batch that the trial has judged. A sample that meets a bug of Paddle's own is left out."""
        faults = {each.sample for each in trial.faults()}
        excused = {each.sample for each in (*trial.inherited, *trial.wrong)} - faults
        measured = [
            (sample, wanted, answer)
            for sample, wanted, answer in zip(samples, truths, answers, strict=True)
            if isinstance(wanted, list) and answer.values and sample not in excused and _is_measured(sample)
        ]
        for sample, wanted, answer in measured:
            self.device.add(sample, wanted, answer)
        if self.device.kept and trial.target.backend.name != "cpu" and not trial.lab.settings.bundle:
            on_cpu = trial.eager_on_cpu([(sample, wanted) for sample, wanted, _ in measured])
            for (sample, wanted, _), answer in zip(measured, on_cpu, strict=True):
                self.cpu.add(sample, wanted, answer)

    def details(self) -> dict[str, Any]:
        """The figures for a result's details. It is empty if no floating-point output has one right value."""
        device = self.device.summary()
        return {"ulps": {"device": device, "cpu": self.cpu.summary()}} if device else {}


def _is_measured(sample: Sample) -> bool:
    return not (sample.is_edge or sample.aliasing or sample.not_on_cpu) and sample.size <= _LARGEST
