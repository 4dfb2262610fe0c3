"""The shipped training and resume checks that a selection asks for."""

from __future__ import annotations

from collections.abc import Iterator

from parity.backends.cpu import cpu
from parity.cases.workloads import catalogue
from parity.checks.selection import Selection
from parity.checks.training.check import TrainingCheck


def plan_training(selection: Selection) -> Iterator[TrainingCheck]:
    return _plan(selection, "train")


def plan_resume(selection: Selection) -> Iterator[TrainingCheck]:
    return _plan(selection, "resume")


def _plan(selection: Selection, kind: str) -> Iterator[TrainingCheck]:
    settings = selection.settings
    # Whoever names a mode or a precision wants it run, not the quick level's sample of them.
    everything = settings.level == "full" or bool(settings.modes or settings.precisions)
    for entry in catalogue(settings):
        if entry.kind != kind or (settings.level == "smoke" and not entry.smoke):
            continue
        for target in selection.targets(entry.modes, entry.precisions):
            first_mode = settings.level != "smoke" or target.mode == target.backend.modes[0]
            if entry.applies(target) and (everything or (entry.quick(target) and first_mode)):
                yield TrainingCheck(
                    kind=kind,
                    name=entry.workload.name,
                    variant=entry.variant,
                    target=target,
                    workload=entry.workload,
                    saver=cpu(settings) if entry.on_cpu == "before" else None,
                    loader=cpu(settings) if entry.on_cpu == "after" else None,
                )
