"""Error and slope of everything that accumulates: sums, scans, products and contractions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.judge.arithmetic import working
from parity.judge.tracked.array import (
    RULES,
    Tracked,
    constant,
    derive,
    incoming,
    plain,
    roughly,
    rounding,
    rule,
    settle,
    stored,
    unaveraged,
)
from parity.judge.tracked.choices import share
from parity.judge.tracked.elementwise import unbroadcast

SEQUENTIAL_TERMS = 4096  # the longest run of like terms that one accumulator may honestly add in sequence
TERMS_IN_MEMORY = 64  # the most that a scatter may add to one element in half precision
_LEGS = 8
_MOST_REGROWTH = 64  # of a partial product that has underflowed
DEVIATIONS = 1.5  # with the margin of two that every budget gets, about ten standard deviations of a sequential sum


def accumulation(total: Any, sizes: Any, squares: Any, count: Any) -> Any:
    """The error of adding `count` terms in any order, from their sum, the sum of their sizes and of their squares."""
    formats, total = working(), np.abs(total)
    additions = np.maximum(count - 1, 0)
    scattered = DEVIATIONS * np.sqrt(additions * (total * total + squares))
    # Like terms round alike, so their errors add up instead of cancelling.
    correlated = np.minimum(additions, SEQUENTIAL_TERMS) / 4 * total * (total / np.maximum(sizes, 1e-300))
    error = formats.partial.unit_roundoff * np.fmin(np.maximum(scattered, correlated), additions * sizes)
    error = error + np.minimum(sizes, additions * formats.underflow(formats.partial))
    if formats.step is not formats.partial:
        error = error + rounding(total, formats.step)
    # Some order overflows on the way.
    return np.where(sizes > formats.partial.max, np.inf, error)


def with_bias(product: Any, bias: Any, count: int) -> Any:
    """`product + bias`, where a kernel may add the bias last, or start its sum of `count` terms from it."""
    if not isinstance(product, Tracked) or bias is None:
        return product if bias is None else product + bias
    total, size = stored(product) + bias, np.abs(plain(bias))
    carried = np.where(
        np.isfinite(total.value), DEVIATIONS * np.sqrt(count) * size * working().partial.unit_roundoff, 0.0
    )
    return derive(total.value, total.error + carried, [(total, lambda g: g)])


def _summed(x: Tracked, add: Callable[[np.ndarray], Any], count: Any, pull: Any, furthest: Any = None) -> Tracked:
    """`add` is any function that sums groups of elements. `furthest` is how far their partial sums get from zero."""
    value, sizes, carried = add(x.value), np.abs(x.value), incoming(x)
    total_size = add(sizes)
    sizes *= sizes
    error = accumulation(value if furthest is None else furthest, total_size, add(sizes), count)
    if carried is not None:
        error = error + add(carried)

    def unknown() -> Any:
        overflows = add(np.where(np.isfinite(x.value), np.abs(x.value), 0.0)) > working().partial.max
        return overflows if carried is None else overflows | np.isinf(add(carried))

    return derive(value, settle(value, error, unknown), [(x, pull)], 2)


def _axes(x: Tracked, axis: Any) -> tuple[int, ...]:
    if axis is None or x.ndim == 0:
        return tuple(range(x.ndim))
    return tuple(range(x.ndim)[named] for named in np.atleast_1d(axis))


def _spread(g: Tracked, axes: tuple[int, ...], shape: tuple[int, ...]) -> Tracked:
    kept = [1 if i in axes else size for i, size in enumerate(shape)]
    g = g.reshape(kept)
    return Tracked(np.broadcast_to(g.value, shape), g.error, g.depth)


@rule("sum")
def _sum(x: Tracked, axis: Any = None, keepdims: bool = False) -> Tracked:
    axes = _axes(x, axis)
    count = math.prod(x.shape[axis] for axis in axes)
    add = partial(np.add.reduce, axis=axes, keepdims=keepdims)
    furthest = None
    if working().ordered and count > 2 and x.size:
        terms = np.moveaxis(x.value, sorted(axes), range(-len(axes), 0)).reshape(-1, count)
        furthest = np.abs(np.cumsum(terms, 1)).max(1).reshape(np.shape(add(x.value)))
    return _summed(x, add, count, partial(_spread, axes=axes, shape=x.shape), furthest)


@rule("mean")
def _mean(x: Tracked, axis: Any = None, keepdims: bool = False) -> Tracked:
    return _sum(x, axis, keepdims) / math.prod(x.shape[axis] for axis in _axes(x, axis))


@rule("var")
def _var(x: Tracked, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Tracked:
    centred = x - _mean(x, axis, keepdims=True)
    return _sum(centred * centred, axis, keepdims) / max(math.prod(x.shape[axis] for axis in _axes(x, axis)) - ddof, 0)


RULES["std"] = lambda *args, **kwargs: np.sqrt(_var(*args, **kwargs))
RULES["trace"] = lambda x, offset=0, axis1=0, axis2=1: np.diagonal(x, offset, axis1, axis2).sum(-1)


@rule("cumsum")
def _cumsum(x: Tracked, axis: int | None = None) -> Tracked:
    if axis is None:
        return _cumsum(x.ravel(), 0)
    count = np.arange(1, x.shape[axis] + 1).reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim))
    result = _summed(x, partial(np.cumsum, axis=axis), count, lambda g: np.flip(_cumsum(np.flip(g, axis), axis), axis))
    # A prefix that comes back near zero keeps the errors made while it was large.
    wandered = DEVIATIONS * np.sqrt(np.cumsum(np.abs(result.value) ** 2, axis)) * working().partial.unit_roundoff
    result.error = np.where(np.isfinite(result.value), np.maximum(result.error, wandered), result.error)
    return result


def scatter_sum(x: Tracked, targets: Any, shape: tuple[int, ...]) -> Tracked:
    """Add each element of `x` into its flat position in an array of `shape`; positions outside it are dropped."""
    size, flat = math.prod(shape), np.ravel(targets)
    bins = np.where((flat >= 0) & (flat < size), flat, size)

    def add(terms: Any) -> np.ndarray:
        return np.bincount(bins, np.ravel(terms), size + 1)[:size].reshape(shape).astype(float, copy=False)

    def pull(g: Tracked) -> Any:
        return np.concatenate([g.ravel(), np.zeros(1)])[bins].reshape(x.shape)

    count = np.bincount(bins, minlength=size + 1)[:size].reshape(shape)
    if count.max(initial=0) <= 1:
        return derive(add(x.value), None if x.error is None else add(x.error), [(x, pull)])
    result, formats = _summed(x, add, count, pull), working()
    if formats.storage is not formats.partial:  # col2im and atomics add in memory, so in the tensor's own dtype
        with replace(formats, partial=formats.storage, step=formats.storage).active():
            in_memory = _summed(stored(x), add, count, pull).error
        few = (count > 1) & (count <= TERMS_IN_MEMORY)
        result.error = np.where(
            few, np.maximum(in_memory * unaveraged(np.abs(result.value)), result.error), result.error
        )
    return result


def _extreme(function: np.ufunc, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    x, axes = x.copy(), _axes(x, axis)
    value = function.reduce(x.value, axes, keepdims=True)
    error = None
    if x.error is not None:
        reach = np.where(x.value == value, x.error, 0.0).max(axes, keepdims=True)
        rivals = (x.value == value) | (np.abs(x.value - value) <= x.error + reach)
        error = np.where(rivals, incoming(x), 0.0).max(axes, keepdims=True)

    def pull(g: Tracked) -> Tracked:
        chosen = x.value == value if x.error is None else rivals
        return share(_spread(g, axes, x.shape), chosen, chosen & (chosen.sum(axes, keepdims=True) > 1))

    result = derive(value, error, [(x, pull)], 1)
    return result if keepdims else np.squeeze(result, axes)


RULES.update(dict.fromkeys(("max", "amax"), partial(_extreme, np.maximum)))
RULES.update(dict.fromkeys(("min", "amin"), partial(_extreme, np.minimum)))


def scan(combine: Callable[[Any, Any], Any], x: Any, axis: int) -> Any:
    """Every prefix of `x` along `axis`, under the associative function `combine(earlier, later)`."""
    x, reach = np.moveaxis(x, axis, 0), 1
    while reach < len(x):
        x = np.concatenate([x[:reach], combine(x[:-reach], x[reach:])])
        reach *= 2
    return np.moveaxis(x, 0, axis)


@rule("cumprod")
def _cumprod(x: Tracked, axis: int | None = None) -> Tracked:
    products = scan(np.multiply, x.ravel() if axis is None else x, axis or 0)
    return roughly(products, _MOST_REGROWTH * working().underflow(working().step))  # in sequence, it underflows sooner


@rule("prod")
def _prod(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    axes = _axes(x, axis)
    kept = [size for i, size in enumerate(x.shape) if i not in axes]
    factors: Any = np.moveaxis(x, axes, range(len(axes))).reshape([math.prod(x.shape[axis] for axis in axes), *kept])
    while (count := len(factors)) > 1:
        half = count // 2
        factors = np.concatenate([factors[:half] * factors[half : 2 * half], factors[2 * half :]])
    product = factors[0] if count else Tracked(np.ones(kept))
    if product.error is not None:  # in another order it may underflow, and grow again
        regrowth = np.fmin(np.prod(np.fmax(np.abs(x.value), 1), axes), _MOST_REGROWTH)
        product.error = product.error + np.where(
            product.value == 0, 0.0, working().underflow(working().step) * regrowth
        )
    return np.expand_dims(product, axes) if keepdims else product


def _furthest(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How far from zero the partial sums of a matrix product get, at a few places along the way."""
    total: Any = 0.0
    furthest: Any = 0.0
    for left, right in zip(np.array_split(a, _LEGS, -1), np.array_split(b, _LEGS, -2), strict=True):
        total = total + left @ right
        furthest = np.maximum(furthest, np.abs(total))
    return furthest


