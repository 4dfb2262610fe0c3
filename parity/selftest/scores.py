"""What a measurement records: a row for each faulty kernel, and one for each honest check."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from parity.errors import UsageError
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


def merged(files: Sequence[Path]) -> Scores:
    """The shards of one measurement, as `--json` wrote them."""
    parts = list(map(_read, dict.fromkeys(file.resolve() for file in files)))
    whole = Scores(parts[0].setting)
    for part in parts:
        if part.setting != whole.setting:
            raise UsageError(f"these files are of different measurements: {whole.setting} and {part.setting}")
        whole.faulty += part.faulty
        whole.honest += part.honest
        whole.lost += part.lost
    return whole


def _read(file: Path) -> Scores:
    try:
        document = json.loads(file.read_text(encoding="utf-8"))
        if document["format"] != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        faulty, honest = [Faulty(**row) for row in document["faulty"]], [Honest(**row) for row in document["honest"]]
        return Scores(document["setting"], faulty, honest, document["lost"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{file} is not what `parity selftest --json` writes: {error!r}") from None
