"""The general generators: every op gets the inputs that are known to expose faults in some op.

Each changes one thing in the typical call. `crossing` changes several at once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from parity.cases.crossing import PAIRS, SINGLES, TRIPLES, crossed
from parity.cases.crossing.space import is_defined
from parity.cases.domains import HIGH_BITS, STYLES, Shape
from parity.cases.op import Op, Tensor
from parity.cases.recipes import (
    SUBNORMAL,
    Recipe,
    attrs_label,
    is_included,
    is_named,
    realize,
    reason_for,
    suits,
    takes_any_rank,
    tensors_of,
    typical_sizes,
)
from parity.cases.samples import FROZEN, GIANT, SUBNORMAL_UPSTREAM, Sample, replaced
from parity.families import OF_WHOLE_ROWS, VIEWS
from parity.vocabulary import CROSSED, FLOATS, HALVES

TILES = (8, 15, 16, 17, 31, 33, 64, 65, 127, 129, 255, 256, 257, 511, 513, 1023, 1024, 1025)
PAST_HALF = 4099  # terms: a float16 accumulator stalls at 2048, and a bfloat16 one at 256
PAST_LAUNCH = 65539  # more than a grid dimension or a 16-bit index holds
EXPONENTS = 277  # of float32, with its subnormal numbers
GUARDED = "guarded"  # in a sample's name
_TELLING = {
    "typical", "zeros", "wide", "offset", "flat", "small", "huge", "exponents", "nan", "nan:0", "infinities",
    "transposed", GUARDED, SUBNORMAL_UPSTREAM, "upstream:overflow", "upstream:nan",
}  # fmt: skip


Generator = Callable[[Op, Recipe, bool], Iterator[Recipe]]  # from the typical recipe, and whether the level is full


def samples(
    op: Op,
    dtype: str,
    level: str = "quick",
    seed: int = 0,
    grad: bool = False,
    mode: str = "eager",
    named: str | None = None,
    second_order: bool = False,
    leads: bool | None = None,
    only: Collection[str] | None = None,
) -> Iterator[Sample]:
    """The first is the typical one. A sample's values depend on its name, and not on the samples around it.

    They can be narrowed to those that the pattern `named` matches, or to the names in `only`.
    """
    for recipe in suitable(op, dtype, level, grad, mode, second_order, leads):
        is_wanted = is_named(recipe.name, named) and (only is None or recipe.name in only)
        if is_wanted and (sample := realize(op, recipe, dtype, seed, grad, mode)):
            yield replace(sample, second_order=True) if second_order else sample


def suitable(
    op: Op, dtype: str, level: str, grad: bool, mode: str, second_order: bool = False, leads: bool | None = None
) -> Iterator[Recipe]:
    """The recipes of one check. One dtype `leads`, by default the op's usual one: it gets the most crossed ones."""
    level = "quick" if second_order and level == "full" else level  # each of its truths takes many evaluations
    leads = not second_order and (dtype == op.usual_dtype if leads is None else leads)
    is_coarse = second_order and dtype in HALVES  # its budget is normwise, and means little for a tiny tensor

    def candidates() -> Iterator[Recipe]:
        yield from recipes(op, level) if mode == "eager" else _for_graphs(op, level, mode)
        yield from _crossed(op, dtype, level, grad, mode, leads) if level != "smoke" and not is_coarse else ()

    for recipe in candidates():
        if (recipe.one_dtype and dtype != op.usual_dtype) or (second_order and not _is_smooth(recipe)):
            continue
        if suits(recipe, dtype, grad) and (not grad or is_included(op, recipe.name, grad)):
            yield recipe


def _crossed(op: Op, dtype: str, level: str, grad: bool, mode: str, leads: bool) -> Iterator[Recipe]:
    """The dtype is one of the factors that are crossed, so all but the leading one cross one factor fewer.

    Each sample of a graph is a program to build, so it gets few, and at `quick` only if eager mode makes a view.
    """
    strength = (TRIPLES if level == "full" else PAIRS) - (not leads)
    if mode == "eager":
        yield from crossed(op, strength, dtype, grad)
    elif level == "full" or (leads and op.kernels[0] in VIEWS):
        yield from crossed(op, SINGLES)
    if level == "full" and mode == "eager":
        yield from _enlarged(op, crossed(op, SINGLES))


def _enlarged(op: Op, small: Iterable[Recipe]) -> Iterator[Recipe]:
    """The same crossings with all their sizes past a tile, and unequal."""
    for recipe in (recipe for recipe in small if recipe.sizes and not recipe.shapes):
        choices = (tuple(side + 2 * (i % 3) for i in range(len(recipe.sizes))) for side in (33, 17, 9))
        name = recipe.name.replace(CROSSED, f"large:all/{CROSSED}")
        for large in _affordable(op, recipe, name, choices, most_work=1 << 17, one_dtype=True):
            yield from [large] if is_included(op, name) and is_defined(op, large) else ()


