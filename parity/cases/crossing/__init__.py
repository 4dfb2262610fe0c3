"""Samples that change several things at once, since a real slip sits in a branch: one rank with one flag.

They come in rounds, each of which adds to those before. Shapes and attributes are crossed first on ordinary, packed
values. So a device that mishandles NaN or strides, or lists that as known, still has every branch tried.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from parity import store
from parity.cases.crossing.covering import Row, extend
from parity.cases.crossing.space import Space
from parity.cases.domains import HIGH_BITS
from parity.cases.op import Op
from parity.cases.ops import is_shipped
from parity.cases.recipes import Recipe
from parity.vocabulary import FLOATS

SINGLES, PAIRS, TRIPLES = 1, 2, 3  # how many factors are crossed: the strength of a covering array


def crossed(op: Op, strength: int, dtype: str | None = None, grad: bool = False) -> Iterator[Recipe]:
    """Recipes in which every combination of the values of any `strength` factors occurs that the op has.

    With no dtype, they cross only shapes and attributes.
    """
    space, seen = _space(op), set[str]()
    for round in range(SINGLES, strength + 1):
        rows = [(row, dict[str, Any]()) for row in _of_structure(op, round)]
        if dtype and round > SINGLES:  # the generators try each sort of contents alone
            contents = space.contents(_styles(dtype, grad), grad)
            rows += [(row, contents) for row in _with_contents(op, round, _styles(dtype, grad), grad)]
        for recipe in (space.recipe(row, contents) for row, contents in rows):
            if recipe and recipe.name not in seen:
                seen.add(recipe.name)
                yield recipe


def _styles(dtype: str, grad: bool) -> tuple[str, ...]:
    """The classes of values."""
    if dtype in FLOATS:
        return ("ties", "wide") if grad else ("ties", "wide", "nan", "-inf")
    if dtype == "bool" or dtype.startswith("complex"):
        return ("zeros", "same-sign")
    return ("zeros", "wide", *[HIGH_BITS] * (dtype == "int64"))


@lru_cache(maxsize=8)
def _space(op: Op) -> Space:
    return Space(op)


@lru_cache(maxsize=32)
def _of_structure(op: Op, strength: int) -> list[Row]:
    def compute() -> list[Row]:
        space = _space(op)
        before = [row for round in range(SINGLES, strength) for row in _of_structure(op, round)]
        return extend(before, [*map(len, space.structure.values())], strength, space.validity({}))

    return _kept(op, f"{strength}", compute)


@lru_cache(maxsize=32)
def _with_contents(op: Op, strength: int, styles: Sequence[str], grad: bool) -> list[Row]:
    def compute() -> list[Row]:
        space = _space(op)
        contents = space.contents(styles, grad)
        plain = (0,) * len(contents)
        before = [row + plain for round in range(SINGLES, strength + 1) for row in _of_structure(op, round)]
        before += [row for round in range(PAIRS, strength) for row in _with_contents(op, round, styles, grad)]
        sizes = [*map(len, space.structure.values()), *map(len, contents.values())]
        return extend(before, sizes, strength, space.validity(contents, grad))

    return _kept(op, f"{strength} {styles} {grad}", compute)


def _kept(op: Op, key: str, compute: Callable[[], list[Row]]) -> list[Row]:
    """Finding the rows evaluates the definition many times, so those of the shipped ops are kept between runs."""
    if not is_shipped(op):
        return compute()
    key = f"crossing {op.name} {key}"
    if (rows := store.read(key, seed=0)) is None:
        store.write(key, 0, rows := compute())
    return rows
