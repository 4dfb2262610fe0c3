"""The short summary at the end of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from parity.report.findings import findings
from parity.result import Result, Verdict

_MOST_FINDINGS = 10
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
    for finding in found[:_MOST_FINDINGS]:
        example = finding.example
        yield f"{finding.title}: {finding.extent}"
        yield f"  {example.verdict.upper()} {example.title}: {example.headline}"
        if example.cause:
            yield f"  cause: {example.cause}"
        if example.repro and folder:
            yield f"  reproducer: {folder / example.repro}"
    if len(found) > _MOST_FINDINGS:
        yield f"and {len(found) - _MOST_FINDINGS} more findings"
    if folder and results:
        yield f"report: {folder / 'report.html'}"


def errors(reasons: Sequence[str]) -> Iterator[str]:
    yield from (f"ERROR: {why}" for why in reasons[:_MOST_FINDINGS])
    if len(reasons) > _MOST_FINDINGS:
        yield f"and {len(reasons) - _MOST_FINDINGS} more errors"


def _backend(label: str, results: Sequence[Result]) -> Iterator[str]:
    counts = Counter(result.verdict for result in results)
    simulated = " (simulated)" if any(result.simulated for result in results) else ""
    yield f"{label}{simulated}: {', '.join(f'{counts[verdict]} {verdict}' for verdict in Verdict if counts[verdict])}"
    for verdict in (Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE):
        if untested := [result for result in results if result.verdict is verdict and not result.left_out]:
            more = f" (and {len(untested) - 1} more)" if len(untested) > 1 else ""
            yield f"  {verdict}: {untested[0].title}: {untested[0].headline[:_LONGEST_REASON]}{more}"
    if kernels := sorted({kernel for result in results for kernel in result.placement.fallback}):
        more = f" and {len(kernels) - _MOST_KERNELS} more" if len(kernels) > _MOST_KERNELS else ""
        yield f"  fell back to the CPU: {', '.join(kernels[:_MOST_KERNELS])}{more}"