def _is_smooth(recipe: Recipe) -> bool:
    """Whether finite differences of the gradient are cheap and reliable here."""
    plain = (
        recipe.style == "typical" and recipe.upstream == 1 and not (recipe.unused or recipe.earlier or recipe.guarded)
    )
    return plain and 0 < math.prod(recipe.sizes) <= 1 << 13


def _for_graphs(op: Op, level: str, mode: str) -> Iterator[Recipe]:
    """Each sample is a graph to build, and its kernels are eager's: try what a compiler's passes could get wrong."""
    for recipe in recipes(op, "quick"):
        if recipe.layout != "contiguous" or recipe.guarded or (recipe.aliasing and mode == "static"):
            continue
        of_attrs = recipe.attrs and recipe.name == attrs_label(recipe.attrs)
        if level == "full" or recipe.name.endswith("typical") or of_attrs:
            yield recipe
    yield from (size for size in _run_time_sizes(op, level == "full") if is_included(op, size.name))


def _run_time_sizes(op: Op, full: bool) -> Iterator[Recipe]:
    """Sizes that a graph learns only when it runs: the first, all of them, and those of each tensor alone."""
    form = next(iter(op.forms))
    base = Recipe("", form, typical_sizes(op, form), one_dtype=True)

    def changed(recipe: Recipe, axes: Collection[int]) -> Shape:
        return tuple(size + 2 * (i in axes) for i, size in enumerate(recipe.sizes))

    def one_graph_serves(recipe: Recipe, axis: int) -> bool:
        return _outline(op, replace(recipe, sizes=changed(recipe, [axis]))) == _outline(op, recipe)

    def named(recipe: Recipe, label: str, **more: Any) -> Recipe:
        return replace(
            recipe, name="/".join(filter(None, [form, f"dynamic:{label}", attrs_label(recipe.attrs)])), **more
        )

    if base.sizes and one_graph_serves(base, 0):
        yield named(base, "0", earlier=changed(base, [0]))
    for recipe in (replace(base, attrs=attrs) for attrs in ({}, *op.settings) if full):
        if axes := [axis for axis in range(len(base.sizes)) if one_graph_serves(recipe, axis)]:
            yield named(recipe, "all", earlier=changed(recipe, axes))
        if (count := len(tensors_of(op, recipe))) > 1:
            yield from (named(recipe, f"input{i}", unknown=i) for i in range(count))


def _outline(op: Op, recipe: Recipe) -> str:
    """All of a call that a graph fixes: its attributes, and the ranks of its tensors."""
    made = op.call_for(recipe.form, recipe.sizes, recipe.attrs)
    return repr(made and replaced((made.args, made.kwargs), Tensor, lambda tensor: f"rank {len(tensor.shape)}"))


@lru_cache(maxsize=8)
def recipes(op: Op, level: str) -> list[Recipe]:
    by_name: dict[str, Recipe] = {}
    for index, form in enumerate(op.forms):
        base = Recipe("typical", form, typical_sizes(op, form))
        generators: Sequence[Generator] = _GENERATORS if index == 0 or level == "full" else (_attributes, _long_sums)
        if level == "smoke":
            generators = _OF_SMOKE if index == 0 else ()
        for recipe in itertools.chain([base], *(generate(op, base, level == "full") for generate in generators)):
            name = f"{form}/{recipe.name}" if form else recipe.name
            if level != "full" and reason_for(op.only_at_full, name):
                continue
            if (level != "smoke" or _is_telling(op, recipe)) and is_included(op, name):
                by_name.setdefault(name, replace(recipe, name=name))
    return list(by_name.values())


def _is_telling(op: Op, recipe: Recipe) -> bool:
    """Whether the smoke level has it. Besides those that are listed, it tries each attribute alone."""
    is_of_attribute = recipe.name in map(attrs_label, op.settings)
    return is_of_attribute or recipe.name in _TELLING or (recipe.name.startswith("tile:") and 129 in recipe.sizes)


def _with_attrs(recipe: Recipe, attrs: Mapping[str, Any]) -> Recipe:
    return replace(recipe, name=f"{recipe.name}/{attrs_label(attrs)}", attrs=attrs)


def _resized(
    op: Op, base: Recipe, label: str, axis: int, size: int, most: int = 1 << 13, **more: Any
) -> Iterator[Recipe]:
    """`base` with one size changed, and the others made as small as it takes to keep it cheap."""
    if size > op.largest and size < GIANT:
        return
    valid = None
    for cap in (math.inf, 3, 2, 1):
        sizes = tuple(size if i == axis else int(min(extent, cap)) for i, extent in enumerate(base.sizes))
        recipe = replace(base, name=f"{label}:{axis}" + (f"={size}" if label == "tile" else ""), sizes=sizes, **more)
        if op.call_for(base.form, sizes, recipe.attrs) is not None:
            valid, elements = recipe, max((math.prod(tensor.shape) for tensor in tensors_of(op, recipe)), default=size)
            if elements <= most:
                break
    if valid and elements <= 16 * most:
        yield valid


