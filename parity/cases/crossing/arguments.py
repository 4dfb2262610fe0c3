"""The values that an argument may take beyond the declared ones. They follow from its name, which tells its role."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from parity.cases.domains import Shape

# A value may depend on the first tensor's shape, and on the other arguments.
Derived = Callable[[Shape, Mapping[str, Any]], Any]

AXES = ("axis", "_axis", "axes", "dim", "axis1", "axis2", "dim1", "dim2", "start_axis", "stop_axis")
_PERMUTATIONS = ("perm", "dims")
_OFFSETS = ("offset", "diagonal", "shifts")
# At zero these switch a term off. An `epsilon` or a `std` of zero has no meaning.
_FACTORS = (
    "alpha", "beta", "bias", "decay", "gamma", "margin", "momentum", "mu", "negative_slope", "scale",
    "threshold", "rtol", "atol",
)  # fmt: skip


def derived(name: str, declared: Sequence[Any], ranks: int) -> Iterator[Any]:
    """More values for an argument, of the sorts that it is declared with. Axes reach up to a rank of `ranks`."""
    numbers = [value for value in declared if type(value) is int]
    lists = [value for value in declared if isinstance(value, list | tuple) and {*map(type, value)} == {int}]
    if name in AXES:
        yield from range(-ranks, ranks) if numbers else ()
        for sort, length in dict.fromkeys((type(value), len(value)) for value in lists):
            yield from map(sort, _lists_of_axes(length))
    elif name in _PERMUTATIONS and lists:
        yield from map(_permutation, _ORDERS)
    elif name in _OFFSETS and numbers:
        yield from (_offset(sign, beyond) for beyond in (-1, 0, 2) for sign in (1, -1))
        yield 0
    elif name in _BOUNDS and lists:
        yield from map(_bound, _BOUNDS[name])
    elif name in _FACTORS and any(type(value) is float for value in declared):
        yield 0.0


def fits(attrs: Mapping[str, Any], rank: int) -> bool:
    """Whether each axis exists at this rank, and no list names one twice. A scalar has the axes 0 and -1."""
    for value in (attrs[name] for name in AXES if name in attrs):
        axes = [axis for axis in (value if isinstance(value, list | tuple) else [value]) if type(axis) is int]
        count = max(rank, 1)
        if not all(-count <= axis < count for axis in axes) or len({axis % count for axis in axes}) < len(axes):
            return False
    return True


def drops_a_term(attrs: Mapping[str, Any]) -> bool:
    return any(type(attrs.get(name)) is float and attrs[name] == 0 for name in _FACTORS)


def _lists_of_axes(length: int) -> list[list[int]]:
    """At either end and inside, ascending and descending, with a negative axis in each place."""
    first, last, both_ends = [*range(length)], [*range(-length, 0)], [0, *range(1 - length, 0)]
    return [first, last, last[::-1], both_ends, both_ends[::-1], [axis + 1 for axis in first]]


# A rotation is not its own inverse, and the two rotations are each other's.
_ORDERS: tuple[Callable[[list[int]], list[int]], ...] = (
    lambda axes: axes[1:] + axes[:1],
    lambda axes: axes[-1:] + axes[:-1],
    lambda axes: axes[::-1],
    lambda axes: axes[:1] + axes[2:] + axes[1:2],
    lambda axes: [axis - len(axes) for axis in axes[1:] + axes[:1]],
)


def _permutation(order: Callable[[list[int]], list[int]]) -> Derived:
    return lambda shape, others: order(list(range(len(shape))))


def _offset(sign: int, beyond: int) -> Derived:
    """The last place inside the longer side, the first outside it, and one further out."""
    return lambda shape, others: sign * (max(shape) + beyond)


_BOUNDS: dict[str, tuple[Callable[[int], int], ...]] = {
    "starts": (
        lambda size: -size - 2, lambda size: -size, lambda size: 0, lambda size: -2, lambda size: size - 1,
        lambda size: size + 1,
    ),
    "ends": (lambda size: size + 2, lambda size: size, lambda size: -1, lambda size: 1 - size, lambda size: 2),
}  # fmt: skip


def _bound(position: Callable[[int], int]) -> Derived:
    return lambda shape, others: [position(shape[axis]) for axis in others["axes"]]
