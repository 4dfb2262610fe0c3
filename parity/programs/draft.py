"""A program while it is being written. Each statement is evaluated at once, so the next can fit what there is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any, TypeVar

import numpy as np

from parity.cases.domains import Domain, real
from parity.judge.formats import FORMATS, numpy_dtype
from parity.programs.ground import Ground
from parity.programs.program import Call, Program, is_float
from parity.programs.tensors import Invalid, Tensor
from parity.programs.truth import Evaluation, parts_of_history

BATCH = 5  # no other axis has this size, so a later call can change all that have it
Sizes = Sequence[int]
Item = TypeVar("Item")


class Draft:
    """All choices are made through `random.randrange`, which Hypothesis can stand behind."""

    def __init__(self, outline: Program, ground: Ground, random: Random) -> None:
        self.ground, self._random = ground, random
        self.call: Call = outline.calls[0]
        self.has_gradients, self._has_later_calls = outline.has_gradients, len(outline.calls) > 1
        self.declarations: dict[str, str] = {}
        self.frozen: set[str] = set()
        self.arrays: dict[str, np.ndarray] = {}
        self.domains: dict[str, Domain] = {}
        self.names: list[str] = []  # of all tensors, in order
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self._values = np.random.default_rng(random.randrange(1 << 30))
        self._shape = set(parts_of_history(outline))
        self.evaluation = Evaluation(replace(outline, declarations=self.declarations), ground.arithmetic, self._note)
        self.evaluation.begin(replace(self.call, grad=self.has_gradients))

    def below(self, count: int) -> int:
        return self._random.randrange(count)

    def one_in(self, count: int) -> bool:
        return self.below(count) == count - 1

    def pick(self, items: Sequence[Item]) -> Item:
        if not items:
            raise Invalid("nothing fits")
        return items[self.below(len(items))]

    def sizes(self, rank: int | None = None) -> list[int]:
        rank = self.pick([2, 2, 2, 3, 3, 1, 4]) if rank is None else rank
        first = [BATCH] if self._has_later_calls else [BATCH, 3, 2, 1, 4]
        return [self.pick([3, 2, 4, 3, 2, 1] if axis else first) for axis in range(rank)]

    def __getitem__(self, name: str) -> Tensor:
        return self.evaluation.tensor(name)

    def floats(self, fits: Callable[[Tensor], Any] = lambda tensor: True) -> list[str]:
        return [name for name in self.names if self[name].dtype == self.call.dtype and fits(self[name])]

    def recent(self, fits: Callable[[Tensor], Any] = lambda tensor: True) -> str:
        """A float tensor, and more often than not the last one that was computed."""
        names = self.floats(fits)
        computed = [name for name in names if name.startswith("v")]
        return self.pick(names if not computed or self.one_in(2) else computed[-1:])

    def operand(self, sizes: Sizes) -> str:
        """A float tensor of these sizes. It is an old one if it can be, so that tensors have several readers."""
        names = self.floats(lambda tensor: tensor.shape == list(sizes))
        return self.pick(names) if names and not self.one_in(3) else self.given(sizes)

    def given(self, sizes: Sizes, domain: Domain = real, dtype: str = "", prefix: str = "", grad: bool = True) -> str:
        """A new input or parameter, or with the prefix `self.b` a buffer."""
        dtype = dtype or domain.dtype or self.call.dtype
        may_be_weight = dtype == self.call.dtype and BATCH not in sizes and bool(sizes)
        name = f"{prefix or ('self.w' if may_be_weight and self.one_in(2) else 'x')}{next(self._numbers)}"
        self.arrays[name], self.domains[name] = self.drawn(domain, sizes, dtype), domain
        if not grad or self.one_in(6):
            self.frozen.add(name)
        wants = self.has_gradients and is_float(self.arrays[name]) and name not in self.frozen and "self.b" not in name
        self.evaluation.give(name, self.arrays[name], wants)
        self.names.append(name)
        return name

    def drawn(self, domain: Domain, sizes: Sizes, dtype: str) -> np.ndarray:
        if dtype not in FORMATS or domain.source:
            return domain.draw(self._values, tuple(sizes), dtype)
        return np.asarray(np.round(domain.draw(self._values, tuple(sizes), "float64"), 3)).astype(numpy_dtype(dtype))

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def add(self, statement: str, *defined: str) -> None:
        """Raises if the statement means nothing, or if the ground is to be kept off."""
        shape = set(self._shape)
        try:
            self.evaluation.execute(statement)
        except Exception:
            self._shape = shape
            raise
        self.lines.append(statement)
        self.names += [name for name in defined if isinstance(self.evaluation.scope[name], Tensor)]

    def assign(self, expression: str) -> str:
        """Returns the variable that holds the expression, or its last part if it has several."""
        name = self.variable()
        self.add(f"{name} = {expression}", name)
        if isinstance(parts := self.evaluation.scope[name], list):
            del self.lines[-1]
            names = [self.variable() for _ in parts]
            self.add(f"{', '.join(names)}, = {expression}", *names)
            return names[-1]
        return name

    def _note(self, part: str) -> None:
        if part not in self._shape:
            self._shape.add(part)
            self.ground.require_open(self._shape)
