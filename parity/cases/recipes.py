"""What determines a sample, and how it is drawn from that."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from parity.cases.domains import HIGH_BITS, INTEGER_STYLES, Shape
from parity.cases.op import DtypeUnderTest, Op, Tensor
from parity.cases.samples import EXTREME, GIANT, Array, Sample, leaves, replaced
from parity.judge.formats import FORMATS, numpy_dtype
from parity.vocabulary import CROSSED, FLOATS, HALVES, sample_parts

TYPICAL = (2, 2, 2, 2, 3, 2, 3, 5, 7)  # a shape of any rank is the end of this
SUBNORMAL = 0.0  # as the factor of an upstream gradient, it stands for one that makes it subnormal in its dtype


@dataclass(frozen=True)
class Recipe:
    """Everything that determines a sample, except its dtype and seed."""

    name: str
    form: str
    sizes: Shape
    attrs: Mapping[str, Any] = field(default_factory=dict)
    style: str = "typical"
    operand: int | None = None  # the one tensor that takes the style; None is all
    layout: str = "contiguous"
    aliasing: str = ""
    frozen: int | None = None  # a tensor that takes no gradient
    unused: tuple[int, ...] = ()
    upstream: float = 1.0  # a factor of the upstream gradient
    earlier: Shape | None = None  # the sizes at which a graph is run first; the axes that they change are None
    unknown: int | None = None  # the one tensor of which a graph knows no size
    shapes: Mapping[int, Shape] = field(default_factory=dict)  # of the tensors that broadcast, by their positions
    guarded: bool = False
    one_dtype: bool = False  # it is slow, or shows nothing more in other dtypes than the op's usual one


def suits(recipe: Recipe, dtype: str, grad: bool) -> bool:
    if max(recipe.sizes, default=0) >= GIANT:
        return dtype == "float32" and not grad
    if recipe.style == "flat":  # so few bits cancel only between neighbours; wider formats have `offset`
        return dtype in HALVES and not grad
    if recipe.style == HIGH_BITS:
        return dtype == "int64"
    if grad:
        return recipe.style not in (*EXTREME, "constant") and not recipe.aliasing and recipe.unknown is None
    if recipe.frozen is not None or recipe.unused or recipe.upstream != 1:
        return False
    return recipe.style in INTEGER_STYLES or dtype in FLOATS


def realize(op: Op, recipe: Recipe, dtype: str, seed: int, grad: bool, mode: str = "eager") -> Sample | None:
    """The sample that a recipe describes, or None if the op's inputs cannot have these sizes."""
    made = op.call_for(recipe.form, recipe.sizes, recipe.attrs)
    if made is None:
        return None
    random = np.random.default_rng([seed, zlib.crc32(f"{op.name} {recipe.name}".encode())])
    position, arrays = itertools.count(), list[Array]()

    def draw(declared: Tensor) -> Array:
        index, own = next(position), declared.dtype or dtype
        style = recipe.style if recipe.operand in (None, index) else "typical"
        if own not in FORMATS and declared.dtype is not None and own != "bool":
            style = "typical"  # an index keeps to its range
        data = declared.domain.draw(random, recipe.shapes.get(index, declared.shape), own, style)
        if recipe.aliasing == "self" and arrays:
            data = arrays[0].data
        arrays.append(Array(data, grad and declared.grad and own in FLOATS and index != recipe.frozen, recipe.layout))
        return arrays[-1]

    try:
        args, kwargs = replaced((made.args, made.kwargs), Tensor, draw)
    except ValueError:
        if 0 in recipe.sizes:  # such as indices into an empty axis
            return None
        raise
    args, kwargs = replaced((args, kwargs), DtypeUnderTest, lambda _: dtype)
    upstream = None
    if grad:
        if not any(array.grad for array in arrays):
            return None
        count = max(array.data.size for array in arrays) + 251
        weights = random.uniform(0.25, 1.75, count) * (recipe.style == "same-sign" or random.choice([-1, 1], count))
        factor = FORMATS[dtype].smallest_normal / 4 if recipe.upstream == SUBNORMAL else recipe.upstream
        upstream = Array((weights * factor).astype(numpy_dtype(dtype)), layout=recipe.layout)
    not_on_cpu = reason_for(op.not_on_cpu, recipe.name, dtype, mode, *(["grad"] if grad else []))
    sample = Sample(
        recipe.name, dtype, args, kwargs, upstream, recipe.unused, recipe.aliasing, recipe.style, not_on_cpu
    )
    if recipe.guarded:
        return replace(sample, guarded=True)
    if recipe.earlier is not None:
        return _run_after(sample, realize(op, replace(recipe, sizes=recipe.earlier, earlier=None), dtype, seed, grad))
    if recipe.unknown is not None:
        axes = tuple(tuple(range(array.data.ndim)) if i == recipe.unknown else () for i, array in enumerate(arrays))
        return replace(sample, unknown_axes=axes) if any(axes) else None
    return sample


