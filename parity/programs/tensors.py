"""Tensors as Paddle documents them, made of the catalogue's definitions. A program's truth is computed on these.

A view is an array of positions in the memory that it shares, so aliasing is NumPy's. A write replaces the memory's
tracked content, so the tape differentiates through it as through any other op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, partialmethod
from typing import Any
from weakref import WeakSet

import numpy as np

from parity.cases.op import Op
from parity.cases.ops import catalogue
from parity.cases.samples import leaves, replaced
from parity.families import VIEWS
from parity.judge.arithmetic import working
from parity.judge.formats import FORMATS, Format
from parity.judge.tracked import Tracked, constant, detached, plain, stored
from parity.judge.tracked.array import derive, rounding

_LARGEST = 1000.0  # a value; products of two still fit in float32 with room to spare
_MOST_ELEMENTS = 2000
_MOST_DECISIONS = 40
_HIGHEST_RANK = 5
_COPIES = ("clone", "assign")
_MAY_VIEW = (*VIEWS, "split", "split_with_num", "expand")  # the kernels whose result may or may not be a view
# The scale and bias that an operator has with a number, by its API and whether the number comes first.
_AS_SCALE: dict[tuple[str, bool], Callable[[float], tuple[float, float]]] = {
    **dict.fromkeys([("add", False), ("add", True)], lambda number: (1.0, number)),
    **dict.fromkeys([("multiply", False), ("multiply", True)], lambda number: (number, 0.0)),
    ("subtract", False): lambda number: (1.0, -number),
    ("subtract", True): lambda number: (-1.0, number),
    ("divide", False): lambda number: (1 / number, 0.0),
}


class Discard(Exception):
    """The program can prove nothing, for the reason in its message."""


class Invalid(Exception):
    """Paddle refuses such a program, or does not say what it means."""


@dataclass(eq=False)
class Memory:
    content: Any  # tracked if it holds floats
    holder: str = ""  # "input", "parameter" or "buffer"
    sealed: bool = False  # it must not be written to, since Paddle does not say who else would see that
    readers: int = 0  # the ops that have read it in this call
    views: WeakSet[Tensor] = field(default_factory=WeakSet)

    @property
    def takes_gradient(self) -> bool:
        return getattr(self.content, "node", None) is not None


class Runtime:
    """The state of one evaluation. `note` is told each part of the program's shape, and may raise to refuse it."""

    def __init__(self, declarations: Mapping[str, str], note: Callable[[str], None], nudge: int = 0) -> None:
        self.declarations, self.note = declarations, note
        self.grad_enabled, self.under_amp, self.decisions = True, False, 0
        self._nudge, self._random = nudge, np.random.default_rng(0) if nudge else None

    def op(self, api: str) -> Op:
        op = catalogue().get(self.declarations.get(api, api.removeprefix("nn.functional.")))
        if op is None or op.truth is None:
            raise Invalid(f"{api} has no definition")
        return op

    def call(self, api: str, *args: Any, **kwargs: Any) -> Any:
        op, tensors = self.op(api), leaves((args, kwargs), Tensor)
        definition: Any = op.truth
        if op.view and len(tensors) == 1:
            view = args[0].view_by(lambda positions: definition(positions, *args[1:], **kwargs))
            if view is not None:
                return view
        if op.name != "scale":  # the shrinker puts that in the place of whatever does not matter
            self.note(op.name)
        elif (factors := dict(zip(("scale", "bias"), args[1:], strict=False)) | kwargs).get("scale", 1) == 1:
            self.note("shift" if factors.get("bias") else "identity")
        for part in _of_operands(op, tensors):
            self.note(part)
        operands = {tensor: tensor.read() for tensor in tensors}
        if self.under_amp:
            operands = {tensor: rounded_to(working().storage, value) for tensor, value in operands.items()}
        args, kwargs = replaced((args, kwargs), Tensor, lambda tensor: operands[tensor].copy())
        dtype, *others = {tensor.dtype for tensor in tensors if tensor.dtype in FORMATS} or [working().storage.name]
        if others:
            raise Invalid("its floats have several dtypes")

        def wrapped(result: Any) -> Any:
            if isinstance(result, list | tuple):
                if len(result) < 2 or any(part is None for part in result):
                    raise Invalid("Paddle may pack these results in another way")
                return [wrapped(part) for part in result]
            tensor = self.result(result.copy() if op.name in _COPIES else result, dtype)
            for operand, value in operands.items() if op.name not in _COPIES else ():
                if op.view or op.kernels[0] in _MAY_VIEW or np.shares_memory(plain(result), plain(value)):
                    tensor.memory.sealed = operand.memory.sealed = True
            return tensor

        return wrapped(definition(*args, **kwargs))

    def result(self, value: Any, dtype: str) -> Tensor:
        """A new tensor that holds what an op has computed."""
        if np.any(getattr(value, "unsure", False)):
            raise Discard("rounding could flip a decision")
        if np.ma.isMaskedArray(value) or np.iscomplexobj(plain(value)) or not 0 < np.size(value) <= _MOST_ELEMENTS:
            raise Invalid("its result is undefined, complex, empty or large")
        if np.asarray(plain(value)).dtype.kind in "biu":
            return Tensor(self, Memory(np.asarray(value)), np.asarray(value).dtype.name)
        if getattr(value, "cast", None) not in (None, dtype):
            raise Invalid("its result has another dtype")
        if not isinstance(value, Tracked):
            value = Tracked(value, 2 * working().wide.unit_roundoff * np.abs(value), 2)
        value = stored(value if self.grad_enabled else detached(value))
        if not (np.abs(value.value).max() <= _LARGEST and np.max(value.bound()) < np.inf):
            raise Discard("its numbers leave the ordinary range")
        return Tensor(self, Memory(self._nudged(value)), dtype)

    def _nudged(self, x: Tracked) -> Tracked:
        """`x` as honest rounding might leave it, if this evaluation asks whether that changes any decision."""
        if self._random is None or x.error is None:
            return x
        reach = np.maximum(x.error / 4, np.minimum(x.error, working().storage.unit_roundoff * np.abs(x.value)))
        shares = self._random.uniform(0.75, 1, x.shape) * self._random.choice([-1, 1], x.shape)
        return derive(x.value + self._nudge * shares * reach, x.error, [(x, lambda g: g)])


