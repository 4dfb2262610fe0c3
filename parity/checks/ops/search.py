"""The full level's search over shapes, strides, attributes and values. A find is shrunk, and tried first next time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import random
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import hypothesis
from hypothesis import strategies
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky, NoSuchExample, Unsatisfiable

from parity.cache import cache_dir
from parity.cases.domains import STYLES
from parity.cases.generators import Recipe, realize, spelt, suits, takes_any_rank, tensors_of, typical_sizes, wanted
from parity.cases.op import Op
from parity.checks.ops.trial import Trial

EXAMPLES = 40
FORMAT = 1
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
        """None where the op has no such call, or it is too large."""
        attrs = {name: value for index in self.settings for name, value in op.settings[index].items()}
        layout = self.layout if self.layout != "contiguous" else ""
        parts = [self.form, self.style, layout, spelt(attrs), f"search:{'x'.join(map(str, self.sizes))}"]
        recipe = Recipe(
            "/".join(filter(None, parts)), self.form, tuple(self.sizes), attrs, self.style, None, self.layout
        )
        if op.call_for(self.form, recipe.sizes, attrs) is None or not wanted(op, recipe.name, grad):
            return None
        return None if any(math.prod(each.shape) > _MOST_ELEMENTS for each in tensors_of(op, recipe)) else recipe


def search(trial: Trial, key: str, grad: bool) -> None:
    """Add the smallest wrong sample that can be found to `trial`. It is kept in the cache under `key` until fixed."""
    op, dtype = trial.op, trial.target.precision
    finds: list[tuple[Point, Trial]] = []

    def is_wrong(point: Point) -> bool:
        recipe, attempt = point.recipe(op, grad), trial.afresh()
        if sample := recipe and realize(op, recipe, dtype, point.seed, grad):
            attempt.add([sample])
        trial.judged += attempt.judged
        if attempt.wrong:
            finds.append((point, attempt))
        return bool(attempt.wrong)

    file = cache_dir() / "search" / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"
    if not ((earlier := _recall(file, op)) and is_wrong(earlier)):
        set_hypothesis_home_dir(cache_dir() / "hypothesis")
        settings = hypothesis.settings(max_examples=EXAMPLES, deadline=None, database=None, derandomize=False)
        points = _points(op, dtype, grad).filter(lambda point: point.recipe(op, grad) is not None)
        with contextlib.suppress(NoSuchExample, Unsatisfiable, Flaky):  # a fault that comes and goes was still seen
            hypothesis.find(
                points, is_wrong, settings=settings, random=random.Random(f"{trial.lab.settings.seed} {key}")
            )
    _keep(file, finds[-1][0] if finds else None)
    for _, attempt in finds[-1:]:
        trial.wrong += attempt.wrong
        trial.ratio = max(trial.ratio, attempt.ratio)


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
    styles = [each for each in ("typical", *STYLES) if suits(replace(typical, style=each), dtype, grad)]
    style = draw(strategies.sampled_from(styles))
    layout = draw(strategies.sampled_from(["contiguous", "transposed", "sliced"]))
    return Point(form, settings, sizes, style, layout, draw(strategies.integers(0, 255)))
