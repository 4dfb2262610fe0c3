"""The factors in which an op's calls differ, read from its declaration, and the recipe for one choice of each."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from parity.cases.crossing import arguments
from parity.cases.crossing.covering import Row
from parity.cases.domains import Shape
from parity.cases.op import Op, Tensor
from parity.cases.recipes import (
    Recipe,
    attrs_label,
    is_included,
    realize,
    reason_for,
    takes_any_rank,
    tensors_of,
    typical_sizes,
)
from parity.cases.samples import EXTREME, FROZEN, leaves
from parity.judge.tracked import Tracked, plain
from parity.vocabulary import CROSSED, FLOATS

_AS_DECLARED: Any = object()
# Which of the axes that broadcast have size one, from an axis and their number.
_ONES: tuple[Callable[[int, int], bool] | None, ...] = (
    None,
    lambda axis, count: axis == 0,
    lambda axis, count: axis == count - 1,
    lambda axis, count: 0 < axis < count - 1,
)


class Space:
    """Each factor is a list of values, of which the first is as in the typical call.

    The factors of *structure* come first: the form, ranks, sizes of one, broadcasts and attributes. The `contents`
    follow: the style of the values, the layout, and the tensor that is frozen.
    """

    def __init__(self, op: Op) -> None:
        self._op, first = op, next(iter(op.forms))
        self._tensors = tensors_of(op, Recipe("", first, typical_sizes(op, first, op.ranks[1])))
        self._broadcasting = [position for position, tensor in enumerate(self._tensors) if tensor.broadcasts]
        self.structure: dict[Any, Sequence[Any]] = dict(self._of_shapes()) | dict(self._of_attributes())
        self._recipes: dict[Row, Recipe | None] = {}
        self._evaluated: dict[Row, bool] = {}

    def contents(self, styles: Sequence[str], grad: bool) -> dict[Any, Sequence[Any]]:
        wanting = _differentiable(self._tensors)
        has_styles = any(tensor.domain.source is None for tensor in self._tensors)
        return {
            "style": ["typical", *(styles if has_styles else ())],
            "layout": ["contiguous", *(("transposed", "sliced") if self._tensors else ())],
            "frozen": [None, *(wanting if grad and len(wanting) > 1 else ())],
        }

    def recipe(self, row: Row, contents: Mapping[Any, Sequence[Any]]) -> Recipe | None:
        """The recipe of a row, or None if one of its values does not apply to the others."""
        structure = row[: len(self.structure)]
        if structure not in self._recipes:
            self._recipes[structure] = self._structured(_chosen(self.structure, structure))
        recipe, chosen = self._recipes[structure], _chosen(contents, row[len(structure) :])
        if recipe is None:
            return None
        recipe = replace(recipe, **chosen)
        frozen = "" if recipe.frozen is None else f"{FROZEN}{recipe.frozen}"
        parts = [recipe.form, recipe.style, recipe.name, recipe.layout, CROSSED, frozen]
        return replace(recipe, name="/".join(part for part in parts if part not in ("", "typical", "contiguous")))

    def validity(self, contents: Mapping[Any, Sequence[Any]], grad: bool = False) -> Callable[[Row], bool]:
        """Tells whether the op has the call that a row describes."""
        op = self._op

        def is_valid(row: Row) -> bool:
            recipe, structure = self.recipe(row, contents), row[: len(self.structure)]
            if recipe is None or not is_included(op, recipe.name, grad) or reason_for(op.only_at_full, recipe.name):
                return False
            if recipe.frozen is not None and recipe.frozen not in _differentiable(tensors_of(op, recipe)):
                return False
            if recipe.style in EXTREME and arguments.drops_a_term(recipe.attrs):
                return False  # a kernel may skip the term, or multiply its NaN by zero
            if structure not in self._evaluated:
                self._evaluated[structure] = is_defined(op, recipe)
            return self._evaluated[structure]

        return is_valid

    def _of_shapes(self) -> Iterator[tuple[Any, Sequence[Any]]]:
        op, (lowest, highest) = self._op, self._op.ranks
        yield "form", list(op.forms)
        for position in self._broadcasting:
            yield ("missing", position), range(self._tensors[position].broadcasts + 1)
            yield ("ones", position), _ONES
        if not self._broadcasting:
            of_any_rank = [form for form in op.forms if takes_any_rank(op, form)]
            usual = {len(typical_sizes(op, form)) for form in of_any_rank}
            yield "rank", [None, *(rank for rank in range(lowest, highest + 1) if usual and rank not in usual)]
            yield "one", [None, 0, -1]

    def _of_attributes(self) -> Iterator[tuple[Any, Sequence[Any]]]:
        op = self._op
        listed = op.attrs if isinstance(op.attrs, Mapping) else {}
        if op.attrs and not listed:
            yield "setting", [{}, *op.settings]
        made = op.call_for(next(iter(op.forms)), typical_sizes(op, next(iter(op.forms))), {})
        settings = [*op.settings, made.kwargs if made else {}]
        ranks = max((len(tensor.shape) for tensor in self._tensors), default=0) + 1  # it may insert an axis
        for name in dict.fromkeys(name for setting in settings for name in setting):
            declared, values = [setting[name] for setting in settings if name in setting], [*listed.get(name, ())]
            for value in () if op.random or name in op.as_declared else arguments.derived(name, declared, ranks):
                may_be_undefined = type(value) is float and op.truth is None  # only a definition can tell
                values += [] if may_be_undefined or repr(value) in map(repr, values) else [value]
            yield ("attribute", name), [_AS_DECLARED, *values]

    def _structured(self, chosen: Mapping[Any, Any]) -> Recipe | None:
        """Its name has only the parts that tell its attributes and shapes."""
        op, form, rank, one = self._op, chosen["form"], chosen.get("rank"), chosen.get("one")
        sizes = list(typical_sizes(op, form, op.ranks[1] if self._broadcasting else 3 if rank is None else rank))
        if (rank is not None and not takes_any_rank(op, form)) or (one is not None and len(sizes) <= -one):
            return None
        if one is not None:
            sizes[one] = 1
        try:
            recipe = self._with_attributes(Recipe("", form, tuple(sizes)), chosen)
            tensors = tensors_of(op, recipe)
        except (IndexError, ValueError):  # the form has no such axis
            return None
        if any(name.startswith("_") and not op.takes(form, name) for name in recipe.attrs):
            return None
        if (shapes := self._broadcast(tensors, chosen)) is None:
            return None
        parts = [
            attrs_label(recipe.attrs),
            "" if rank is None else f"rank:{rank}",
            "" if one is None else f"one:{one % len(sizes)}",
            "shapes:" + ",".join(str(list(shape)).replace(" ", "") for shape in shapes.values()) if shapes else "",
        ]
        return replace(recipe, name="/".join(filter(None, parts)), shapes=shapes)

    def _with_attributes(self, recipe: Recipe, chosen: Mapping[Any, Any]) -> Recipe:
        named = {key[1]: value for key, value in chosen.items() if key[0] == "attribute" and value is not _AS_DECLARED}
        attrs = chosen.get("setting", {}) | named
        if depending := {name: value for name, value in attrs.items() if callable(value)}:
            fixed = {name: value for name, value in attrs.items() if name not in depending}
            if (made := self._op.call_for(recipe.form, recipe.sizes, fixed)) is None:
                raise ValueError("the form has no such call")
            shape = leaves((made.args, made.kwargs), Tensor)[0].shape
            attrs |= {name: value(shape, made.kwargs) for name, value in depending.items()}
        return replace(recipe, attrs=attrs)

    def _broadcast(self, tensors: Sequence[Tensor], chosen: Mapping[Any, Any]) -> dict[int, Shape] | None:
        """The shapes of the tensors that broadcast, or None if the form's own do not allow what is chosen."""
        shapes = {}
        for position in self._broadcasting:
            missing, is_one = chosen["missing", position], chosen["ones", position]
            if not (position < len(tensors) and tensors[position].broadcasts):
                if missing or is_one:
                    return None
                continue
            shape, count = tensors[position].shape[missing:], tensors[position].broadcasts - missing
            ones = [axis for axis in range(count) if is_one and is_one(axis, count)]
            if count < 0 or (is_one and not ones):
                return None
            shapes[position] = tuple(1 if axis in ones else size for axis, size in enumerate(shape))
        return shapes


