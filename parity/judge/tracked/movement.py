"""Functions that only move elements. One rule serves them all: the same function, applied to positions."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from parity.judge.tracked.array import RULES, Tracked, constant, derive, plain, rule
from parity.judge.tracked.sums import scatter_sum


def moved(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)`, for any NumPy code that only copies elements and fills the rest with zeros."""
    if not any(isinstance(array, Tracked) for array in arrays):
        return function(*arrays)
    sources = [constant(array) for array in arrays]
    values, errors = function(*(source.value for source in sources)), None
    if any(source.error is not None for source in sources):
        errors = function(*(np.zeros(source.shape) if source.error is None else source.error for source in sources))
    shapes = [source.shape for source in sources]
    starts = np.cumsum([1] + [source.size for source in sources])  # position 0 is a filled zero

    @cache
    def positions() -> Any:
        return function(*(np.arange(starts[i], starts[i + 1]).reshape(shape) for i, shape in enumerate(shapes)))

    def pull(source: int, part: int | None, g: Tracked) -> Tracked:
        origin = (positions() if part is None else positions()[part]) - starts[source]
        return scatter_sum(g, origin, shapes[source])

    def result(part: int | None, value: Any, error: Any) -> Tracked:
        return derive(value, error, [(source, partial(pull, i, part)) for i, source in enumerate(sources)])

    if isinstance(values, list | tuple):
        return [result(i, value, None if errors is None else errors[i]) for i, value in enumerate(values)]
    return result(None, values, errors)


def _first(function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    return moved(lambda array: function(array, *args, **kwargs), x)


def _joined(function: Callable[..., Any], arrays: Any, *args: Any, **kwargs: Any) -> Any:
    return moved(lambda *operands: function(operands, *args, **kwargs), *arrays)


def _reshaped(function: Callable[..., Any], x: Tracked, *args: Any, **kwargs: Any) -> Tracked:
    """A shortcut for the functions that keep the order of elements."""
    value, shape = function(x.value, *args, **kwargs), x.shape
    error = None if x.error is None else np.reshape(x.error, value.shape)
    return derive(value, error, [(x, lambda g: g.reshape(shape))])


for _name in """transpose swapaxes moveaxis rollaxis broadcast_to flip fliplr flipud roll rot90 tile repeat take
    take_along_axis compress delete diag diagflat diagonal tril triu split array_split hsplit vsplit dsplit resize
    """.split():  # noqa: SIM905
    RULES[_name] = partial(_first, getattr(np, _name))
for _name in ("concatenate", "stack", "hstack", "vstack", "dstack", "column_stack"):
    RULES[_name] = partial(_joined, getattr(np, _name))
for _name in ("reshape", "ravel", "squeeze", "expand_dims", "atleast_1d", "atleast_2d", "atleast_3d"):
    RULES[_name] = partial(_reshaped, getattr(np, _name))
RULES["sliding_window_view"] = partial(_first, np.lib.stride_tricks.sliding_window_view)
RULES["getitem"] = lambda x, index: moved(lambda array: array[index], x)
RULES["meshgrid"] = lambda *arrays, **kwargs: moved(partial(np.meshgrid, **kwargs), *arrays)
RULES["broadcast_arrays"] = partial(moved, np.broadcast_arrays)
RULES["copy"] = Tracked.copy
RULES["zeros_like"] = lambda x, shape=None: Tracked(np.zeros_like(x.value, shape=shape))
RULES["ones_like"] = lambda x, shape=None: Tracked(np.ones_like(x.value, shape=shape))
RULES["full_like"] = lambda x, fill, shape=None: np.broadcast_to(constant(fill), x.shape if shape is None else shape)


@rule("setitem")
def _assigned(x: Tracked, index: Any, values: Any) -> Tracked:
    def assign(target: np.ndarray, source: np.ndarray) -> np.ndarray:
        target = np.array(target)
        target[index] = source
        return target

    return moved(assign, x, values)


@rule("put_along_axis")
def _put_along_axis(x: Tracked, indices: np.ndarray, values: Any, axis: int) -> None:
    def assign(target: np.ndarray, source: np.ndarray) -> np.ndarray:
        target = np.array(target)
        np.put_along_axis(target, indices, source, axis)
        return target

    x.become(moved(assign, x, values))


@rule("add.at")
def _add_at(x: Tracked, index: Any, values: Any) -> None:
    targets = np.arange(x.size).reshape(x.shape)[index]
    terms: Any = np.concatenate([x.ravel(), np.broadcast_to(constant(values), targets.shape).ravel()])
    x.become(scatter_sum(terms, np.concatenate([np.arange(x.size), targets.ravel()]), x.shape))


@rule("pad")
def _pad(x: Tracked, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Tracked:
    if mode != "constant":
        return moved(lambda array: np.pad(array, pad_width, mode), x)
    return moved(lambda array, fill: np.pad(array, pad_width, constant_values=fill), x, constant_values)


@rule("sort")
def _sort(x: Any, axis: int = -1, kind: Any = None) -> Any:
    return np.take_along_axis(x, np.argsort(plain(x), axis, kind="stable"), axis)
