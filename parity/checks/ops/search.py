"""The full level's search over shapes, strides, attributes and values. A find is shrunk, and tried first next time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import hypothesis
from hypothesis import strategies
from hypothesis.errors import Flaky, NoSuchExample, Unsatisfiable

from parity.cache import cache_dir
from parity.calls.record import Record, Status
from parity.cases.domains import STYLES
from parity.cases.generators import suitable
from parity.cases.op import Op
from parity.cases.recipes import (
    Recipe,
    attrs_label,
    is_included,
    realize,
    suits,
    takes_any_rank,
    tensors_of,
    typical_sizes,
)
from parity.checks.ops.trial import Trial
from parity.checks.seeding import only_the_seed
from parity.result import Mismatch

EXAMPLES = 40
FORMAT = 1
_MOST_FINDS = 4
_WORSE = 8  # times an error that was seen already, in budgets, is another fault
_MOST_ELEMENTS = 1 << 14


class Point(NamedTuple):
    """A place in the search space, as plain data. `settings` are positions in the op's own."""

    form: str
    settings: list[int]
    sizes: list[int]
    style: str
    layout: str
    seed: int

    def recipe(self, op: Op, grad: bool) -> Recipe | None:
        """This point's recipe, or None if the op has no such call or it is too large."""
        attrs = {name: value for index in self.settings for name, value in op.settings[index].items()}
        layout = self.layout if self.layout != "contiguous" else ""
        parts = [self.form, self.style, layout, attrs_label(attrs), f"search:{'x'.join(map(str, self.sizes))}"]
        recipe = Recipe(
            "/".join(filter(None, parts)), self.form, tuple(self.sizes), attrs, self.style, None, self.layout
        )
        if op.call_for(self.form, recipe.sizes, attrs) is None or not is_included(op, recipe.name, grad):
            return None
        return None if any(math.prod(tensor.shape) > _MOST_ELEMENTS for tensor in tensors_of(op, recipe)) else recipe


def search(trial: Trial, key: str, grad: bool) -> None:
    """Add to `trial` the smallest sample of each new way to go wrong. The first is kept in the cache until fixed.

    It goes on past what is wrong already, which may be a known failure. It never asks what is known, so that the run
    which a user accepts has found all that the next one will.
    """
    op, dtype = trial.op, trial.target.precision
    by_name = {recipe.name: recipe for recipe in suitable(op, dtype, "full", grad, "eager", leads=True)}
    seen = [(by_name[record.sample.name], record) for record in trial.wrong if record.sample.name in by_name]
    finds: list[tuple[Point, Recipe, Trial]] = []

    def is_new(point: Point) -> bool:
        recipe, attempt = point.recipe(op, grad), trial.empty_copy()
        near = [record for other, record in seen if recipe and _is_like(recipe, other)]
        if not recipe or any(record.answer.crashed for record in near):  # each crash costs a new process
            return False
        sample = realize(op, recipe, dtype, point.seed, grad)
        for record in attempt.add([sample]) if sample else ():
            if record.status is Status.RIGHT:
                trial.summary.add(record)
        if new := any(not _is_shown(mismatch, near) for record in attempt.wrong for mismatch in record.mismatches):
            finds.append((point, recipe, attempt))
        return new

    file = cache_dir() / "search" / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"
    points = _points(op, dtype, grad).filter(lambda point: point.recipe(op, grad) is not None)
    earlier, first = _recall(file, op), None
    for turn in range(_MOST_FINDS):
        if turn or not (earlier and is_new(earlier)):
            _find(points, is_new, f"{trial.pool.settings.seed} {key}")
        if not finds:
            break
        point, recipe, attempt = finds[-1]
        finds.clear()
        first = first or point
        seen += [(recipe, record) for record in attempt.wrong]
        for record in attempt.wrong:
            trial.keep(record)
    _keep(file, first)


@only_the_seed()
def _find(points: strategies.SearchStrategy[Point], is_new: Callable[[Point], bool], seed: str) -> None:
    settings = hypothesis.settings(max_examples=EXAMPLES, deadline=None, database=None, derandomize=False)
    with contextlib.suppress(NoSuchExample, Unsatisfiable, Flaky):  # a fault that comes and goes was still seen
        hypothesis.find(points, is_new, settings=settings, random=random.Random(seed))


def _is_like(recipe: Recipe, other: Recipe) -> bool:
    """Whether it has all that sets the other apart from the typical call, but for sizes."""
    searchable = not (other.aliasing or other.unused or 0 in other.sizes) and (other.frozen, other.upstream) == (
        None,
        1,
    )
    same_attrs = all(
        attrs_label({name: recipe.attrs.get(name)}) == attrs_label({name: attributes})
        for name, attributes in other.attrs.items()
    )
    same_values = other.style in ("typical", recipe.style) and other.layout in ("contiguous", recipe.layout)
    return searchable and recipe.form == other.form and same_attrs and same_values


def _is_shown(mismatch: Mismatch, records: Sequence[Record]) -> bool:
    """Whether one of these has the same tensor wrong in the same way, and about as far."""
    same = (
        other
        for record in records
        for other in record.mismatches
        if (other.tensor, other.failure) == (mismatch.tensor, mismatch.failure)
    )
    return any(mismatch.share <= _WORSE * other.share for other in same)


def _recall(file: Path, op: Op) -> Point | None:
    with contextlib.suppress(
        OSError, ValueError, TypeError, LookupError
    ):  # absent, damaged, or of an older declaration
        kept = json.loads(file.read_text())
        point = Point(**kept["point"])
        point.recipe(op, grad=False)
        return point if kept["format"] == FORMAT else None
    return None


def _keep(file: Path, point: Point | None) -> None:
    with contextlib.suppress(OSError):  # the verdict does not depend on it
        if point is None:
            file.unlink()
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps({"format": FORMAT, "point": point._asdict()}))


@strategies.composite
def _points(draw: strategies.DrawFn, op: Op, dtype: str, grad: bool) -> Point:
    form = draw(strategies.sampled_from(list(op.forms)))
    most = len(op.attrs) if isinstance(op.attrs, Mapping) else 1
    settings = (
        draw(strategies.lists(strategies.integers(0, len(op.settings) - 1), max_size=most)) if op.settings else []
    )
    rank = len(typical_sizes(op, form))
    if takes_any_rank(op, form) and not settings:  # an attribute may name any axis of the typical rank
        rank = draw(strategies.integers(*op.ranks))
    sizes = [draw(strategies.integers(1, min(9, op.largest))) for _ in range(rank)]
    if rank and draw(strategies.booleans()):
        sizes[draw(strategies.integers(0, rank - 1))] = draw(strategies.integers(1, min(1100, op.largest)))
    typical = Recipe("", form, tuple(sizes))
    styles = [style for style in ("typical", *STYLES) if suits(replace(typical, style=style), dtype, grad)]
    style = draw(strategies.sampled_from(styles))
    layout = draw(strategies.sampled_from(["contiguous", "transposed", "sliced"]))
    return Point(form, settings, sizes, style, layout, draw(strategies.integers(0, 255)))
