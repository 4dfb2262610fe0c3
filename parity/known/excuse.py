"""Which of a check's mismatches the known failures cover."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from parity.known.entries import Entry
from parity.result import Failure, Mismatch, Subject

# An entry with no `failure` lists only a training run's first wrong step. Later steps get this much more room.
_AT_LATER_STEPS = 4
GROWN = "worse than the error"  # how the note begins on a known failure that has grown


@dataclass
class Triage:
    """A check's mismatches, sorted into those that are new and those that a known failure excuses."""

    new: list[Mismatch] = field(default_factory=list)
    excused: list[Mismatch] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)  # the one that covers each of `excused`
    notes: list[str] = field(default_factory=list)

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(entry.reason for entry in self.entries))


class Excuses:
    """The known failures that concern one check."""

    def __init__(self, subject: Subject, known: Sequence[Entry]) -> None:
        self._own = [entry for entry in known if entry.concerns(subject)]
        on_cpu = subject._replace(backend="cpu", mode="eager")
        unrepeatable = (entry for entry in known if not entry.repeatable and subject != on_cpu)
        self._unrepeatable = [entry for entry in unrepeatable if entry.concerns(on_cpu)]

    def cannot_compare(self, mismatch: Mismatch) -> bool:
        """Whether the CPU is listed as returning uninitialized memory here, which nothing can be compared with."""
        return mismatch.failure.has_result and any(entry.covers(mismatch, "fail") for entry in self._unrepeatable)

    def accepts(self, gap: Mismatch) -> bool:
        """Whether an entry names this gap. Only one that leaves a check inconclusive can be accepted."""
        return gap.failure is Failure.INCONCLUSIVE and any(entry.is_narrow for entry in self.triage([gap]).entries)

    def triage(self, mismatches: Sequence[Mismatch]) -> Triage:
        triage, verdict = Triage(), _stated_verdict(mismatches)
        first_by_tensor = {each.tensor: each for each in reversed(mismatches) if each.step is not None}
        for mismatch in mismatches:
            matching = [entry for entry in self._own if entry.covers(mismatch, verdict)]
            limits = {
                entry: _limit(entry, mismatch, first_by_tensor.get(mismatch.tensor, mismatch)) for entry in matching
            }
            if allowing := next((entry for entry in matching if mismatch.size <= limits[entry]), None):
                triage.excused.append(replace(mismatch, known=True, kernel=mismatch.kernel or allowing.kernel))
                triage.entries.append(allowing)
            else:
                triage.new.append(replace(mismatch, known=False))
                triage.notes += [f"{GROWN} of {limits[x]:.3g} known from {x.source}" for x in matching]
        if triage.new and triage.excused:
            triage.notes.append(f"only the first {len(triage.new)} of these are new; the rest are known")
        triage.notes = list(dict.fromkeys(triage.notes))
        return triage


def _stated_verdict(mismatches: Sequence[Mismatch]) -> str:
    """What an entry's key `verdict` is matched with: `crash` or `timeout` if nothing else went wrong."""
    lost = [each.failure for each in mismatches if each.failure.lost_worker]
    others = [each for each in mismatches if each.failure.of_device and not each.failure.lost_worker]
    return (Failure.TIMEOUT if Failure.TIMEOUT in lost else Failure.CRASH).value if lost and not others else "fail"


def _limit(entry: Entry, mismatch: Mismatch, first: Mismatch) -> float:
    if entry.errors and not entry.is_narrow and mismatch.step != first.step and first.budget:
        return entry.limit(mismatch) * _AT_LATER_STEPS * max(mismatch.budget / first.budget, 1)
    return entry.limit(mismatch)
