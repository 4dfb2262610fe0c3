"""What a measurement records: a row for each faulty kernel, and one for each honest check."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from parity.runner.process import WorkerLost
from parity.selftest.peers import PEERS

FORMAT = 1
OURS = "parity"
OP_RULES = (OURS, *PEERS)
LOSS_CURVE = "atol=0.01"
TRAINING_RULES = (OURS, LOSS_CURVE)
TRAINING = "training"  # stands where an op check has its level
PLAIN, PYTORCH = "plain", "PyTorch"  # sim with nothing planted, and the one implementation that is not ours
LISTED = "PyTorch, listed"  # its samples in pytorch/differences.toml, on which an alarm is no false one


@dataclass
class Faulty:
    kind: str
    spec: str
    name: str  # of the op or workload that ran it
    held_out: bool
    changed: bool  # whether any output differed from the honest device's
    caught: dict[str, list[str]]  # the rules that caught it, by level


@dataclass
class Honest:
    implementation: str
    check: str
    level: str
    held_out: bool
    verdict: str = ""
    samples: int = 0
    alarms: dict[str, int] = field(default_factory=dict)  # samples, by rule
    messages: list[str] = field(default_factory=list)  # of our own alarms

    @property
    def false_alarm(self) -> bool:
        return bool(self.messages) and self.implementation != LISTED


@dataclass
class Scores:
    setting: dict[str, Any]  # versions, the seed and the size of the population
    faulty: list[Faulty] = field(default_factory=list)
    honest: list[Honest] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # the jobs that a worker did not live through, with nothing planted

    def add(self, job: Job) -> None:
        try:
            for row in job.run():
                self.faulty.append(row) if isinstance(row, Faulty) else self.honest.append(row)
        except WorkerLost as error:
            self.lost.append(f"{job.label}: {str(error).splitlines()[0]}")

    def document(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


@dataclass(frozen=True)
class Job:
    """One step of the progress bar."""

    label: str
    run: Callable[[], Iterable[Faulty | Honest]]
