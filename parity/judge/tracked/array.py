"""The tracked array, and the tape that differentiates it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from parity.judge.arithmetic import working
from parity.judge.formats import FLOAT32, FORMATS, Format

Pull = Callable[["Tracked"], "Tracked"]  # from a result's gradient to one operand's
RULES: dict[str, Callable[..., Any]] = {}  # by the name of a NumPy function or ufunc: "sum", "add", "add.at"
_RECORDING = ContextVar("recording", default=True)


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


class Node:
    """A place on the tape."""

    __slots__ = ("links", "order")
    _orders = itertools.count()

    def __init__(self, links: Sequence[tuple[Node, Pull]] = ()) -> None:
        self.links, self.order = links, next(self._orders)


class Tracked(NDArrayOperatorsMixin):
    """A float64 `value`, and a bound on how far from it an honest computation in the working formats may land.

    `error` is None where all is exact, and infinite for an element that can be anything. `depth` counts the
    roundings on the longest path here. `cast` names the dtype when it is not that of the inputs. A product keeps
    its `factors`, since a kernel may multiply them in any order.
    """

    __slots__ = ("cast", "depth", "error", "factors", "node", "value")

    def __init__(self, value: Any, error: Any = None, depth: int = 0, node: Node | None = None) -> None:
        value = np.asarray(value)
        self.value: np.ndarray = value.astype(np.complex128 if value.dtype.kind == "c" else np.float64, copy=False)
        if error is not None and getattr(error, "shape", None) != value.shape:
            error = np.broadcast_to(error, value.shape)
        self.error: Any = error
        self.depth, self.node = depth, node
        self.cast: str | None = None
        self.factors: tuple[np.ndarray, ...] = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        (out,) = kwargs.pop("out", [self])  # `x += y` rebinds x
        if not isinstance(out, Tracked | np.ndarray):
            raise TypeError(f"{ufunc.__name__} has no such argument: {out!r}")
        return _apply(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _apply(function.__name__, args, kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("this would drop a tracked array's error and gradient; call plain(x) if that is meant")

    def __getattr__(self, name: str) -> Any:
        if name in ("real", "imag"):
            return RULES[name](self)
        if name in RULES:  # x.sum(...) is np.sum(x, ...)
            return lambda *args, **kwargs: RULES[name](self, *args, **kwargs)
        raise AttributeError(name)

    def __getitem__(self, index: Any) -> Tracked:
        return RULES["getitem"](self, index)

    def __setitem__(self, index: Any, values: Any) -> None:
        self.become(RULES["setitem"](self, index, values))

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Tracked]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"Tracked({self.value!r}, error={self.error!r})"

    shape = property(lambda self: self.value.shape)
    ndim = property(lambda self: self.value.ndim)
    size = property(lambda self: self.value.size)
    dtype = property(lambda self: self.value.dtype)

    @property
    def T(self) -> Tracked:
        return RULES["transpose"](self)

    def reshape(self, *shape: Any) -> Tracked:
        return RULES["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tracked:
        return RULES["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Tracked:
        return self.reshape(-1)

    def copy(self) -> Tracked:
        twin = Tracked(self.value)
        twin.become(self)
        return twin

    def astype(self, dtype: Any) -> Any:
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        if name not in FORMATS:
            return self.value.astype(name)
        result = self.copy()
        result.cast = name
        return result

    def become(self, other: Tracked) -> None:
        self.value, self.error, self.depth, self.node = other.value, other.error, other.depth, other.node
        self.factors = other.factors

    def bound(self) -> Any:
        """The error, as a number or an array."""
        return 0.0 if self.error is None else self.error


def _apply(name: str, args: Any, kwargs: Any) -> Any:
    if name not in RULES:
        raise NotImplementedError(
            f"no error rule for {name}: build it from other functions, or see moved() and opaque()"
        )
    return RULES[name](*args, **kwargs)


def plain(x: Any) -> Any:
    """The value alone, for use as an index or in a decision."""
    return x.value if isinstance(x, Tracked) else x


def constant(x: Any) -> Tracked:
    """Any operand as a tracked array.

    A Python float stands for an attribute, which Paddle keeps as float32 and may cast to the tensor's dtype.
    NumPy's floats, such as `np.sqrt(2)`, are constants of the maths, which a kernel has in its working format.
    """
    if isinstance(x, Tracked):
        return x
    if type(x) is int and abs(x) <= 256:
        return Tracked(x)
    if type(x) is float:
        error: Any = _attribute_error(x, working().storage)
        return Tracked(x, np.float64(error), 1) if error else Tracked(x)
    value = Tracked(x).value
    error = 0 if value.dtype.kind == "c" else np.abs(working().step.round(value) - value)
    error = np.where(error < np.inf, error, 0.0)
    return Tracked(value, error, 1) if error.any() else Tracked(value)


@lru_cache(maxsize=1024)
def _attribute_error(x: float, storage: Format) -> float:
    errors = (abs(float(format.round(x)) - x) for format in (FLOAT32, storage))
    worst = max((error for error in errors if error < np.inf), default=0.0)
    return worst and max(worst, FLOAT32.unit_roundoff * abs(x))  # a kernel may multiply two of them as float32


def derive(value: Any, error: Any, links: Iterable[tuple[Tracked, Pull]], roundings: int = 0) -> Tracked:
    """The result of one operation, put on the tape if any operand is."""
    depth, taped = 0, []
    for operand, pull in links:
        depth = max(depth, operand.depth)
        if operand.node is not None:
            taped.append((operand.node, pull))
    return Tracked(value, error, depth + roundings, Node(taped) if taped and _RECORDING.get() else None)


def rounding(value: np.ndarray, format: Format) -> np.ndarray:
    """The error of rounding `value` to `format`."""
    size = np.abs(value)
    error = np.minimum(size, working().underflow(format))
    size *= format.unit_roundoff * unaveraged(size)
    error += size
    return error


def unaveraged(size: np.ndarray) -> Any:
    """The share of each element's rounding that may be left in a mean over all. Near numbers round alike."""
    if not working().averaged or not size.size:
        return 1.0
    eighth = working().storage.spacing(size) / 8
    _, kinds, counts = np.unique(np.rint(size / eighth) * eighth, return_inverse=True, return_counts=True)
    return np.sqrt(counts / size.size)[kinds].reshape(size.shape)


