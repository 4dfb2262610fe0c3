"""The checks of programs that a selection asks for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from parity.backends.base import Backend, Target
from parity.checks.programs.check import ProgramCheck
from parity.checks.selection import Selection
from parity.programs.generate import THEMES
from parity.programs.program import JIT_LOAD, PREDICTOR
from parity.vocabulary import FLOATS, MODES

# The programs of each theme at the quick level, by mode and export. One takes 30 times as long in SOT as in eager mode.
_COUNTS: dict[tuple[str, str], dict[str, int]] = {
    ("eager", ""): {**dict.fromkeys(THEMES, 50), "views": 150, "fusions": 120},
    ("to_static", ""): {**dict.fromkeys(THEMES, 4), "views": 3, "control": 5, "fusions": 8},
    ("to_static", JIT_LOAD): {"control": 2, "fusions": 3},
    ("to_static", PREDICTOR): {"indexing": 3, "control": 3, "fusions": 12, "catalogue": 3},
    ("sot", ""): {"control": 3, "fusions": 3, "histories": 3},
    ("static", ""): {"indexing": 4, "fusions": 8, "catalogue": 5},
}
_IN_OTHER_DTYPES = 8  # times fewer
_AT_FULL = 10  # times more


def plan_programs(selection: Selection) -> Iterator[ProgramCheck]:
    settings = selection.settings
    if settings.level == "smoke" and not settings.search:
        return
    for backend in (backend for backend in selection.backends if backend.dispatches_kernels):
        checks = list(_checks(replace(selection, backends=[backend]), backend))
        yield from (replace(check, seconds=settings.search / len(checks)) for check in checks)


def _checks(selection: Selection, backend: Backend) -> Iterator[ProgramCheck]:
    settings = selection.settings
    is_full, searches = settings.level == "full", settings.level == "full" or bool(settings.search)
    for target in selection.targets(MODES, FLOATS):
        is_usual = target.precision == "float32" or bool(settings.precisions)
        if not (is_usual or is_full or (target.mode, target.precision) == ("eager", "float16")):
            continue
        for export, counts in _counts(target, everywhere=searches).items():
            is_left_out = backend.for_inference and export != PREDICTOR and not settings.modes
            for theme, count in () if is_left_out else counts.items():
                count = max(count * (_AT_FULL if is_full else 1) // (1 if is_usual else _IN_OTHER_DTYPES), 2)
                yield ProgramCheck(name=theme, variant=export, target=target, count=count, searches=searches)


def _counts(target: Target, everywhere: bool) -> dict[str, dict[str, int]]:
    """A predictor is given its precision and not a model in it, so only float32 is exported for one."""
    by_export = {export: counts for (mode, export), counts in _COUNTS.items() if mode == target.mode}
    if target.precision != "float32":
        by_export.pop(PREDICTOR, None)
    if everywhere and target.mode == "sot":
        by_export[""] = dict.fromkeys(THEMES, 3)
    return by_export
