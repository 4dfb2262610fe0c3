"""Covering arrays: few rows, in which each combination of values of a few factors occurs.

The libraries for this need their constraints as rules on partial rows. Ours are known only by trying a whole call.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

Row = tuple[int, ...]  # the position of each factor's value; 0 is the plainest
_CANDIDATES = 32
_TRIED = 6  # of the best candidates, before the plain ones


def extend(rows: Sequence[Row], sizes: Sequence[int], strength: int, is_valid: Callable[[Row], bool]) -> list[Row]:
    """The valid rows to add, so that each combination of the values of any `strength` factors is in one.

    `sizes` has each factor's number of values. A combination is given up only if it is invalid among plain values, and
    stays so when any one other factor changes.
    """
    combinations, random = _Combinations(sizes, strength), np.random.default_rng(0)
    covered, added = np.zeros(combinations.count, bool), list[Row]()
    covered[combinations.numbers_in(np.array([(0,) * len(sizes), *rows]))] = True
    # The largest groups of factors come first, since the smaller ones then fit into their rows.
    while not covered[requested := int(covered.argmin())]:
        fixed = combinations.values(requested)
        candidates = random.integers(0, sizes, (_CANDIDATES, len(sizes)))
        candidates[:, list(fixed)] = list(fixed.values())
        ranked = candidates[np.argsort(covered[combinations.numbers_in(candidates)].sum(1), kind="stable")]
        best = list(map(tuple, ranked.tolist()))
        row = next(filter(is_valid, best[:_TRIED]), None) or _grown(fixed, best[0], sizes, is_valid)
        if row:
            covered[combinations.numbers_in(np.array([row]))] = True
            added.append(row)
        covered[requested] = True
    return added


def _grown(fixed: dict[int, int], goal: Row, sizes: Sequence[int], is_valid: Callable[[Row], bool]) -> Row | None:
    """The plainest valid row with these values, moved towards `goal` as far as it stays valid."""
    row = next(filter(is_valid, _plainest(fixed, sizes)), None)
    for factor, value in enumerate(goal):
        if row and not row[factor] and is_valid(moved := _with(row, factor, value)):
            row = moved
    return row


def _plainest(fixed: dict[int, int], sizes: Sequence[int]) -> Iterator[Row]:
    yield (plain := tuple(fixed.get(factor, 0) for factor in range(len(sizes))))
    for factor, size in enumerate(sizes):
        yield from (_with(plain, factor, value) for value in range(1, size) if factor not in fixed)


def _with(row: Row, factor: int, value: int) -> Row:
    return (*row[:factor], value, *row[factor + 1 :])


class _Combinations:
    """Numbers each combination of values of each group of `strength` factors."""

    def __init__(self, sizes: Sequence[int], strength: int) -> None:
        varying = [factor for factor, size in enumerate(sizes) if size > 1]
        groups = itertools.combinations(varying, min(strength, len(varying)))
        self._groups = sorted(groups, key=lambda group: -math.prod(sizes[factor] for factor in group))
        self._shapes = [[sizes[factor] for factor in group] for group in self._groups]
        self._starts = np.cumsum([0, *map(math.prod, self._shapes)])
        self._strides = np.zeros((len(sizes), len(self._groups)), int)
        for column, (group, shape) in enumerate(zip(self._groups, self._shapes, strict=True)):
            self._strides[list(group), column] = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        self.count = int(self._starts[-1])

    def numbers_in(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of the combinations in each row."""
        return rows @ self._strides + self._starts[:-1]

    def values(self, number: int) -> dict[int, int]:
        """The combination with this number, as each factor's value."""
        group = int(np.searchsorted(self._starts, number, "right")) - 1
        values = np.unravel_index(number - self._starts[group], self._shapes[group])
        return dict(zip(self._groups[group], map(int, values), strict=True))
