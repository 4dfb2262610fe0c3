"""The short summary at the end of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from parity.report.findings import Finding, findings
from parity.result import Action, Result, Severity, Verdict

_MOST_FINDINGS = 40
_MOST_ERRORS = 10
_MOST_KERNELS = 8
_MOST_LEFT_OUT = 40
_LONGEST_REASON = 200


def summary(results: Sequence[Result], absent: Mapping[str, str], folder: Path | None) -> Iterator[str]:
    for label in dict.fromkeys(result.label for result in results):
        yield from _backend(label, [result for result in results if result.label == label])
    for name, why in absent.items():
        yield f"{name} was left out: {why}"
    left_out = list(dict.fromkeys(result.left_out for result in results if result.left_out))
    yield from (f"not checked: {why}" for why in left_out[:_MOST_LEFT_OUT])
    if len(left_out) > _MOST_LEFT_OUT:
        yield f"and {len(left_out) - _MOST_LEFT_OUT} more were not checked; the report has them all"
    found = findings(results)
    for number, finding in enumerate(found[:_MOST_FINDINGS], 1):
        yield from _finding(number, finding, folder)
    if len(found) > _MOST_FINDINGS:
        yield f"and {len(found) - _MOST_FINDINGS} more findings"
    if folder and results:
        yield f"report: {folder / 'report.html'}"
    yield from _to_do(found)


def _finding(number: int, finding: Finding, folder: Path | None) -> Iterator[str]:
    example, blame = finding.example, finding.blame
    seen = blame.seen.partition("\n")[0][:_LONGEST_REASON]
    yield f"{number}. {finding.title}: {finding.extent}" + " (edge inputs only)" * (finding.severity is Severity.EDGE)
    yield f"  {example.verdict.upper()} {example.title}: {seen}"
    if blame.cause and blame.action is Action.MEND:
        yield f"  cause: {blame.cause}"
    if blame.repro and folder:
        yield f"  reproducer: {folder / blame.repro}"


def _to_do(found: Sequence[Finding]) -> Iterator[str]:
    def subjects(action: Action, *severities: Severity) -> list[str]:
        chosen = (each for each in found if each.blame.action is action and each.severity in severities)
        return list(dict.fromkeys(each.blame.subject or each.example.name for each in chosen))

    first, declarations = subjects(Action.MEND, Severity.ORDINARY), subjects(Action.DECLARE, *Severity)
    steps = {
        "mend, since ordinary inputs go wrong": _some(first),
        "register, since Paddle cannot do without": _some(subjects(Action.REGISTER, *Severity)),
        "declare, if the hardware is meant to be so": f"parity_arithmetic = {' '.join(declarations)}"
        * bool(declarations),
        "then mend, for NaN, infinities, subnormals, empty or huge inputs": _some(subjects(Action.MEND, Severity.EDGE)),
    }
    if found:
        yield "what to do:"
    yield from (f"  {step}: {what}" for step, what in steps.items() if what)


def _some(kernels: Sequence[str]) -> str:
    more = f" and {len(kernels) - _MOST_KERNELS} more" if len(kernels) > _MOST_KERNELS else ""
    return ", ".join(kernels[:_MOST_KERNELS]) + more


def errors(reasons: Sequence[str]) -> Iterator[str]:
    yield from (f"ERROR: {why}" for why in reasons[:_MOST_ERRORS])
    if len(reasons) > _MOST_ERRORS:
        yield f"and {len(reasons) - _MOST_ERRORS} more errors"


def _backend(label: str, results: Sequence[Result]) -> Iterator[str]:
    counts = Counter(result.verdict for result in results)
    simulated = " (simulated)" if any(result.simulated for result in results) else ""
    yield f"{label}{simulated}: {', '.join(f'{counts[verdict]} {verdict}' for verdict in Verdict if counts[verdict])}"
    for verdict in (Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE):
        if untested := [result for result in results if result.verdict is verdict and not result.left_out]:
            more = f" (and {len(untested) - 1} more)" if len(untested) > 1 else ""
            yield f"  {verdict}: {untested[0].title}: {untested[0].headline[:_LONGEST_REASON]}{more}"
    if kernels := sorted({kernel for result in results for kernel in result.placement.fallback}):
        yield f"  fell back to the CPU: {_some(kernels)}"