def _attributes(op: Op, base: Recipe, full: bool) -> Iterator[Recipe]:
    """Every value alone, then in combinations."""
    settings = list(op.settings)
    if isinstance(op.attrs, Mapping) and len(op.attrs) > 1:
        random = np.random.default_rng(0)
        for _ in range(12 if full else 2):
            settings.append({name: values[int(random.integers(len(values)))] for name, values in op.attrs.items()})
    return (replace(base, name=attrs_label(attrs), attrs=attrs) for attrs in settings)


def _degenerate(op: Op, base: Recipe, full: bool) -> Iterator[Recipe]:
    """Other ranks, and each size in turn one and zero."""
    if takes_any_rank(op, base.form):
        for rank in range(op.ranks[0], op.ranks[1] + 1) if full else op.ranks:
            if rank != len(base.sizes):
                yield replace(base, name=f"rank:{rank}", sizes=typical_sizes(op, base.form, rank))
    for axis in range(len(base.sizes)):
        yield from _resized(op, base, "one", axis, 1)
        yield from _resized(op, base, "empty", axis, 0)


def _tiles(op: Op, base: Recipe, full: bool) -> Iterator[Recipe]:
    """Sizes around those of vectors and tiles, and past the limits of a launch."""
    last = len(base.sizes) - 1
    for axis in range(last + 1):
        for size in TILES if full else (129 if axis == last else 33,):
            for recipe in _resized(op, base, "tile", axis, size):
                yield recipe
                if full and size in (33, 257):
                    yield from (_with_attrs(recipe, attrs) for attrs in op.settings)
        if full or axis == 0:  # at the quick level, only where the other sizes can be tiny
            yield from _past_launch(op, base, axis, 3 * PAST_LAUNCH if full else 1 << 13)


def _past_launch(op: Op, base: Recipe, axis: int, most: int) -> Iterator[Recipe]:
    """A softmax of rows with one element is constant, and would not show which row was read. So those keep three."""
    for recipe in _resized(op, base, "large", axis, PAST_LAUNCH, most):
        wider = replace(recipe, sizes=(*recipe.sizes[:-1], 3))
        is_constant = recipe.sizes[-1] == 1 and OF_WHOLE_ROWS.search(op.kernels[0])
        yield wider if is_constant and op.call_for(base.form, wider.sizes, base.attrs) else recipe


def _large_together(op: Op, base: Recipe, full: bool) -> Iterator[Recipe]:
    """Every size past a tile at once, also with each in turn long; and a large plane that holds one value."""
    count = len(base.sizes)
    if not full or count < 2 or base.form != next(iter(op.forms)):
        return

    yield from _affordable(op, base, "large:all", ((size,) * count for size in (129, 65, 33, 17, 9)))
    for axis in () if takes_any_rank(op, base.form) else range(count):
        choices = (tuple(1025 if i == axis else size for i in range(count)) for size in (65, 33, 17))
        yield from _affordable(op, base, f"large:all/long:{axis}", choices, one_dtype=True)
    if any(tensor.domain.source is None for tensor in tensors_of(op, base)):
        planes = ((1,) * (count - 2) + (side, side) for side in (513, 257))
        yield from _affordable(op, base, "constant/plane", planes, style="constant", one_dtype=True)


def _affordable(
    op: Op, base: Recipe, name: str, choices: Iterable[Shape], most_work: int = 5 << 20, **more: Any
) -> Iterator[Recipe]:
    """`base` at the first of these sizes that the op takes, and whose truth is cheap enough."""
    most_work = min(most_work, op.largest * math.prod(base.sizes))
    for recipe in (replace(base, name=name, sizes=sizes, **more) for sizes in choices):
        if max(recipe.sizes) <= op.largest and math.prod(recipe.sizes) <= most_work:
            elements = [math.prod(tensor.shape) for tensor in tensors_of(op, recipe)]
            # Sizes that are no input's, as those of a grid to be made, can make the output alone huge.
            if elements and math.prod(recipe.sizes) / 129 <= max(elements) <= 5 << 16:
                yield recipe
                return