def _contracted(multiply: Callable[[Any, Any], Any], count: int, a: Tracked, b: Tracked, pulls: Any) -> Tracked:
    """`multiply` is any function that sums `count` products of an element of `a` and one of `b`."""
    formats = working()
    value, size_a, size_b = multiply(a.value, b.value), np.abs(a.value), np.abs(b.value)
    sizes, squares = multiply(size_a, size_b), multiply(size_a * size_a, size_b * size_b)
    reach = _furthest(a.value, b.value) if formats.ordered and count > _LEGS else value
    error = accumulation(reach, sizes, squares, count) + formats.partial.unit_roundoff * sizes
    error = error + np.minimum(sizes, formats.underflow(formats.partial))
    if formats.operand is not None:  # cut, not rounded, on some hardware
        error = error + 2 * formats.operand.unit_roundoff * sizes
        normal, spacing = formats.operand.smallest_normal, formats.operand.smallest_subnormal
        cut_a, cut_b = (np.where(size < normal, np.minimum(size, spacing), 0.0) for size in (size_a, size_b))
        if cut_a.any() or cut_b.any():  # a subnormal operand keeps still fewer bits
            error = error + np.nan_to_num(multiply(cut_a, size_b) + multiply(size_a, cut_b))
    if formats.declared.normwise:
        error = error + 8 * np.max(error, initial=0, where=np.isfinite(error))
    carried = [incoming(a), incoming(b)]
    if carried[0] is not None:
        error = error + multiply(carried[0], size_b)
    if carried[1] is not None:  # where both operands have cancelled to zero, only the product of their errors is left
        error = error + multiply(size_a if carried[0] is None else size_a + carried[0], carried[1])

    def unknown() -> Any:
        finite_a, finite_b = (np.where(np.isfinite(size), size, 0.0) for size in (size_a, size_b))
        lost_a, lost_b = (
            np.zeros(operand.shape) + (e is not None and np.isinf(e))
            for operand, e in zip((a, b), carried, strict=True)
        )
        lost = multiply(lost_a, np.ones(b.shape)) + multiply(np.ones(a.shape), lost_b)
        return (lost > 0) | (multiply(finite_a, finite_b) > formats.partial.max)

    error = error * 3 if np.iscomplexobj(value) else error
    return derive(value, settle(value, error, unknown), zip((a, b), pulls, strict=True), 2)