def _run_after(sample: Sample, earlier: Sample | None) -> Sample | None:
    """`sample` as the second run of one graph. None if no tensor's shape differs between the two."""
    if earlier is None:
        return None
    shapes = zip(sample.arrays, earlier.arrays, strict=True)
    axes = tuple(tuple(np.flatnonzero(np.not_equal(a.data.shape, b.data.shape)).tolist()) for a, b in shapes)
    return replace(sample, unknown_axes=axes, earlier=tuple(earlier.arrays)) if any(axes) else None


def is_named(name: str, pattern: str | None) -> bool:
    """A name may have brackets, as in `axis=[0,1]`, so it also matches itself. None matches every name."""
    return pattern is None or name == pattern or fnmatchcase(name, pattern)


def is_included(op: Op, name: str, grad: bool = False) -> bool:
    return not reason_for(op.without, name, *(["grad"] if grad else []))


def reason_for(reasons: Mapping[str, str], name: str, *prefixes: str) -> str:
    """The reason of the first pattern that matches a sample's name, a part of it, or the name after a prefix."""
    if not reasons:
        return ""
    texts, parts = [name, *name.split("/"), *(f"{prefix}/{name}" for prefix in prefixes)], sample_parts(name)

    def matches(pattern: str) -> bool:
        """A crossed sample matches whatever a simpler one does whose parts it has."""
        pieces = sample_parts(pattern) if CROSSED in parts else []
        has_pieces = pieces and all(any(fnmatchcase(part, piece) for part in (*parts, *prefixes)) for piece in pieces)
        return bool(has_pieces) or any(fnmatchcase(text, pattern) for text in texts)

    return next((why or pattern for pattern, why in reasons.items() if matches(pattern)), "")


def takes_any_rank(op: Op, form: str) -> bool:
    return any(parameter.kind is parameter.VAR_POSITIONAL for parameter in op.parameters[form])


def typical_sizes(op: Op, form: str, rank: int = 3) -> Shape:
    if takes_any_rank(op, form):
        rank = min(max(rank, op.ranks[0]), op.ranks[1])
        sizes: Any = TYPICAL[len(TYPICAL) - rank :] if rank != 1 else (37,)
    else:
        named = [parameter for parameter in op.parameters[form] if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        sizes = [TYPICAL[(i - len(named)) % 6 - 6] if p.default is p.empty else p.default for i, p in enumerate(named)]
    return tuple(sizes)


def tensors_of(op: Op, recipe: Recipe) -> list[Tensor]:
    made = op.call_for(recipe.form, recipe.sizes, recipe.attrs)
    return [] if made is None else leaves((made.args, made.kwargs), Tensor)


def attrs_label(attrs: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        return "tensor" if isinstance(value, Tensor) else str(value).replace(" ", "")

    return ",".join(f"{name.lstrip('_')}={text(value)}" for name, value in attrs.items())
