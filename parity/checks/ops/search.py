"""The full level's search over shapes, strides, attributes and values. Hypothesis shrinks a find, and replays it."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import hypothesis
from hypothesis import strategies
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.database import DirectoryBasedExampleDatabase
from hypothesis.errors import Flaky, NoSuchExample, Unsatisfiable

from parity.cache import cache_dir
from parity.cases.domains import STYLES
from parity.cases.generators import (
    Recipe,
    realize,
    spelt,
    suits,
    takes_any_rank,
    tensors_of,
    typical_sizes,
    wanted,
)
from parity.cases.op import Op
from parity.checks.ops.trial import Trial

EXAMPLES = 40
_MOST_ELEMENTS = 1 << 14


def search(trial: Trial, key: str, grad: bool) -> None:
    """Add the smallest wrong sample that can be found to `trial`. Finds are kept in the cache, under `key`."""
    op, dtype, seed = trial.op, trial.target.precision, trial.lab.settings.seed
    latest: list[Trial] = []

    def is_wrong(drawn: tuple[Recipe, int]) -> bool:
        sample = realize(op, drawn[0], dtype, drawn[1], grad)
        attempt = trial.afresh()
        if sample is not None:
            attempt.add([sample])
        trial.judged += attempt.judged
        trial.ratio = max(trial.ratio, 0 if attempt.inherited or attempt.wrong else attempt.ratio)
        if attempt.wrong:
            latest[:] = [attempt]
        return bool(attempt.wrong)

    set_hypothesis_home_dir(cache_dir() / "hypothesis")
    settings = hypothesis.settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=DirectoryBasedExampleDatabase(cache_dir() / "search"),
        derandomize=False,
        phases=[hypothesis.Phase.reuse, hypothesis.Phase.generate, hypothesis.Phase.shrink],
        verbosity=hypothesis.Verbosity.quiet,
    )
    cases = strategies.tuples(_recipes(op, dtype, grad), strategies.integers(0, 255))
    # A fault that comes and goes cannot be shrunk, but it was seen.
    with contextlib.suppress(NoSuchExample, Unsatisfiable, Flaky):
        hypothesis.find(
            cases, is_wrong, settings=settings, random=random.Random(f"{seed} {key}"), database_key=key.encode()
        )
    for attempt in latest:
        trial.wrong += attempt.wrong
        trial.ratio = max(trial.ratio, attempt.ratio)


@strategies.composite
def _recipes(draw: strategies.DrawFn, op: Op, dtype: str, grad: bool) -> Recipe:
    form = draw(strategies.sampled_from(list(op.forms)))
    attrs = draw(_attributes(op))
    rank = len(typical_sizes(op, form))
    # The attributes' values are for the typical rank, and may name any of its axes.
    if takes_any_rank(op, form) and not attrs:
        rank = draw(strategies.integers(*op.ranks))
    sizes = [draw(strategies.integers(1, min(9, op.largest))) for _ in range(rank)]
    if rank and draw(strategies.booleans()):
        sizes[draw(strategies.integers(0, rank - 1))] = draw(strategies.integers(1, min(1100, op.largest)))
    recipe = Recipe("", form, tuple(sizes), attrs)
    styles = [each for each in ("typical", *STYLES) if suits(replace(recipe, style=each), dtype, grad)]
    style = draw(strategies.sampled_from(styles))
    layout = draw(strategies.sampled_from(["contiguous", "transposed", "sliced"]))
    elements = [math.prod(each.shape) for each in tensors_of(op, recipe)]
    hypothesis.assume(op.call_for(form, recipe.sizes, attrs) is not None and max(elements, default=0) <= _MOST_ELEMENTS)
    parts = [form, style, layout != "contiguous" and layout, spelt(attrs), f"search:{'x'.join(map(str, sizes))}"]
    name = "/".join(part for part in parts if part)
    hypothesis.assume(wanted(op, name) and (not grad or wanted(op, f"grad/{name}")))
    return replace(recipe, name=name, style=style, layout=layout)


def _attributes(op: Op) -> strategies.SearchStrategy[dict[str, Any]]:
    if not isinstance(op.attrs, Mapping):
        return strategies.sampled_from([{}, *op.settings])
    return strategies.fixed_dictionaries(
        {}, optional={k: strategies.sampled_from(list(v)) for k, v in op.attrs.items()}
    )
