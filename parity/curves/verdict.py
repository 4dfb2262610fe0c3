"""The evidence of a run's curve against its references', in numbers and in words."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.curves.curve import Curve, aligned
from parity.curves.noise import Comparison, Departure, compare
from parity.errors import UsageError
from parity.result import Mismatch
from parity.verdict.evidence import Evidence

_ALONE = "one reference shows no noise; give another --reference, or say with --rtol what share of the loss may differ"
_BURST = (
    "it scatters to both sides from step {}, as rounding alone can make a run do. The references have never parted, so "
    "they do not show how far. Add one that has, such as a run with its batches in another order, or give --rtol"
)
_SHORT = "the run has only {} points to compare, and the references go on; wait for more of it"
_FAR_APART = (
    "the references end so far apart that a doubled loss would pass; take ones from the same weights and batches"
)
_OTHER_START = (
    "the references differ from their first step on, so they have other weights or batches. "
    "One seed may draw other weights on another device"
)
_ROUNDING_AT_START = 0.01  # of the loss
_MOST_LOST = 0.1  # of a reference's points
_FEWEST_POINTS = 10
_IDENTICAL = (
    "the references are the same to the last digit, so they show none of the noise that rounding makes. "
    "Take one from another card, or with another order of adding"
)


def evidence_of(run: Curve, references: Sequence[Curve], rtol: float | None) -> Evidence:
    steps, rows = aligned([run, *references])
    usable = np.isfinite(rows[1:]).all(0)
    for curve, values in zip(references, rows[1:], strict=True):
        if np.mean(~np.isfinite(values)) > _MOST_LOST:
            raise UsageError(f"{curve.path} is no honest run: its loss is not finite at over a tenth of the steps")
    if not usable.any():
        raise UsageError("the references have no finite loss at any step that the runs share")
    finite, lost = usable & np.isfinite(rows[0]), _first_lost(run, references)
    evidence = Evidence(notes=_remarks(run, references, rows[1:, usable]))
    if finite.any():
        resolution = max(curve.resolution for curve in (run, *references))
        found = compare(rows[0, finite], rows[1:, finite], resolution, rtol)
        evidence = _with_comparison(evidence, found, steps[finite], run.series, len(references))
        if found.may_be_a_burst and rtol is None:
            evidence.wrong, evidence.undecided = [], [_BURST.format(evidence.wrong[0].step)]
        elif rtol is None and found.means.reach[-1] >= abs(found.means.centre[-1]) > resolution:
            evidence.undecided.append(_FAR_APART)
    if lost is not None and not any(mismatch.step is not None and mismatch.step < lost for mismatch in evidence.wrong):
        evidence.wrong = [Mismatch(run.series, step=lost, note=Departure.NOT_FINITE)]
        evidence.details["departure"] = Departure.NOT_FINITE
    if len(steps) < _FEWEST_POINTS and run.steps[-1] < min(curve.steps[-1] for curve in references) / 2:
        evidence.undecided.append(_SHORT.format(len(steps)))
    if len(references) == 1 and rtol is None:
        return replace(evidence, right=0, wrong=[], ratio=None, undecided=[_ALONE])
    return evidence


def watch_command(run: Curve, step: int) -> str:
    device = shlex.quote(run.backend or "DEVICE") + " --simulate" * (run.is_simulated and run.backend != "sim")
    return f"parity watch --device {device} --start {step} --stop -- {shlex.join(run.command or ['COMMAND'])}"


def _with_comparison(evidence: Evidence, found: Comparison, steps: np.ndarray, series: str, count: int) -> Evidence:
    means, points = found.means, found.points
    offset = (means.run[-1] - means.centre[-1]) / max(abs(means.centre[-1]), np.finfo(float).tiny)
    allowed = means.reach[-1] / max(abs(means.centre[-1]), np.finfo(float).tiny)
    size = (
        f"over its last {found.window} of {len(steps):,} points it is {_percent(offset, '+')} off the references' mean"
    )
    noise = f"; they agree to {_percent(found.agreement)}, and {_percent(allowed)} is allowed" if count > 1 else ""
    first, kind = found.departure or (None, None)
    shown = points if kind is Departure.SCATTER and points.first_outside is not None else means
    drawn = {"device": shown.run, "reference": shown.centre}
    drawn |= {"low": shown.centre - shown.reach, "high": shown.centre + shown.reach}
    details = {
        "curves": drawn,
        "steps": steps.tolist(),
        "window": 1 if shown is points else found.window,
        "departure": kind,
    }
    ratio = float(max(means.shares.max(), points.shares.max()))
    evidence = replace(evidence, right=len(steps), ratio=ratio, details=details, notes=[size + noise, *evidence.notes])
    if first is not None:
        band = points if points.shares[first] > 1 else means
        error, budget = abs(band.run[first] - band.centre[first]), band.reach[first]
        evidence.wrong = [Mismatch(series, float(error), float(budget), step=int(steps[first]), note=str(kind))]
        evidence.notes.append(f"at step {steps[first]} it is off by {error:.3g}, where {budget:.3g} is allowed")
    return evidence


def _percent(share: float, sign: str = "") -> str:
    return f"{100 * share:{sign}{'.2g' if abs(share) < 0.99 else '.0f'}}%"


def _first_lost(run: Curve, references: Sequence[Curve]) -> int | None:
    """Where the run's loss stops being finite. If the references lose theirs now and then, it may, about as often."""
    lost = ~np.isfinite(run.values)
    usual = max(np.mean(~np.isfinite(curve.values)) for curve in references)
    if lost.mean() <= 3 * usual and not lost[-1]:
        return None
    return int(run.steps[lost][0]) if lost.any() else None


def _remarks(run: Curve, references: Sequence[Curve], rows: np.ndarray) -> list[str]:
    remarks = [_IDENTICAL] if len(rows) > 1 and not np.ptp(rows, axis=0).any() else []
    if not run.is_averaged and run.steps[0] == 0 and np.ptp(rows[:, 0]) > _ROUNDING_AT_START * abs(rows[0, 0]):
        remarks.append(_OTHER_START)
    end = min(curve.steps[-1] for curve in references)
    if run.steps[-1] > end:
        remarks.append(f"steps {end + 1} to {run.steps[-1]} were not compared, since a reference ends before them")
    elif run.steps[-1] < 0.9 * end:
        remarks.append(f"the run ends at step {run.steps[-1]}, and the references go on to {end}")
    return remarks
