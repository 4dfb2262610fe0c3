"""The short summary at the end of a run."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from parity.cases.ops import is_named, naming_rank
from parity.report import accuracy
from parity.report.findings import Finding, findings
from parity.result import Action, Result, Severity, Verdict
from parity.vocabulary import MODES, abridged

_MOST_FINDINGS = 40
_MOST_ERRORS = 10
_MOST_INHERITED, _MOST_INHERITED_UNNAMED = 5, 2
_MOST_NAMED = 8
_MOST_LEFT_OUT = 40
_MOST_ROWS = 60
_LONGEST_REASON = 200
_LEGACY_NAME = re.compile(r"_(raw|infer|with_xshape)(_grad)?$")  # only the legacy executors launch these


def summary(
    results: Sequence[Result], absent: Mapping[str, str], folder: Path | None, named_ops: Sequence[str] = ()
) -> Iterator[str]:
    if named_ops:
        yield from _accuracy(results, named_ops)
    for label in dict.fromkeys(result.label for result in results):
        yield from _backend(label, [result for result in results if result.label == label])
    for name, why in absent.items():
        yield f"{name} was left out: {why}"
    left_out = list(dict.fromkeys(result.left_out for result in results if result.left_out))
    yield from (f"not checked: {why}" for why in left_out[:_MOST_LEFT_OUT])
    if len(left_out) > _MOST_LEFT_OUT:
        yield f"and {len(left_out) - _MOST_LEFT_OUT} more were not checked; the report has them all"
    yield from _inherited([result for result in results if result.verdict is Verdict.INHERITED], named_ops, folder)
    asked_for = [result.repro for result in results if result.repro and not result.verdict.failed]
    yield from (f"reproducer: {folder / repro}" for repro in asked_for[:_MOST_ERRORS] if folder)
    ranked = findings(results, named_ops)
    for number, finding in enumerate(ranked[:_MOST_FINDINGS], 1):
        yield from _finding(number, finding, folder)
    if len(ranked) > _MOST_FINDINGS:
        yield f"and {len(ranked) - _MOST_FINDINGS} more findings"
    if folder and results:
        yield f"report: {folder / 'report.html'}"
    yield from _to_do(ranked)


def unlaunched(by_backend: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for label, kernels in by_backend.items():
        if kernels:
            names = abridged(sorted(kernels, key=lambda kernel: bool(_LEGACY_NAME.search(kernel))), _MOST_LEFT_OUT)
            yield f"not tested on {label}, which registers them, since no check was seen to launch them: {names}"


def _accuracy(results: Sequence[Result], named_ops: Sequence[str]) -> Iterator[str]:
    """Yields the accuracy of the ops that were named. If only a kernel was, of all the ops that launch it."""
    of_ops = [result for result in results if result.kind == "op"]
    rows = [op for op in of_ops if is_named(op.name, named_ops)] or of_ops
    rows.sort(key=lambda x: (naming_rank(x.name, named_ops), x.name, len(x.variant), x.label, MODES.index(x.mode)))
    if rows:
        yield "errors on ordinary inputs, in units in the last place (one rounding is 0.5; compare with the CPU's):"
        yield from (f"  {line}" for line in accuracy.lines(rows[:_MOST_ROWS]))
    if len(rows) > _MOST_ROWS:
        yield f"  and {len(rows) - _MOST_ROWS} more rows; --parity-report DIR writes them all"
    if others := [name for name in dict.fromkeys(op.name for op in of_ops) if name not in {row.name for row in rows}]:
        yield f"also checked, since they launch the same kernels: {abridged(others, _MOST_NAMED)}"


def _inherited(results: Sequence[Result], named_ops: Sequence[str], folder: Path | None) -> Iterator[str]:
    """Yields each op that inherits a bug once, since its dtypes and modes mostly inherit the same one."""
    by_op: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: naming_rank(result.name, named_ops)):
        by_op.setdefault(f"{result.name} {result.variant}".strip(), []).append(result)
    if by_op:
        yield "inherited: wrong just as Paddle's CPU is. That fails no run, but match the mathematics and not the CPU."
    most = _MOST_INHERITED if named_ops else _MOST_INHERITED_UNNAMED
    for name, own in list(by_op.items())[:most]:
        inputs = list(
            dict.fromkeys(mismatch.sample for result in own for mismatch in result.mismatches if mismatch.sample)
        )
        reasons = dict.fromkeys(reason for result in own for reason in result.details.get("cpu_bugs", ()))
        yield f"  {name}" + (f", on the inputs {abridged(inputs, _MOST_NAMED)}" if inputs else "")
        yield from (f"    why: {why[:_LONGEST_REASON]}" for why in reasons or map(str, own[0].mismatches[:1]))
        if named_ops and own[0].rerun and not own[0].repro and name == next(iter(by_op)):
            yield f"    for a reproducer: {own[0].rerun}" + ("" if folder else " --parity-report=rerun")
    if len(by_op) > most:
        others = abridged(list(by_op)[most:], _MOST_NAMED)
        yield f"  and {len(by_op) - most} more; --parity-op NAME explains one: {others}"


def _finding(number: int, finding: Finding, folder: Path | None) -> Iterator[str]:
    example, blame = finding.example, finding.blame
    seen = blame.seen.partition("\n")[0][:_LONGEST_REASON]
    remark = " (edge inputs only)" if finding.severity is Severity.EDGE else ""
    yield f"{number}. {finding.title}: {finding.extent}{remark}"
    yield f"  {example.verdict.upper()} {example.title}: {seen}"
    if blame.cause and blame.action is Action.FIX:
        yield f"  cause: {blame.cause}"
    yield from [f"  {mismatch.outgrown}" for mismatch in example.mismatches if mismatch.outgrown][:1]
    if blame.repro and folder:
        yield f"  reproducer: {folder / blame.repro}"
    if finding.rerun:
        yield f"  rerun: {finding.rerun}"


def _to_do(ranked: Sequence[Finding]) -> Iterator[str]:
    def subjects(action: Action, *severities: Severity) -> list[str]:
        chosen = (finding for finding in ranked if finding.blame.action is action and finding.severity in severities)
        return list(dict.fromkeys(finding.subject for finding in chosen))

    first, declarations = subjects(Action.FIX, Severity.ORDINARY), subjects(Action.DECLARE, *Severity)
    steps = {
        "fix first (wrong on ordinary inputs)": abridged(first, _MOST_NAMED),
        "register, since Paddle cannot do without": abridged(subjects(Action.REGISTER, *Severity), _MOST_NAMED),
        "declare, if the hardware is meant to be so": f"parity_arithmetic = {' '.join(declarations)}"
        if declarations
        else "",
        "then fix (wrong only on NaN, infinities, subnormals, empty or huge inputs)": abridged(
            subjects(Action.FIX, Severity.EDGE), _MOST_NAMED
        ),
    }
    if ranked:
        yield "what to do:"
    yield from (f"  {step}: {what}" for step, what in steps.items() if what)


def errors(reasons: Sequence[str]) -> Iterator[str]:
    yield from (f"ERROR: {why}" for why in reasons[:_MOST_ERRORS])
    if len(reasons) > _MOST_ERRORS:
        yield f"and {len(reasons) - _MOST_ERRORS} more errors"


def _backend(label: str, results: Sequence[Result]) -> Iterator[str]:
    counts = Counter(result.verdict for result in results)
    simulated = " (simulated)" if any(result.simulated for result in results) else ""
    verdicts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
    yield f"{label or 'the loss curve'}{simulated}: {verdicts}"
    for verdict in (Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE):
        if untested := [result for result in results if result.verdict is verdict and not result.left_out]:
            more = f" (and {len(untested) - 1} more)" if len(untested) > 1 else ""
            yield f"  {verdict}: {untested[0].title}: {untested[0].headline[:_LONGEST_REASON]}{more}"
    if kernels := sorted({kernel for result in results for kernel in result.placement.fallback}):
        yield f"  kernels that fell back to the CPU: {abridged(kernels, _MOST_NAMED)}"
