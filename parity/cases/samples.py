"""One call of an op, as plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from parity.protocol.ops import Array, Stretch
from parity.wire import message

# The styles at which no gradient is agreed on.
EXTREME = (
    "huge", "huge/positive", "huge/negative", "huge/high-bits", "tiny", "exponents", "nan", "inf", "-inf", "inf/all",
    "-inf/all", "infinities",
)  # fmt: skip
INVALID = "invalid"  # the style of arguments that must be refused
SUBNORMAL_UPSTREAM = "upstream:subnormal"  # a sample's name
FROZEN = "frozen:"  # in a sample's name, before the position of a tensor
FROM_MODEL = "model"  # the style of values that a model has computed
GIANT = 20_000_003  # terms: a float32 accumulator stalls at 2**24
_SEQUENCES, _SCALARS = (list, tuple), {int, float, bool, str, type(None)}
Leaf = TypeVar("Leaf")


@message
@dataclass(frozen=True, eq=False)
class Sample:
    """Arguments, in which tensors are `Array`s, at any depth of lists, tuples and dicts.

    With an `upstream`, the gradients are checked: output i gets `np.resize(upstream[i:], its shape)`, unless it is
    `unused`. `aliasing` is "in-place" for the API's in-place variant, "self" for that with the first tensor as every
    operand, and "view" for a write to the input after the call. With `second_order`, the gradients are differentiated
    again: gradient i gets `np.resize(upstream[::-1][i:], its shape)`.
    """

    name: str
    dtype: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    upstream: Array | None = None
    unused: tuple[int, ...] = ()
    aliasing: str = ""
    style: str = "typical"  # of its values
    not_on_cpu: str = ""  # why it is never put to Paddle's CPU, if so
    second_order: bool = False
    unknown_axes: tuple[tuple[int, ...], ...] = ()  # for each tensor, those whose size a graph is given as None
    earlier: tuple[Array, ...] = ()  # tensors of other sizes, on which the same graph is run first
    stretch: Stretch | None = None
    guarded: bool = False  # it is also made between guard bytes, and watched for a leak

    @property
    def variant(self) -> str:
        """Which of an op's checks it belongs to."""
        return "" if self.upstream is None else "double_grad" if self.second_order else "grad"

    @cached_property
    def arrays(self) -> list[Array]:
        return leaves((self.args, self.kwargs), Array)

    @property
    def empty(self) -> bool:
        return any(not array.data.size for array in self.arrays)

    @cached_property
    def size(self) -> int:
        """The number of elements in its largest tensor."""
        return max((array.data.size for array in self.arrays), default=0)

    @property
    def is_strided(self) -> bool:
        return any(array.layout != "contiguous" for array in self.arrays)

    @cached_property
    def is_edge(self) -> bool:
        """Whether a healthy model would never give this input: NaN, infinite, subnormal, empty, huge or invalid."""
        overflowed = self.upstream is not None and not np.isfinite(self.upstream.data.flat[:1]).all()
        odd_size = self.empty or self.size >= GIANT or self.stretch is not None
        return self.style in (*EXTREME, INVALID) or odd_size or overflowed or self.has_subnormal_upstream

    @property
    def frozen(self) -> int | None:
        """The position of the tensor that takes no gradient in this sample alone."""
        _, marker, position = self.name.rpartition(FROZEN)
        return int(position) if marker and position.isdecimal() else None

    @property
    def has_subnormal_upstream(self) -> bool:
        return self.name.endswith(SUBNORMAL_UPSTREAM)

    def arguments(self, convert: Callable[[Array], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return replaced((self.args, self.kwargs), Array, convert)

    def without_gradient(self) -> Sample:
        """The same call, for its outputs alone."""
        return replace(self, upstream=None, unused=(), second_order=False)

    def one_order_lower(self) -> Sample:
        """The same call, for the results that this one's gradients start from."""
        return replace(self, second_order=False) if self.second_order else self.without_gradient()

    def with_arrays(self, convert: Callable[[Array], Array], **changes: Any) -> Sample:
        args, kwargs = self.arguments(convert)
        return replace(self, args=args, kwargs=kwargs, earlier=tuple(map(convert, self.earlier)), **changes)

    def __str__(self) -> str:
        args, kwargs = self.arguments(lambda array: _Shown(f"{array.data.dtype}{list(array.data.shape)}"))
        return f"({', '.join([*map(repr, args), *(f'{name}={value!r}' for name, value in kwargs.items())])})"


class _Shown(str):
    __repr__ = str.__str__


def replaced(tree: Any, kind: type[Leaf], convert: Callable[[Leaf], Any]) -> Any:
    """`tree` with each leaf of one kind converted."""
    if isinstance(tree, kind):
        return convert(tree)
    if isinstance(tree, _SEQUENCES):
        skipped = () if kind in _SCALARS else _SCALARS
        return type(tree)([item if type(item) in skipped else replaced(item, kind, convert) for item in tree])
    if isinstance(tree, dict):
        return {name: replaced(item, kind, convert) for name, item in tree.items()}
    return tree


def leaves(tree: Any, kind: type[Leaf]) -> list[Leaf]:
    collected: list[Leaf] = []
    replaced(tree, kind, collected.append)
    return collected
