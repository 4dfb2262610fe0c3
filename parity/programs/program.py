"""A program as plain data, and the shape by which its faults are named."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from parity.vocabulary import HALVES, PROGRAM

# Inputs are x0, x1, …; parameters are self.w0, …; buffers are self.b0, …; and all other tensors are v0, ….
TENSOR_NAME = re.compile(r"(?<![\w.])(?:[xv]|self\.[wb])\d+\b")
JIT_LOAD, PREDICTOR = "jit.load", "predictor"

Shape = frozenset[str]  # the parts of a program that may matter to a fault, such as "if", "view-write" or "matmul"


@dataclass(frozen=True, eq=False)
class Call:
    """One call of the model.

    Args:
        inputs: The arrays, by name.
        before: What is done to the model first: "train", "eval", "to", "set_value" or "reload".
        dtype: That of the model's floats from this call on.
        grad: Whether the outputs are differentiated. If not, the call is made under `no_grad`.
        amp: The dtype of `auto_cast`, if it is on.
        deferred: Whether its backward pass waits until all calls have been made.
    """

    inputs: Mapping[str, np.ndarray]
    dtype: str
    before: str = ""
    grad: bool = False
    amp: str = ""
    deferred: bool = False


@dataclass(frozen=True, eq=False)
class Program:
    """A Layer, and a history of calls to it.

    Args:
        body: The source of `forward`, without its `return`.
        outputs: The names of what it returns.
        state: The parameters and buffers, by name.
        calls: The history.
        frozen: The float inputs and parameters that take no gradient.
        declarations: The catalogue's op for each API that has several.
        open_sizes: Whether a graph is given None for the sizes that differ between calls.
        export: `JIT_LOAD` or `PREDICTOR`, if the model is saved and the calls are made to what is loaded.
    """

    body: str
    outputs: tuple[str, ...]
    state: Mapping[str, np.ndarray]
    calls: tuple[Call, ...]
    frozen: frozenset[str] = frozenset()
    declarations: Mapping[str, str] = field(default_factory=dict)
    open_sizes: bool = False
    export: str = ""

    @property
    def inputs(self) -> list[str]:
        return list(self.calls[0].inputs)

    @property
    def has_gradients(self) -> bool:
        return any(call.grad for call in self.calls)

    def wants_gradient(self, name: str, array: np.ndarray) -> bool:
        return self.has_gradients and is_float(array) and not is_buffer(name) and name not in self.frozen

    def open_axes(self, name: str) -> list[int]:
        """The axes of an input whose sizes differ between calls."""
        sizes = zip(*(call.inputs[name].shape for call in self.calls), strict=True)
        return [axis for axis, seen in enumerate(sizes) if len(set(seen)) > 1]

    def pruned(self) -> Program:
        """The same program, without the inputs and parameters that it does not use. A buffer may just be kept."""
        used = {*TENSOR_NAME.findall(self.body), *self.outputs, *filter(is_buffer, self.state)}

        def kept(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {name: array for name, array in arrays.items() if name in used}

        calls = tuple(replace(call, inputs=kept(call.inputs)) for call in self.calls)
        return replace(self, state=kept(self.state), calls=calls)

    def in_float32(self) -> Program:
        """The same program with no half precision, as Paddle's CPU can run it."""

        def widened(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {
                name: array.astype(np.float32) if array.dtype.name in HALVES else array
                for name, array in arrays.items()
            }

        dtypes = dict.fromkeys(HALVES, "float32")
        calls = (
            replace(call, inputs=widened(call.inputs), dtype=dtypes.get(call.dtype, call.dtype), amp="")
            for call in self.calls
        )
        return replace(self, state=widened(self.state), calls=tuple(calls))

    def __str__(self) -> str:
        return "\n".join([*self.body.splitlines(), f"return {', '.join(self.outputs)}"])


def is_buffer(name: str) -> bool:
    return name.startswith("self.b")


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind not in "biu"


def shape_name(shape: Collection[str]) -> str:
    """The shape as the name of a sample, which is how reports and known failures refer to it."""
    return "/".join([PROGRAM, *sorted(shape)])
