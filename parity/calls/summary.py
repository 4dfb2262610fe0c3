"""The only way from the records of calls to evidence."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter

from parity.calls.record import Reason, Record, Status
from parity.result import Mismatch
from parity.verdict.evidence import Evidence


class Summary:
    """Counts every record, and keeps no array, so that its memory does not grow with a run's length.

    Where one tensor of one sample goes wrong many times, it keeps the extreme mismatches: the first, the last and the
    worst. A known failure that covers those covers the rest.
    """

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.counts = Counter[Status]()
        self.ratio = 0.0
        self._mismatches: dict[Status, dict[object, list[Mismatch]]] = defaultdict(dict)
        self._not_judged: dict[Reason, dict[str, str]] = defaultdict(dict)  # what Paddle said, by sample
        self._conclusive: dict[str, bool] = {}  # by tensor
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        self.counts[record.status] += 1
        self.ratio = max(self.ratio, record.ratio)
        if record.reason:
            self._not_judged[record.reason][record.sample.name] = record.answer.unsupported
        for tensor, is_conclusive in record.conclusive.items():
            self._conclusive[tensor] = is_conclusive or self._conclusive.get(tensor, False)
        kept = self._mismatches[record.status]
        for mismatch in record.mismatches:
            key = _likeness(mismatch)
            kept[key] = extremes([*kept.get(key, ()), mismatch])

    @property
    def judged(self) -> int:
        return sum(self.counts[status] for status in (Status.RIGHT, Status.WRONG, Status.INHERITED))

    @property
    def vague(self) -> list[str]:
        """The tensors in which no call would have failed a wrong answer."""
        return [tensor for tensor, is_conclusive in self._conclusive.items() if not is_conclusive]

    @property
    def is_conclusive(self) -> bool:
        return bool(self.judged) and not self.vague

    @property
    def unsupported(self) -> dict[str, str]:
        """Why each sample that could not run could not."""
        return self._not_judged[Reason.NOT_IN_PADDLE] | self._not_judged[Reason.NOT_ON_DEVICE]

    def mismatches(self, status: Status) -> list[Mismatch]:
        return [mismatch for kept in self._mismatches[status].values() for mismatch in kept]

    def evidence(self, planned: int = 0) -> Evidence:
        """`planned` is the caller's own count of the calls, of which each must have left a record."""
        evidence = Evidence(
            right=self.counts[Status.RIGHT],
            wrong=self.mismatches(Status.WRONG),
            inherited=self.mismatches(Status.INHERITED),
            missing_kernel=self.mismatches(Status.MISSING_KERNEL),
            ratio=self.ratio if self.judged else None,
        )
        # A call that this Paddle refuses on any device is no gap in the test of one, unless it is all there is.
        if on_device := self._not_judged[Reason.NOT_ON_DEVICE]:
            evidence.not_run.append(self._not_run(on_device))
        elif anywhere := self._not_judged[Reason.NOT_IN_PADDLE]:
            (evidence.notes if self.judged else evidence.not_run).append(self._not_run(anywhere))
        if untried := len(self._not_judged[Reason.UNTRIED]):
            why = "since the first had cost processes and given no answer"
            evidence.notes.append(f"{untried} samples were not tried, {why}")
        if (unanswered := planned - self.counts.total()) > 0:
            evidence.undecided.append(f"{unanswered} of its {planned} samples have no result")
        if self.vague:
            evidence.undecided.append(f"the budget of {', '.join(self.vague)} would let zeros pass")
        return evidence

    def _not_run(self, reasons: dict[str, str]) -> str:
        first = next(iter(reasons.values()))
        return f"not run: {', '.join(reasons)} ({first})" if self.judged else first


def extremes(mismatches: Iterable[Mismatch]) -> list[Mismatch]:
    """Of those that are alike: the first, the largest, the furthest over its budget, and one of the last step."""
    groups: dict[object, list[Mismatch]] = defaultdict(list)
    for mismatch in mismatches:
        groups[_likeness(mismatch)].append(mismatch)
    measures = attrgetter("error"), attrgetter("share"), lambda mismatch: mismatch.step or 0
    chosen = ([alike[0], *(max(alike, key=measure) for measure in measures)] for alike in groups.values())
    return list(dict.fromkeys(mismatch for group in chosen for mismatch in group))


def _likeness(mismatch: Mismatch) -> object:
    return mismatch.sample, mismatch.tensor, mismatch.failure, mismatch.kernel, mismatch.slight