def _differentiable(tensors: Sequence[Tensor]) -> list[int]:
    return [position for position, tensor in enumerate(tensors) if tensor.grad and tensor.dtype in (None, *FLOATS)]


def _chosen(factors: Mapping[Any, Sequence[Any]], row: Row) -> dict[Any, Any]:
    return {name: values[position] for (name, values), position in zip(factors.items(), row, strict=False)}


def is_defined(op: Op, recipe: Recipe) -> bool:
    """Whether the op's definition takes these shapes and attributes, and gives finite results on ordinary values."""
    rank = max((len(tensor.shape) for tensor in tensors_of(op, recipe)), default=0)
    if not arguments.fits(recipe.attrs, rank) and not (arguments.fits(recipe.attrs, rank + 1) and _inserts_axis(op)):
        return False
    results = _results(op, recipe)
    return results is not None and all(np.isfinite(result).any() for result in results if result.size)


@lru_cache(maxsize=8)
def _inserts_axis(op: Op) -> bool:
    """The axes of such an op, as those of `stack`, are its result's."""
    form = next(iter(op.forms))
    typical = Recipe("", form, typical_sizes(op, form))
    ranks = [len(tensor.shape) for tensor in tensors_of(op, typical)]
    return any(result.ndim > max(ranks, default=0) for result in _results(op, typical) or ())


def _results(op: Op, recipe: Recipe) -> list[np.ndarray] | None:
    ordinary = replace(recipe, name=CROSSED, style="typical", layout="contiguous", frozen=None)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if (sample := realize(op, ordinary, op.usual_dtype, 0, grad=False)) is None:
                return None
            args, kwargs = sample.arguments(lambda x: x.data if x.data.dtype.kind in "biu" else Tracked(x.data))
            results = op.truth(*args, **kwargs) if op.truth else []
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
        return None
    return list(_arrays_in(results))


def _arrays_in(result: Any) -> Iterator[np.ndarray]:
    if isinstance(result, list | tuple):
        yield from (array for part in result for array in _arrays_in(part))
    elif result is not None:
        yield np.asarray(plain(result))
