"""Turning one test function into a test for each check, or for each backend, mode and precision."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import pytest

from parity.backends.base import Target
from parity.checks.base import Check
from parity.checks.selection import Selection
from parity.errors import UsageError
from parity.vocabulary import (
    AMP,
    BACKENDS,
    FLOATS,
    MODES,
    OP_MODES,
    OTHER_DTYPES,
    PRECISIONS,
    mode_named,
    precision_named,
)

if TYPE_CHECKING:
    from parity.checks.call_lists import Calls

Plan = Callable[[Selection], Iterable["Check | Calls"]]

_USUAL = ("float32", "float16", "bfloat16", "O1", "O2")


def each(plan: Plan) -> pytest.MarkDecorator:
    """Run the test once for each check of the plan, which it takes as `check`."""
    return pytest.mark.parity_plan(plan=plan)


def parametrize(metafunc: pytest.Metafunc, selection: Selection) -> None:
    if marker := metafunc.definition.get_closest_marker("parity_plan"):
        settings = selection.settings
        only_ops = settings.ops or settings.sample or settings.bundle or settings.cases
        checks = (check for check in marker.kwargs["plan"](selection) if check.kind == "op" or not only_ops)
        rows = [pytest.param(check.target, check, id=check.id, marks=_marks(check.target)) for check in checks]
        metafunc.parametrize(("parity_target", "check"), rows, indirect=["parity_target"])
        return
    # A user's test is of the kind whose method it calls, so that `-m "npu and train"` finds it.
    kinds = [kind for kind in ("op", "train", "infer") if kind in metafunc.function.__code__.co_names]
    targets = _targets(metafunc, selection, kinds)
    rows = [pytest.param(target, id=target.id, marks=_marks(target, *kinds)) for target in targets]
    metafunc.parametrize("parity_target", rows, indirect=True)


def _targets(metafunc: pytest.Metafunc, selection: Selection, kinds: list[str]) -> Iterable[Target]:
    marker = metafunc.definition.get_closest_marker("parity")
    asked = (
        {name: [value] if isinstance(value, str) else value for name, value in marker.kwargs.items()} if marker else {}
    )
    if marker and (marker.args or set(asked) - {"modes", "precisions"}):
        raise UsageError("the parity marker takes only the keywords modes and precisions")
    settings = selection.settings
    usual = PRECISIONS if settings.precisions else (*FLOATS, *AMP) if settings.level == "full" else _USUAL
    unfit: tuple[str, ...] = AMP if kinds == ["op"] else OTHER_DTYPES if kinds == ["train"] else ()
    precisions = [precision_named(name) for name in asked.get("precisions", usual)]
    modes = [mode_named(name) for name in asked.get("modes", OP_MODES if kinds == ["op"] else MODES)]
    if kinds == ["infer"]:  # a predictor has one mode, and no AMP
        modes, unfit = ["static"], (*AMP, *OTHER_DTYPES, "float64")
        precisions = precisions if settings.precisions or "precisions" in asked else ["float32"]
    return selection.targets(modes, [name for name in precisions if name not in unfit])


def _marks(target: Target, *kinds: str) -> list[pytest.MarkDecorator]:
    return [getattr(pytest.mark, name) for name in (target.backend.name, *kinds) if name in (*BACKENDS, *kinds)]