def settle(value: np.ndarray, error: Any, unknown: Callable[[], Any]) -> Any:
    """Clear up after non-finite numbers: they are exact, unless `unknown()` says that an operand could be anything."""
    if np.isfinite(np.add.reduce(error, None) + np.add.reduce(value, None)):
        return error
    return np.where(unknown(), np.inf, np.where(np.isfinite(value) & ~np.isnan(error), error, 0.0))


def incoming(x: Tracked) -> Any:
    """An operand's error. One that has overflowed the working format on the way here can be anything."""
    if x.depth and x.error is not None and x.value.size:
        size, largest = np.abs(x.value), working().step.max
        if np.fmax.reduce(size, None) > largest:
            return np.where((size > largest) & (size < np.inf), np.inf, x.error)
    return x.error


def stored(x: Any) -> Any:
    """`x` written to memory in the tensors' dtype, as between two kernels."""
    formats = working()
    if not isinstance(x, Tracked) or x.error is None or formats.storage is formats.wide:
        return x
    error = x.error + np.where(np.isfinite(x.value), rounding(x.value, formats.storage), 0.0)
    error = np.where(np.isfinite(x.value) & (np.abs(x.value) > formats.storage.max), np.inf, error)
    return derive(x.value, error, [(x, lambda g: g)], 1)


def detached(x: Any) -> Any:
    """`x` with its error but no gradient."""
    return Tracked(x.value, x.error, x.depth) if isinstance(x, Tracked) else x


def either(first: Any, second: Any) -> Any:
    """One quantity that has two honest formulas. It has the first's value and gradient, and the larger error."""
    if not isinstance(first, Tracked):
        return first
    return derive(first.value, np.fmax(first.bound(), second.bound()), [(first, lambda g: g)], 2)


def roughly(x: Any, error: Any) -> Any:
    """`x` with the absolute `error` added to its bound. Use it only for an error too small to matter."""
    return derive(x.value, x.bound() + error, [(x, lambda g: g)], 2) if isinstance(x, Tracked) else x


def or_backward(function: Callable[[Any], Any], x: Any, formula: Callable[[Tracked, Tracked], Tracked]) -> Any:
    """`function(x)`, with room for a gradient kernel that starts from the saved result, as `formula(upstream, y)`."""
    if not isinstance(x, Tracked):
        return function(x)
    room: list[Any] = [0.0]

    def leaving(g: Tracked) -> Tracked:
        room[0] = formula(g, stored(detached(y))).bound()
        return g

    def arriving(g: Tracked) -> Tracked:
        return Tracked(g.value, np.fmax(g.bound(), room[0]), 2)

    y = function(derive(x.value, x.error, [(x, arriving)]))
    return derive(y.value, y.error, [(y, leaving)])


def gradients(outputs: Sequence[Tracked], upstreams: Sequence[Tracked], inputs: Sequence[Tracked]) -> list[Tracked]:
    """The gradient of Σ output·upstream for each input, with the error that computing it backwards may cause."""
    sums: dict[Node, Tracked] = {}

    def add(node: Node, gradient: Tracked) -> None:
        sums[node] = _in_any_order(sums[node], gradient) if node in sums else gradient

    token = _RECORDING.set(False)
    try:
        for output, upstream in zip(outputs, upstreams, strict=True):
            if output.node is not None:
                add(output.node, upstream)
        for node in sorted(_reachable(sums), key=lambda node: -node.order):
            if node.links:
                gradient = sums.pop(node)
                for parent, pull in node.links:
                    add(parent, pull(gradient))
    finally:
        _RECORDING.reset(token)
    return [sums[operand.node] if operand.node in sums else Tracked(np.zeros(operand.shape)) for operand in inputs]


def _in_any_order(a: Tracked, b: Tracked) -> Tracked:
    """Two parts of a gradient. A kernel may add others between them, so even exact ones that cancel leave an error."""
    total = a + b
    smaller = np.minimum(np.abs(a.value), np.abs(b.value))
    total.error = total.error + np.where(smaller < np.inf, 2 * working().partial.unit_roundoff * smaller, 0.0)
    return total


def _reachable(roots: Iterable[Node]) -> set[Node]:
    seen, waiting = set(roots), list(roots)
    while waiting:
        for parent, _ in waiting.pop().links:
            if parent not in seen:
                seen.add(parent)
                waiting.append(parent)
    return seen
