"""Which of a check's mismatches the known failures cover."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from parity.known.entries import Entry
from parity.result import Failure, Mismatch, Subject

ON_THE_CPU = ("cpu", "onednn")
# An entry with no `failure` lists only a training run's first wrong step. Later steps get this much more room.
_AT_LATER_STEPS = 4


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
        self._on_device = subject.backend not in ON_THE_CPU  # the CPU is the reference, and no vendor's to fix
        own = [entry for entry in known if entry.concerns(subject)]
        self._withheld = [entry for entry in own if entry.withheld and self._on_device]
        self._own = [entry for entry in own if entry not in self._withheld]

    def why_withheld(self, sample: str) -> str:
        """The reason why this sample must not be put to the device, if there is one."""
        return next((entry.reason for entry in self._withheld if entry.matches({"sample": sample})), "")

    def needs_audit(self, mismatch: Mismatch) -> bool:
        """Whether its only excuse holds if the kernels of its call are right, and it is not known if they are."""
        covering = self._covering(mismatch, "fail") if self._on_device and mismatch.kernels_right is None else []
        return bool(covering) and all(entry.audited for entry in covering)

    def _covering(self, mismatch: Mismatch, verdict: str) -> list[Entry]:
        entries = (entry for entry in self._own if not (entry.audited and mismatch.kernels_right is False))
        return [entry for entry in entries if entry.covers(mismatch, verdict)]

    def accepts(self, gap: Mismatch) -> bool:
        """Whether an entry names this gap. Only one that leaves a check inconclusive can be accepted."""
        return gap.failure is Failure.INCONCLUSIVE and any(entry.is_narrow for entry in self.triage([gap]).entries)

    def triage(self, mismatches: Sequence[Mismatch]) -> Triage:
        triage, verdict = Triage(), _stated_verdict(mismatches)
        first_by_tensor = {mismatch.tensor: mismatch for mismatch in reversed(mismatches) if mismatch.step is not None}
        for mismatch in mismatches:
            matching = self._covering(mismatch, verdict)
            limits = {
                entry: _limit(entry, mismatch, first_by_tensor.get(mismatch.tensor, mismatch)) for entry in matching
            }
            if allowing := next((entry for entry in matching if mismatch.size <= limits[entry]), None):
                kernel = mismatch.kernel or allowing.kernel
                triage.excused.append(replace(mismatch, known=True, kernel=kernel, repeatable=allowing.repeatable))
                triage.entries.append(allowing)
            else:
                outgrown = [
                    f"worse than the error of {limit:.3g} known from {entry.source}" for entry, limit in limits.items()
                ]
                triage.new.append(replace(mismatch, known=False, outgrown=next(iter(outgrown), "")))
                triage.notes += outgrown
        if triage.new and triage.excused:
            triage.notes.append(f"only the first {len(triage.new)} of these are new; the rest are known")
        triage.notes = list(dict.fromkeys(triage.notes))
        return triage


def _stated_verdict(mismatches: Sequence[Mismatch]) -> str:
    """What an entry's key `verdict` is matched with: `crash` or `timeout` if nothing else went wrong."""
    lost = [mismatch.failure for mismatch in mismatches if mismatch.failure.lost_worker]
    others = [mismatch for mismatch in mismatches if mismatch.failure.of_device and not mismatch.failure.lost_worker]
    return (Failure.TIMEOUT if Failure.TIMEOUT in lost else Failure.CRASH).value if lost and not others else "fail"


def _limit(entry: Entry, mismatch: Mismatch, first: Mismatch) -> float:
    if entry.errors and not entry.is_narrow and mismatch.step != first.step and first.budget:
        return entry.limit(mismatch) * _AT_LATER_STEPS * max(mismatch.budget / first.budget, 1)
    return entry.limit(mismatch)
