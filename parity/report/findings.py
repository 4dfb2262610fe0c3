"""Results grouped by what there is to do about them: one bad kernel that breaks eighty tests is one finding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from parity.cases.ops import is_named, naming_rank
from parity.families import ENTRIES
from parity.judge.causes import CAUSES, UNKNOWN
from parity.result import Action, Blame, Result, Severity, Verdict
from parity.vocabulary import PROGRAM, RUNTIME, kernel_of, sample_parts

_WORKLOADS = ("train", "resume")
_OF_THE_PROCESS = (CAUSES["sticky"], CAUSES["crashes"])


@dataclass(eq=False)
class Finding:
    cases: list[tuple[Result, Blame]] = field(default_factory=list)
    named: Sequence[str] = ()  # the ops that the user asked for

    @property
    def is_of_named_op(self) -> bool:
        return any(is_named(result.name, self.named) for result in self.results)

    @property
    def results(self) -> list[Result]:
        return list({id(result): result for result, _ in self.cases}.values())

    @property
    def _best(self) -> tuple[Result, Blame]:
        """The failure that says most: one with a cause and a reproducer, then the named op's or the kernel's own."""

        def merit(case: tuple[Result, Blame]) -> tuple[int, ...]:
            result, blame = case
            own = kernel_of(result.name, result.variant) == blame.subject
            told = blame.cause not in (None, UNKNOWN), blame.severity is Severity.ORDINARY, bool(blame.repro)
            return (
                result.name == blame.subject and result.kind == RUNTIME,
                *told,
                -naming_rank(result.name, self.named),
                result.blames[:1] == [blame],
                result.label == result.backend,
                result.kind == "op",
                own,
            )

        return max(self.cases, key=merit)

    @property
    def example(self) -> Result:
        return self._best[0]

    @property
    def blame(self) -> Blame:
        return self._best[1]

    @property
    def rerun(self) -> str:
        return self.blame.rerun or self.example.rerun

    @property
    def severity(self) -> Severity:
        return Severity.from_edges(blame.severity is Severity.EDGE for _, blame in self.cases)

    @property
    def workloads(self) -> list[str]:
        return list(dict.fromkeys(result.name for result in self.results if result.kind in _WORKLOADS))

    @property
    def subject(self) -> str:
        return self.blame.subject or _whole(self.example)

    @property
    def title(self) -> str:
        example, blame = self._best
        where = f"on {blame.card or example.label}{' (simulated)' * example.simulated}"
        if example.kind == "curves":
            return f"the curve of {example.name}"
        if example.verdict is Verdict.ERROR:
            return f"{example.name} could not be judged"
        if blame.action is Action.DECLARE:
            return f"{blame.cause} {where}"
        if blame.action is Action.REGISTER:
            return f"no kernel {blame.subject} {where}"
        if blame.subject and ENTRIES.match(blame.subject):
            return f"entry {blame.subject} {where}"
        return f"kernel {blame.subject} {where}" if blame.subject else f"{_whole(example)} {where}"

    @property
    def extent(self) -> str:
        results, workloads = self.results, len(self.workloads)
        precisions = ", ".join(dict.fromkeys(result.precision for result in results))
        checks = "check" if self.blame.action is Action.REGISTER else "failing check"
        broken = f"; it breaks {workloads} workload{'s' * (workloads > 1)}" if workloads else ""
        return f"{len(results)} {checks}{'s' * (len(results) > 1)}{precisions and ', in '}{precisions}{broken}"

    def to_json(self) -> dict[str, Any]:
        blame, is_trait = self.blame, self.blame.action is Action.DECLARE
        return {
            "title": self.title,
            "action": blame.action.value,
            "backend": blame.card or self.example.label,
            "kernel": None if is_trait else blame.subject,
            "declaration": f"parity_arithmetic = {blame.subject}" if is_trait else None,
            "cause": blame.cause,
            "evidence": blame.evidence,
            "severity": self.severity.value,
            "workloads": self.workloads,
            "repro": blame.repro,
            "rerun": self.rerun,
            "results": [result.id for result in self.results],
        }


def findings(results: Sequence[Result], named: Sequence[str] = ()) -> list[Finding]:
    """The findings, most urgent first.

    Those of the `named` ops lead, then those on ordinary inputs, then those that break most workloads and checks.
    """
    by_subject: dict[tuple[str, Action, str], dict[tuple[str | None, str], Finding]] = {}
    for result in sorted(results, key=_is_of_further_card):
        for blame in _blames(result):
            key = blame.action, blame.subject or f"{_whole(result)} "
            # What is wrong on the device's first card too is no finding of a further one.
            faults = by_subject.get((result.backend, *key)) or by_subject.setdefault(
                (blame.card or result.label, *key), {}
            )
            numbers = blame.numbers if blame.cause == UNKNOWN else ""
            faults.setdefault((blame.cause, numbers), Finding(named=named)).cases.append((result, blame))
    unranked = [finding for faults in by_subject.values() for finding in _distinct(list(faults.values()))]
    return sorted(unranked, key=_rank)


def _is_of_further_card(result: Result) -> bool:
    return any(
        label != result.backend for label in [blame.card for blame in result.blames if blame.card] or [result.label]
    )


def _whole(result: Result) -> str:
    """What is wrong where no one kernel is. Programs of any theme may meet one fault."""
    return "a chain of ops" if result.kind == PROGRAM else result.name


def _rank(finding: Finding) -> tuple[bool, bool, int, int]:
    is_edge = finding.severity is Severity.EDGE
    return not finding.is_of_named_op, is_edge, -len(finding.workloads), -len(finding.results)


def _blames(result: Result) -> list[Blame]:
    """A failure that was not diagnosed has only its own kernel to go by."""
    if result.verdict.failed and all(blame.action is Action.REGISTER for blame in result.blames):
        why, severity = result.diagnosis.get("evidence", ""), result.severity or Severity.ORDINARY
        own = Blame(Action.FIX, result.kernel, result.cause, why, severity, result.headline, repro=result.repro)
        only_lacks_kernel = result.kernel in {blame.subject for blame in result.blames} and not result.faults
        return result.blames if only_lacks_kernel else [own, *result.blames]
    return result.blames


def _distinct(faults: list[Finding]) -> Iterator[Finding]:
    """Yields one kernel's findings. A failure with no cause joins a finding that could have produced it."""
    named = [fault for fault in faults if fault.blame.cause not in (None, UNKNOWN, CAUSES["damages_process"])]
    others = sorted((fault for fault in faults if fault not in named), key=lambda finding: finding.blame.cause is None)
    for chain in sorted(filter(_shape, named), key=lambda finding: -len(_shape(finding))):
        if host := next(
            (other for other in named if other is not chain and _shape(other) and _shape(other) <= _shape(chain)), None
        ):
            host.cases += [
                (result, replace(blame, cause=host.blame.cause, repro=None)) for result, blame in chain.cases
            ]
            named.remove(chain)
    for nameless in others:
        if host := next((finding for finding in named if _could_explain(finding, nameless)), None):
            host.cases += nameless.cases
        else:
            named.append(nameless)
    return iter(named)


def _shape(finding: Finding) -> set[str]:
    """The parts of its shrunk program, if it is a chain's. A program that has them all has its fault too."""
    is_chain = finding.example.kind == PROGRAM and not finding.blame.subject
    return set(sample_parts(finding.blame.sample or "")) if is_chain else set()


def _could_explain(finding: Finding, nameless: Finding) -> bool:
    numbers, own_numbers = {blame.numbers for _, blame in finding.cases} - {""}, nameless.blame.numbers
    if not own_numbers:
        return nameless.blame.cause != CAUSES["damages_process"] or finding.blame.cause in _OF_THE_PROCESS
    in_range = finding.severity is Severity.ORDINARY or nameless.severity is Severity.EDGE
    of_any_sort = (
        numbers and "complex" not in {own_numbers, *numbers} and finding.blame.cause != CAUSES["integers_via_float"]
    )
    return in_range and bool(own_numbers in numbers or of_any_sort)