@rule("matmul")
def _matmul(a: Any, b: Any) -> Tracked:
    a, b = constant(a).copy(), constant(b).copy()
    if b.ndim == 1:
        return np.squeeze(_matmul(a, b.reshape(-1, 1) if b.size else b.reshape(0, 1)), -1)
    if a.ndim == 1:
        return np.squeeze(_matmul(np.expand_dims(a, 0), b), -2)
    pulls = (
        lambda g: unbroadcast(g @ np.swapaxes(b, -1, -2), a.shape),
        lambda g: unbroadcast(np.swapaxes(a, -1, -2) @ g, b.shape),
    )
    return _contracted(np.matmul, a.shape[-1], a, b, pulls)


@rule("einsum")
def _einsum(equation: str, *operands: Any, optimize: Any = None) -> Tracked:
    """Explicit equations only: an arrow, and no ellipsis."""
    sources, target = equation.replace(" ", "").split("->")
    terms = [
        _without_repeats(names, constant(operand)) for names, operand in zip(sources.split(","), operands, strict=True)
    ]
    (names, x), rest = terms[0], terms[1:]
    while rest:
        (other, y), *rest = rest
        needed = target + "".join(later for later, _ in rest)
        names, x = _pair(names, x, other, y, needed)
    return _arranged(names, x, target)


