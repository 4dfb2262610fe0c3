"""One sample's call in each mode, in steps, so that a batch can observe the op's own step alone."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any, Callable, Iterator

import numpy as np
import paddle

from parity.errors import Unsupported
from parity.protocol import Answer, OpCall
from parity.worker import device
from parity.worker.ops.tensors import (
    differentiated,
    dtype_of,
    filled,
    flattened,
    to_numpy,
    to_tensor,
    upstream_for,
)
from parity.worker.programs import as_outputs


class Call:
    """It ends with an `answer`: its outputs or gradients, or why there are none."""

    def __init__(self, function: Callable | None, sample: OpCall) -> None:
        self.function, self.sample = function, sample
        self.arrays = [each.data for each in sample.arrays]
        self.wanting = [i for i, each in enumerate(sample.arrays) if each.grad]
        self.strided = any(each.layout != "contiguous" for each in sample.arrays)
        self.ended = function is None or (sample.aliasing == "view" and not _views_share_memory())
        self.answer = Answer(absent=self.ended)
        self.values: list = []
        self.declared: dict = {}  # the dtype that a graph has inferred, by output

    @property
    def on_device(self) -> bool:
        """Whether its results lie on the device. A graph's executor does not say."""
        places = [each.place for each in self.values if isinstance(each, paddle.Tensor)]
        return device.current().type == "cpu" or (bool(places) and not any(each.is_cpu_place() for each in places))

    def apply(self, *tensors: Any) -> list:
        assert self.function is not None
        aliasing = self.sample.aliasing
        if aliasing == "self":
            tensors = tensors[:1] * len(tensors)
        args, kwargs = filled(self.sample.arguments, tensors.__getitem__)
        outputs = flattened(self.function(*args, **kwargs))
        if not aliasing and self.sample.upstream is None:
            self.declared = {i: dtype_of(x) for i, x in enumerate(outputs) if type(x).__name__ == "Value"}
        if aliasing == "view":
            tensors[0][:] = 0
        return [tensors[0]] if aliasing in ("in-place", "self") else outputs

    def prepare(self) -> None: ...

    def forward(self) -> None: ...

    def prepare_backward(self) -> None: ...

    def backward(self) -> None: ...

    def collect(self) -> None:
        self.end(Answer(self.values))

    def end(self, answer: Answer) -> None:
        for i, declared in self.declared.items():  # the next op would get the kernel for that dtype, and raise
            if answer.values and (actual := answer.values[i].dtype.name) != declared:
                raise TypeError(f"the graph declares output {i} as {declared}, but its kernel gives {actual}")
        self.answer, self.ended = answer, True

    def repeated(self, times: int) -> list:
        return []


class EagerCall(Call):
    def prepare(self) -> None:
        self.tensors = [to_tensor(each.data, each.layout, each.grad) for each in self.sample.arrays]

    def forward(self) -> None:
        self.values = self.outputs = self.apply(*self.tensors)

    def prepare_backward(self) -> None:
        assert self.sample.upstream
        pool, layout = self.sample.upstream.data, self.sample.upstream.layout
        self.used = differentiated(self.outputs, self.sample.unused)
        shaped = [upstream_for(pool, i, self.outputs[i].shape, dtype_of(self.outputs[i])) for i in self.used]
        self.upstreams = [to_tensor(each, layout) for each in shaped]

    def backward(self) -> None:
        outputs, inputs = [self.outputs[i] for i in self.used], [self.tensors[i] for i in self.wanting]
        self.values = paddle.grad(outputs, inputs, self.upstreams, allow_unused=True)

    def collect(self) -> None:
        written = len(self.tensors) if self.sample.aliasing == "self" else bool(self.sample.aliasing)
        watched = list(enumerate(zip(self.tensors, self.arrays)))[written:]
        changed = [i for i, (tensor, array) in watched if not _same(to_numpy(tensor), array)]
        self.end(Answer(self.read(), changed))

    def read(self) -> list:
        return [None if each is None else to_numpy(each) for each in self.values]

    def repeated(self, times: int) -> list:
        distinct = [self.answer.values or []]
        for _ in range(0 if self.answer.changed or self.sample.aliasing else times):
            self.forward()
            if self.sample.upstream is not None:
                self.backward()
            values = self.read()
            if len(distinct) < 4 and not any(all(map(_same, values, each)) for each in distinct):
                distinct.append(values)
        return distinct[1:]