def _of_operands(op: Op, tensors: list[Tensor]) -> Iterator[str]:
    for tensor in tensors:
        tensor.memory.readers += 1
        yield from ["reread"] * (tensor.memory.readers > 1) + ["0-D"] * (not tensor.ndim and op.pointwise)
    if op.pointwise and len({tuple(tensor.shape) for tensor in tensors}) > 1:
        yield "broadcast"


def rounded_to(format: Format, x: Any) -> Any:
    """`x` with room for its rounding to this format, and for that of its gradient."""
    if not isinstance(x, Tracked):
        return x
    return derive(x.value, x.bound() + rounding(x.value, format), [(x, partial(rounded_to, format))], 1)


class Tensor:
    """`positions` is None for the tensor that owns its memory."""

    def __init__(
        self, runtime: Runtime, memory: Memory, dtype: str, positions: Any = None, is_detached: bool = False
    ) -> None:
        self.runtime, self.memory, self.dtype = runtime, memory, dtype
        self.positions, self.is_detached = positions, is_detached
        if positions is not None:
            memory.views.add(self)

    @property
    def shape(self) -> list[int]:
        return list((self.memory.content if self.positions is None else self.positions).shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def takes_gradient(self) -> bool:
        return self.memory.takes_gradient and not self.is_detached

    def read(self) -> Any:
        content = detached(self.memory.content) if self.is_detached else self.memory.content
        value = content if self.positions is None else content.reshape(-1)[self.positions]
        return value if isinstance(value, Tracked) else np.asarray(value)

    def view_by(self, select: Callable[[np.ndarray], Any]) -> Tensor | None:
        """The view that `select` makes of an array, or None if it makes a copy."""
        own = self._positions()
        chosen = select(own)
        if not (isinstance(chosen, np.ndarray) and np.shares_memory(chosen, own)):
            return None
        if chosen.ndim > _HIGHEST_RANK:
            raise Invalid("Paddle's kernels take no such rank")
        self.runtime.note("view" if own.ndim else "view-of-0-D")
        is_detached = self.is_detached or not self.runtime.grad_enabled
        return Tensor(self.runtime, self.memory, self.dtype, chosen, is_detached)

    def write(self, value: Any, index: Any = ...) -> Tensor:
        memory, note = self.memory, self.runtime.note
        if isinstance(value, Tensor) and (value.dtype != self.dtype or value.ndim > np.ndim(self._positions()[index])):
            raise Invalid("the value does not fit")
        value = value.read() if isinstance(value, Tensor) else value
        unseen = (self.is_detached or not self.runtime.grad_enabled) and memory.takes_gradient
        outlives = (memory.holder or self.is_detached) and (memory.takes_gradient or getattr(value, "node", None))
        targets = self._positions()[index]
        if memory.sealed or memory.holder == "parameter" or unseen or outlives:
            raise Invalid("this tensor may not be written to")
        if not np.size(targets) or len(np.unique(targets)) < np.size(targets):
            raise Invalid("the writes overlap, or there are none")
        if memory.views:
            note("view-write")
        if memory.holder:
            note(f"{memory.holder}-write")
        flat = memory.content.reshape(-1).copy()
        flat[targets] = stored(constant(value)) if isinstance(flat, Tracked) else value
        memory.content = flat.reshape(memory.content.shape)
        return self

    def _positions(self) -> np.ndarray:
        content = self.memory.content
        return np.arange(content.size).reshape(content.shape) if self.positions is None else self.positions

    def _require_apart(self, operands: Any) -> None:
        """An in-place op leaves it open in which order it reads and writes, unless an operand is the target itself."""
        for operand in leaves(operands, Tensor):
            overlaps = operand.memory is self.memory and np.isin(operand._positions(), self._positions()).any()
            if overlaps and not np.array_equal(operand._positions(), self._positions()):
                raise Invalid("an operand overlaps the target")

    def __getitem__(self, index: Any) -> Tensor:
        items = self._items(index)
        whole = items if any(item is ... for item in items) else (*items, ...)  # so that one element is a view too
        if (view := self.view_by(lambda positions: positions[whole])) is not None:
            return view
        self.memory.readers += 1
        copy = self.runtime.result(self.read()[items], self.dtype)
        if "scalar" in map(_spelling, _listed(index)):  # Paddle may take it for an int, and make a view
            self.memory.sealed = copy.memory.sealed = True
        return copy

    def __setitem__(self, index: Any, value: Any) -> None:
        items = self._items(index)
        if isinstance(value, Tensor) and value.memory is self.memory:
            read, written = value._positions(), self._positions()[items]
            if np.isin(read, written).any() and not np.array_equal(read, written):
                raise Invalid("the value overlaps the target")
        self.runtime.note("setitem")
        self.write(value, items)

    def _items(self, index: Any) -> tuple[Any, ...]:
        """The index as NumPy takes it."""
        spellings = [_spelling(item) for item in _listed(index)]
        picking = [i for i, spelling in enumerate(spellings) if spelling in ("int", "scalar", "array", "mask")]
        if {"int", "scalar"} & {*spellings} and {"array", "mask"} & {*spellings} and np.diff(picking).max() > 1:
            raise Invalid("NumPy and PyTorch order its axes differently")
        if (self.positions is not None or self.memory.sealed) and {"array", "mask"} & {*spellings}:
            spellings.append("into-view")
        if spellings.count("none") > 1:
            spellings.append("nones")
        for spelling in filter(None, spellings):
            self.runtime.note(f"index-{spelling}")
        return tuple(item.read() if isinstance(item, Tensor) else item for item in _listed(index))

    def __getattr__(self, name: str) -> Any:
        """A method is the function of its name, and an in-place one writes that function's result."""
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("T", "mT"):
            return self.runtime.call(f"Tensor.{name}", self)
        if not name.endswith("_"):
            api = f"Tensor.{name}" if f"Tensor.{name}" in catalogue() else name
            return partial(self.runtime.call, api, self)

        def in_place(*args: Any, **kwargs: Any) -> Tensor:
            self.runtime.note("in-place")
            self._require_apart((args, kwargs))
            before, self.memory.readers = (self.memory.sealed, self.memory.readers), 0
            result = self.runtime.call(name[:-1], self, *args, **kwargs)
            self.memory.sealed, self.memory.readers = before
            if result.shape != self.shape:
                raise Invalid("its result has another shape")
            return self.write(result)

        return in_place

    def fill_(self, value: float) -> Tensor:
        self.runtime.note("in-place")
        self.runtime.note("fill_")
        return self.write(value)

    def zero_(self) -> Tensor:
        return self.fill_(0.0)

    def detach(self) -> Tensor:
        self.runtime.note("detach")
        return Tensor(self.runtime, self.memory, self.dtype, self._positions(), is_detached=True)

    def astype(self, dtype: str) -> Tensor:
        runtime, value = self.runtime, self.read()
        self.memory.readers += 1
        runtime.note("cast" if dtype in FORMATS else "cast-to-integer")
        if dtype == self.dtype:
            self.memory.sealed = True
            return self
        if dtype in FORMATS:
            formats = [FORMATS[name] for name in (dtype, self.dtype) if name in FORMATS]
            narrowest = min(formats, key=lambda format: format.bits)
            return runtime.result(rounded_to(narrowest, constant(value)), dtype)
        whole: Any = np.trunc(constant(value))
        if np.any(whole.bound()):
            raise Discard("rounding could flip a decision")
        return runtime.result(whole.value.astype(dtype), dtype)

    def _operator(self, api: str, reflected: bool, other: Any) -> Tensor:
        if isinstance(other, Tensor):
            if (self.dtype in FORMATS) != (other.dtype in FORMATS):
                raise Invalid("an integer meets a float")
        elif self.dtype not in FORMATS:
            other = self.runtime.result(np.asarray(other, self.dtype), self.dtype)
        elif as_scale := _AS_SCALE.get((api, reflected)):
            return self.runtime.call("scale", self, *as_scale(float(other)))
        return self.runtime.call(api, *((other, self) if reflected else (self, other)))

    __add__, __radd__ = (partialmethod(_operator, "add", False), partialmethod(_operator, "add", True))
    __sub__, __rsub__ = (partialmethod(_operator, "subtract", False), partialmethod(_operator, "subtract", True))
    __mul__, __rmul__ = (partialmethod(_operator, "multiply", False), partialmethod(_operator, "multiply", True))
    __truediv__ = partialmethod(_operator, "divide", False)
    __rtruediv__ = partialmethod(_operator, "divide", True)
    __matmul__ = partialmethod(_operator, "matmul", False)
    __gt__, __lt__ = (partialmethod(_operator, "greater_than", False), partialmethod(_operator, "less_than", False))

    def __neg__(self) -> Tensor:
        return self * -1

    def __bool__(self) -> bool:
        self.runtime.decisions += 1
        if self.dtype != "bool" or self.shape not in ([], [1]) or self.runtime.decisions > _MOST_DECISIONS:
            raise Invalid("it is no condition, or the loop does not end")
        return bool(self.read().item())

    def __index__(self) -> int:
        if self.dtype not in ("int32", "int64") or self.shape:
            raise Invalid("it is no whole number")
        self.runtime.note("tensor-as-number")
        return int(self.read())

    def __iter__(self) -> Iterator[Tensor]:
        self.memory.sealed = True
        return (self[i] for i in range(self.shape[0]))


def _listed(index: Any) -> list[Any]:
    return list(index) if isinstance(index, tuple) else [index]


def _spelling(item: Any) -> str:
    """How an item of an index is spelt. A plain slice has no name."""
    if isinstance(item, Tensor):
        return "mask" if item.dtype == "bool" else "array" if item.ndim else "scalar"
    if isinstance(item, slice):
        return "" if item.step is None else "step" if item.step > 0 else "reversed"
    return {int: "int", list: "array", type(None): "none", type(...): "ellipsis"}[type(item)]


class Module:
    """Stands for `paddle`, or for a module under it."""

    def __init__(self, runtime: Runtime, path: str = "") -> None:
        self._runtime, self._path = runtime, path

    def __getattr__(self, name: str) -> Module:
        return Module(self._runtime, f"{self._path}.{name}".lstrip("."))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _NoGrad(self._runtime) if self._path == "no_grad" else self._runtime.call(self._path, *args, **kwargs)


@dataclass
class _NoGrad:
    runtime: Runtime

    def __enter__(self) -> None:
        self.runtime.note("no_grad-block")
        self._before, self.runtime.grad_enabled = self.runtime.grad_enabled, False

    def __exit__(self, *exception: object) -> None:
        self.runtime.grad_enabled = self._before