def _without_repeats(names: str, x: Any) -> tuple[str, Tracked]:
    for name in names:
        while names.count(name) > 1:
            first = names.index(name)
            x = np.diagonal(x, 0, first, names.index(name, first + 1))
            names = names.replace(name, "", 2) + name
    return names, x


def _arranged(names: str, x: Any, target: str) -> Any:
    """Sum over the axes that `target` lacks, and put the rest in its order."""
    if dropped := tuple(i for i, name in enumerate(names) if name not in target):
        x = x.sum(dropped)
    left = [name for name in names if name in target]
    return x if left == list(target) else np.transpose(x, [left.index(name) for name in target])


def _pair(left: str, a: Tracked, right: str, b: Tracked, needed: str) -> tuple[str, Tracked]:
    """Contract two operands as one batched matrix product."""
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    batch = "".join(name for name in left if name in right and name in needed)
    inner = "".join(name for name in left if name in right and name not in needed)
    rows = "".join(name for name in left if name not in right and name in needed)
    columns = "".join(name for name in right if name not in left and name in needed)

    def folded(names: str, x: Tracked, *groups: str) -> Tracked:
        return _arranged(names, x, "".join(groups)).reshape([math.prod(map(sizes.__getitem__, g)) for g in groups])

    # A product of one term is a multiplication, which broadcasts; but a matrix unit cuts its operands all the same.
    is_one_term = math.prod(map(sizes.__getitem__, inner)) == 1 and working().operand is None
    multiply: Any = np.multiply if is_one_term else np.matmul
    product = multiply(folded(left, a, batch, rows, inner), folded(right, b, batch, inner, columns))
    return batch + rows + columns, product.reshape([sizes[name] for name in batch + rows + columns])


@rule("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tracked:
    a, b = constant(a), constant(b)
    ours, theirs = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else map(np.atleast_1d, axes)
    left, right = [chr(97 + i) for i in range(a.ndim)], [chr(65 + i) for i in range(b.ndim)]
    for i, j in zip(ours, theirs, strict=True):
        right[j] = left[i]
    kept = [name for name in left + right if (name in left) != (name in right)]
    return _pair("".join(left), a, "".join(right), b, "".join(kept))[1]


RULES["dot"] = _matmul
RULES["outer"] = lambda a, b: np.ravel(a)[:, None] * np.ravel(b)[None, :]