class ToStaticCall(EagerCall):
    def prepare(self) -> None:
        super().prepare()
        # Paddle drops a result of shape [1] that equals this marker, as an infinity does in float16.
        for name in ("partial_program", "pir_partial_program"):
            if module := sys.modules.get(f"paddle.jit.dy2static.{name}"):
                vars(module)["RETURN_NO_VALUE_MAGIC_NUM"] = math.nan
        self.graph = paddle.jit.to_static(_graph, full_graph=True)

    def forward(self) -> None:
        global _traced
        _traced = self
        self.values = self.outputs = flattened(self.graph(self.tensors))

    def backward(self) -> None:
        if paddle.framework.use_pir_api():
            return super().backward()
        # Paddle 2.6 raises or hangs at a second `paddle.grad` through one graph.
        inputs = [self.tensors[i] for i in self.wanting]
        for each in inputs:
            each.clear_gradient(False)
        paddle.autograd.backward([self.outputs[i] for i in self.used], self.upstreams)
        self.values = [each.grad for each in inputs]


_traced: Call  # not in a closure, which Paddle 2.6 loses when it rewrites a function


def _graph(tensors: list) -> list:
    return _apply(tensors)


@paddle.jit.not_to_static
def _apply(tensors: list) -> list:
    """The harness is traced, and not rewritten."""
    return as_outputs(_traced.apply(*tensors))


class StaticCall(Call):
    def forward(self) -> None:
        with fresh_program() as program:
            self.values = self.execute(program, self.apply(*self.placeholders()), {})

    def backward(self) -> None:
        """The forward run before this one has told the shapes that only a run can tell."""
        with fresh_program() as program:
            inputs = self.placeholders()
            outputs = self.apply(*inputs)
            used = differentiated(outputs, self.sample.unused)
            assert self.sample.upstream
            pool = self.sample.upstream.data
            feed = {f"g{i}": upstream_for(pool, i, self.values[i].shape, dtype_of(outputs[i])) for i in used}
            upstreams = [_placeholder(name, array) for name, array in feed.items()]
            wanted = [inputs[i] for i in self.wanting]
            found = paddle.static.gradients([outputs[i] for i in used], wanted, upstreams)
            self.values = self.execute(program, found or [None] * len(wanted), feed)

    def placeholders(self) -> list:
        return [_placeholder(f"x{i}", array, i in self.wanting) for i, array in enumerate(self.arrays)]

    def execute(self, program: Any, results: list, feed: dict) -> list:
        feed = {**feed, **{f"x{i}": array for i, array in enumerate(self.arrays)}}
        fetched = [each for each in results if hasattr(each, "stop_gradient")]
        executor = paddle.static.Executor(paddle.set_device(device.current().device))
        executor.run(paddle.static.default_startup_program())
        arrays = iter(executor.run(program, feed, fetched) if fetched else ())
        return [next(arrays) if hasattr(x, "stop_gradient") else x if x is None else np.asarray(x) for x in results]


class IpuCall(Call):
    def forward(self) -> None:
        from parity.worker.ipu.program import run_forward

        if not self.arrays:
            raise Unsupported("an IPU program needs an input")
        self.values = run_forward(self.apply, self.arrays)


def _views_share_memory() -> bool:
    """Some vendors' images switch strided kernels off. A view is then a copy, by its user's choice."""
    return bool(paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"])


def _placeholder(name: str, array: np.ndarray, grad: bool = False) -> Any:
    value = paddle.static.data(name, list(array.shape), array.dtype.name)
    value.stop_gradient = not grad
    return value


@contextlib.contextmanager
def fresh_program() -> Iterator[Any]:
    paddle.enable_static()
    try:
        program = paddle.static.Program()
        with paddle.static.scope_guard(paddle.static.Scope()), paddle.static.program_guard(
            program, paddle.static.Program()
        ):
            yield program
    finally:
        paddle.disable_static()


def _same(a: Any, b: Any) -> bool:
    return a is b or (a is not None and b is not None and a.shape == b.shape and a.tobytes() == b.tobytes())
