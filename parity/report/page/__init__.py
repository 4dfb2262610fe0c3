"""`report.html`: one file that works offline."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from parity.report import accuracy
from parity.report.document import PAGE, Report
from parity.report.findings import findings
from parity.report.sign_off import Part, SignOff, is_of_a_model, sign_off
from parity.result import Result, Verdict
from parity.verdict.exit import exit_status
from parity.vocabulary import PRECISIONS, abridged

# Worst first: a cell of the grid shows the worst verdict among its results.
_SEVERITY = (
    "crash",
    "timeout",
    "fail",
    "error",
    "known",
    "inherited",
    "fallback",
    "inconclusive",
    "unsupported",
    "pass",
)
_MOST_FINDINGS = 300
_MOST_POINTS = 500


def draw(report: Report, folder: Path) -> Path:
    """Write the page beside the report."""
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    results = report.results
    backends: dict[str, list[Result]] = {}
    for result in results:
        backends.setdefault(result.label, []).append(result)
    ranked = findings(results, report.named_ops)
    model = sign_off(report) if is_of_a_model(report) else None
    page = templates.get_template("page.html").render(
        report=report,
        state=_answer(report, model) if model else _state(report),
        model=model,
        environment=_without_losses(report.environment),
        severity=_SEVERITY,
        backends=[_backend(label, own) for label, own in backends.items()],
        findings=ranked[:_MOST_FINDINGS],
        more_findings=len(ranked[_MOST_FINDINGS:]),
        data={"severity": _SEVERITY, "precisions": PRECISIONS, "results": [_row(result) for result in results]}
        | {"accuracy": [accuracy.row(result) for result in results if accuracy.ulps_of(result) and result.verdict.ran]}
        | {"watched": [_watched(part) for part in (model.parts if model else ()) if part.losses]},
        accuracy_headings=accuracy.HEADINGS,
    )
    (folder / PAGE).write_text(page, encoding="utf-8", errors="replace")
    return folder / PAGE


def _state(report: Report) -> tuple[str, str]:
    """The outcome in a few words, and the verdict whose colour it has."""
    if failures := sum(result.verdict.failed for result in report.results):
        return f"{failures} of {len(report.results)} checks failed", "fail"
    if not report.finished:
        return "The run was cut short", "inconclusive"
    if report.errors:
        return f"{len(report.errors)} error{'s' * (len(report.errors) > 1)} outside the checks", "fail"
    if idle := exit_status(report.run).reasons or ([] if report.results else ["nothing ran on any backend"]):
        return idle[0].partition(": ")[0].replace("nothing", "Nothing", 1), "fail"
    passed = sum(result.verdict is Verdict.PASS for result in report.results)
    return f"No failure: {passed} of {len(report.results)} checks passed", "pass"


def _answer(report: Report, model: SignOff) -> tuple[str, str]:
    """Whether a model can be signed off."""
    status, reasons = exit_status(report.run)
    failed = [result for result in report.results if result.verdict.failed]
    if kernels := list(dict.fromkeys(result.kernel for result in failed if result.kernel)):
        return f"No: {abridged(kernels, 4)} {'are' if kernels[1:] else 'is'} wrong", "fail"
    if failed or report.errors:
        is_curve = failed and all(result.kind == "curves" for result in failed)
        return "No: the loss leaves the references' noise" if is_curve else "No: the run went wrong", "fail"
    if not report.finished:
        return "Not shown: the run was cut short", "inconclusive"
    if status or not report.results:
        return f"Not shown: {(reasons or ['nothing ran'])[0].partition(': ')[0]}", "inconclusive"
    but = f", but for {len(model.accepted)} that the known failures accept" if model.accepted else ""
    where = " (simulated)" if any(result.simulated for result in report.results) else ""
    return f"Yes: each check passed{but}{where}", "pass"


def _without_losses(value: Any) -> Any:
    """They are drawn, and would fill pages."""
    if isinstance(value, dict):
        return {name: _without_losses(inner) for name, inner in value.items() if name != "losses"}
    return list(map(_without_losses, value)) if isinstance(value, list) else value


def _watched(part: Part) -> dict[str, Any]:
    steps, losses = zip(*part.losses[:: math.ceil(len(part.losses) / _MOST_POINTS)], strict=True)
    return {"name": part.name, "curves": {"steps": steps, "device": list(map(_point, losses))}}


def _backend(label: str, results: Sequence[Result]) -> dict[str, Any]:
    return {
        "label": label,
        "simulated": any(result.simulated for result in results),
        "counts": Counter(result.verdict.value for result in results),
        "fallbacks": Counter(kernel for result in results for kernel in result.placement.fallback).most_common(),
        "allowed": sorted({result.details["arithmetic"] for result in results if "arithmetic" in result.details}),
    }


def _row(result: Result) -> list[Any]:
    """A list and not an object, since there may be 50,000."""
    text = result.describe(most=4)[:1500] if result.verdict is not Verdict.PASS or result.notes else ""
    ratio = float(f"{result.ratio:.2g}") if result.ratio is not None and math.isfinite(result.ratio) else None
    name = f"{result.name} {result.variant}".strip()
    label = f"{result.label} (simulated)" if result.simulated else result.label
    where = [result.kind, name, label, result.mode, result.precision]
    return [*where, result.verdict.value, result.kernel or "", ratio, text, _curves(result)]


def _curves(result: Result) -> dict[str, Any] | None:
    if not (curves := result.details.get("curves")):
        return None
    stride = max(math.ceil(len(curves["device"]) / _MOST_POINTS), 1)
    lines = {name: [_point(value) for value in values[::stride]] for name, values in curves.items()}
    extras = {name: result.details.get(name) for name in ("reload", "paddle_rule", "timing", "window")}
    steps = result.details.get("steps") if result.kind == "curves" else None
    left = result.mismatches[0].step if result.kind == "curves" and result.mismatches else None
    return {**lines, **extras, "left": left, "steps": list(steps or range(len(curves["device"])))[::stride]}


def _point(value: Any) -> float | None:
    return float(f"{float(value):.9g}") if math.isfinite(float(value)) else None
