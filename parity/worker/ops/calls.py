"""One sample's call, in steps, so that a batch can observe the op's own step alone."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import paddle

from parity.protocol.ops import Answer, OpCall
from parity.worker import device
from parity.worker.ops.tensors import (
    differentiated,
    dtype_of,
    filled,
    flattened,
    has_changed,
    same_bits,
    to_numpy,
    to_tensor,
    two_periods,
    upstream_for,
)


class Call:
    """One call of an op, step by step. It ends with an `answer`: outputs or gradients, or why there are none."""

    is_graph = False
    overrun = ""  # how it has written outside its tensors
    in_forward = False  # whether a repetition of a gradient is in its forward pass

    def __init__(self, function: Callable | None, sample: OpCall) -> None:
        self.function, self.sample = function, sample
        self.arrays = [array.data for array in sample.arrays]
        self.wanting = [i for i, array in enumerate(sample.arrays) if array.grad]
        self.strided = any(array.layout != "contiguous" for array in sample.arrays)
        self.ended = function is None or (sample.aliasing == "view" and not _views_share_memory())
        self.answer = Answer(absent=self.ended)
        self.values: list = []
        self.declared: dict = {}  # the dtype and shape that a graph has inferred, by output

    @property
    def on_device(self) -> bool:
        """Whether its results lie on the device. A graph's executor does not say."""
        places = [value.place for value in self.values if isinstance(value, paddle.Tensor)]
        return device.current().type == "cpu" or (bool(places) and not any(place.is_cpu_place() for place in places))

    def apply(self, *tensors: Any) -> list:
        assert self.function is not None
        aliasing = self.sample.aliasing
        if aliasing == "self":
            tensors = tensors[:1] * len(tensors)
        args, kwargs = filled(self.sample.arguments, tensors.__getitem__)
        outputs = flattened(self.function(*args, **kwargs))
        if not aliasing and self.sample.upstream is None:
            self.declared = {
                i: (dtype_of(output), output.shape)
                for i, output in enumerate(outputs)
                if type(output).__name__ == "Value"
            }
        if aliasing == "view":
            tensors[0][:] = 0
        return [tensors[0]] if aliasing in ("in-place", "self") else outputs

    def probe(self, seed: int | None) -> None: ...

    def prepare(self) -> None: ...

    def forward(self) -> None: ...

    def prepare_backward(self) -> None: ...

    def backward(self) -> None: ...

    def collect(self) -> None:
        self.end(Answer(self.values))

    def end(self, answer: Answer) -> None:
        """The next op of a graph is chosen and laid out by what this one declares, so that must be right too."""
        for i, (dtype, shape) in self.declared.items() if answer.values else ():
            actual = answer.values[i] if answer.values else None
            assert actual is not None
            if actual.dtype.name != dtype:
                raise TypeError(f"the graph declares output {i} as {dtype}, but its kernel gives {actual.dtype.name}")
            if len(shape) != actual.ndim or any(0 <= size != real for size, real in zip(shape, actual.shape)):
                raise TypeError(f"the graph declares output {i} with shape {list(shape)}, not {list(actual.shape)}")
        self.answer, self.ended = answer, True

    def repeated(self, times: int) -> list:
        return []


class EagerCall(Call):
    def prepare(self) -> None:
        self.tensors = [to_tensor(array.data, array.layout, array.grad) for array in self.sample.arrays]

    def forward(self) -> None:
        self.values = self.outputs = self.apply(*self.tensors)

    def prepare_backward(self) -> None:
        assert self.sample.upstream
        pool, layout = self.sample.upstream.data, self.sample.upstream.layout
        self.used = differentiated(self.outputs, self.sample.unused)
        shaped = [upstream_for(pool, i, self.outputs[i].shape, dtype_of(self.outputs[i])) for i in self.used]
        self.upstreams = [to_tensor(array, layout) for array in shaped]

    def backward(self) -> None:
        outputs, inputs = [self.outputs[i] for i in self.used], [self.tensors[i] for i in self.wanting]
        self.values = paddle.grad(outputs, inputs, self.upstreams, allow_unused=True)

    def collect(self) -> None:
        written = len(self.tensors) if self.sample.aliasing == "self" else bool(self.sample.aliasing)
        watched = list(enumerate(zip(self.tensors, self.arrays)))[written:]
        changed = [i for i, (tensor, array) in watched if has_changed(to_numpy(tensor), array)]
        self.end(Answer(self.read(), changed))

    def read(self) -> list:
        return [None if value is None else to_numpy(value) for value in self.values]

    def repeated(self, times: int) -> list:
        distinct = [self.answer.values or []]
        for _ in range(0 if self.answer.changed or self.sample.aliasing else times):
            self.in_forward = self.sample.upstream is not None
            self.forward()
            self.in_forward = False
            if self.sample.upstream is not None:
                self.backward()
            values = self.read()
            if len(distinct) < 4 and not any(all(map(same_bits, values, other)) for other in distinct):
                distinct.append(values)
        return distinct[1:]


class SecondOrderCall(EagerCall):
    """Its backward step differentiates the gradients, with respect to the inputs and the first upstream gradient."""

    def prepare_backward(self) -> None:
        super().prepare_backward()
        assert self.sample.upstream
        self.upstreams[0].stop_gradient = False
        inputs, pool = [self.tensors[i] for i in self.wanting], self.sample.upstream.data[::-1]
        outputs = [self.outputs[i] for i in self.used]
        gradients = paddle.grad(outputs, inputs, self.upstreams, create_graph=True, allow_unused=True)
        used = differentiated(gradients, [])
        self.gradients, self.sources = [gradients[i] for i in used], [*inputs, self.upstreams[0]]
        self.directions = [to_tensor(upstream_for(pool, i, inputs[i].shape, dtype_of(inputs[i]))) for i in used]

    def backward(self) -> None:
        self.values = paddle.grad(self.gradients, self.sources, self.directions, retain_graph=True, allow_unused=True)

    def read(self) -> list:
        """No gradient is a gradient of zero."""
        return [np.zeros_like(to_numpy(source)) if g is None else g for source, g in zip(self.sources, super().read())]

    def repeated(self, times: int) -> list:
        return []


class HugeCall(Call):
    """Its inputs are repeated on the host, so that no kernel of the device takes part but the op's own."""

    def prepare(self) -> None:
        stretch = self.sample.stretch
        assert stretch
        self.tensors = []
        for i, array in enumerate(self.arrays):
            if i in stretch.arrays:
                array = np.tile(array[: len(array) // 2], (stretch.periods,) + (1,) * (array.ndim - 1))
            self.tensors.append(to_tensor(array))

    def forward(self) -> None:
        self.values = self.apply(*self.tensors)

    def collect(self) -> None:
        assert self.sample.stretch
        self.tensors.clear()
        self.values = [two_periods(to_numpy(value), self.sample.stretch.periods) for value in self.values]
        self.end(Answer(self.values))


def _views_share_memory() -> bool:
    """Some vendors' images switch strided kernels off. A view is then a copy, by its user's choice."""
    return bool(paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"])