def _long_sums(op: Op, base: Recipe, full: bool) -> Iterator[Recipe]:
    """Many terms of one sign, in which a narrow accumulator stalls."""
    first, last = base.form == next(iter(op.forms)), len(base.sizes) - 1
    for axis in range(last + 1) if full or (first and not takes_any_rank(op, base.form)) else range(last + 1)[:1]:
        axis = last if first and not full and takes_any_rank(op, base.form) else axis
        for recipe in _resized(op, base, "long", axis, PAST_HALF, most=2 * PAST_HALF, style="same-sign"):
            yield recipe
            if full:
                yield from (_with_attrs(recipe, attrs) for attrs in op.settings)
    if full and first and op.giant:
        attrs = {"axis": 0} if any("axis" in setting for setting in op.settings) else {}
        yield replace(base, name="giant", sizes=(GIANT, 2) if attrs else (GIANT,), attrs=attrs, style="same-sign")


def _values(op: Op, base: Recipe, full: bool) -> Iterator[Recipe]:
    """Yields each style of values. NaN is also tried in one operand at a time, as all are at the full level."""
    styled = [i for i, tensor in enumerate(tensors_of(op, base)) if tensor.domain.source is None]
    for style in (*STYLES, HIGH_BITS) if styled else ():
        if style == "exponents":
            yield from _every_exponent(op, base)
            continue
        alone = styled if len(styled) > 1 and (full or style == "nan") else []
        yield from (replace(base, name=f"{style}:{i}", style=style, operand=i) for i in alone)
        if full or not alone:
            yield (recipe := replace(base, name=style, style=style))
            if full:
                yield from (_with_attrs(recipe, attrs) for attrs in op.settings)
                yield from (
                    replace(resized, name=f"{style}/{resized.name}")
                    for resized in _resized(op, recipe, "tile", len(base.sizes) - 1, 129)
                )


def _every_exponent(op: Op, base: Recipe) -> Iterator[Recipe]:
    """Yields a recipe with enough elements for each exponent to occur, if the op can have that many."""
    recipe = replace(base, name="exponents", style="exponents")
    longer = _resized(op, recipe, "tile", len(base.sizes) - 1, EXPONENTS, most=4 * EXPONENTS) if base.sizes else ()
    yield replace(next(iter(longer), recipe), name=recipe.name)


def _memory(op: Op, base: Recipe, full: bool) -> Iterator[Recipe]:
    """Strides and offsets, and results that share memory with an input."""
    tensors = tensors_of(op, base)
    if not tensors:
        return
    for layout in ("transposed", "sliced"):
        yield (recipe := replace(base, name=layout, layout=layout))
        # With no attributes a reduction is over everything, in which the order does not show.
        yield from (_with_attrs(recipe, attrs) for attrs in op.settings if full or attrs == {"axis": 0})
    if op.run is None and not op.mutates and not op.random:
        yield replace(base, name="in-place", aliasing="in-place")
        yield replace(base, name="in-place/sliced", aliasing="in-place", layout="sliced")
        if len(tensors) > 1 and len({(tensor.shape, tensor.domain, tensor.dtype) for tensor in tensors}) == 1:
            yield replace(base, name="in-place/self", aliasing="self")
    if op.view:
        yield replace(base, name="view", aliasing="view")


def _guarded(op: Op, base: Recipe, full: bool) -> Iterator[Recipe]:
    """Calls between guard bytes. In the last, the results fill their blocks, so that an overrun cannot hide there."""
    base = replace(base, name=GUARDED, guarded=True)
    yield base
    if op.run is None and not op.mutates and not op.random and tensors_of(op, base):
        yield replace(base, name=f"in-place/{GUARDED}", aliasing="in-place", one_dtype=True)
    for recipe in _resized(op, base, "tile", 0, 128, most=1 << 10, one_dtype=True) if base.sizes else ():
        yield replace(recipe, name=f"{recipe.name}/{GUARDED}")


def _absent_gradients(op: Op, base: Recipe, full: bool) -> Iterator[Recipe]:
    """A frozen input, and an unused output."""
    wanting = [i for i, tensor in enumerate(tensors_of(op, base)) if tensor.grad and tensor.dtype in (None, *FLOATS)]
    if len(wanting) > 1:
        yield from (replace(base, name=f"{FROZEN}{i}", frozen=i) for i in wanting)
    yield replace(base, name="unused:0", unused=(0,))


def _upstreams(op: Op, base: Recipe, full: bool) -> Iterator[Recipe]:
    """Loss scaling notices an overflow only if every gradient kernel hands it on. Without it, gradients get tiny."""
    yield replace(base, name=SUBNORMAL_UPSTREAM, upstream=SUBNORMAL)
    yield replace(base, name="upstream:overflow", upstream=math.inf)
    yield replace(base, name="upstream:nan", upstream=math.nan)


_GENERATORS = (
    _attributes, _degenerate, _values, _memory, _guarded, _absent_gradients, _upstreams, _tiles, _long_sums,
    _large_together,
)  # fmt: skip
_OF_SMOKE = (_attributes, _values, _memory, _guarded, _upstreams, _tiles)
