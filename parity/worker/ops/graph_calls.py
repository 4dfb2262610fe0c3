"""One sample's call as a graph: under `to_static`, and in a static program."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any, Iterator

import numpy as np
import paddle

from parity.protocol.ops import spec_shapes
from parity.worker import device
from parity.worker.ops.calls import Call, EagerCall
from parity.worker.ops.tensors import (
    differentiated,
    dtype_of,
    flattened,
    to_tensor,
    upstream_for,
)
from parity.worker.programs import as_outputs


class ToStaticCall(EagerCall):
    is_graph = True

    def prepare(self) -> None:
        super().prepare()
        # Paddle drops a result of shape [1] that equals this marker, as an infinity does in float16.
        for name in ("partial_program", "pir_partial_program"):
            if module := sys.modules.get(f"paddle.jit.dy2static.{name}"):
                vars(module)["RETURN_NO_VALUE_MAGIC_NUM"] = math.nan
        specs = [
            paddle.static.InputSpec(shape, tensor.dtype, stop_gradient=tensor.stop_gradient)
            for shape, tensor in zip(spec_shapes(self.sample.arrays, self.sample.unknown_axes), self.tensors)
        ]
        self.graph = paddle.jit.to_static(_graph, [specs] if self.sample.unknown_axes else None, full_graph=True)

    def forward(self) -> None:
        global _traced
        _traced = self
        if self.sample.earlier:
            self.graph([to_tensor(array.data, grad=array.grad) for array in self.sample.earlier])
        self.values = self.outputs = flattened(self.graph(self.tensors))

    def backward(self) -> None:
        if paddle.framework.use_pir_api():
            return super().backward()
        # Paddle 2.6 raises or hangs at a second `paddle.grad` through one graph.
        inputs = [self.tensors[i] for i in self.wanting]
        for operand in inputs:
            operand.clear_gradient(False)
        paddle.autograd.backward([self.outputs[i] for i in self.used], self.upstreams)
        self.values = [operand.grad for operand in inputs]


_traced: Call  # not in a closure, which Paddle 2.6 loses when it rewrites a function


def _graph(tensors: list) -> list:
    return _apply(tensors)


@paddle.jit.not_to_static
def _apply(tensors: list) -> list:
    """The harness is traced, and not rewritten."""
    return as_outputs(_traced.apply(*tensors))


class StaticCall(Call):
    is_graph = True

    def forward(self) -> None:
        with fresh_program() as program:
            self.runs = self.execute(program, self.apply(*self.placeholders()), self.feeds())
            self.values = self.runs[-1]

    def backward(self) -> None:
        """It needs the shapes that the forward run has shown, since a graph alone cannot tell them all."""
        with fresh_program() as program:
            inputs = self.placeholders()
            outputs = self.apply(*inputs)
            used = differentiated(outputs, self.sample.unused)
            assert self.sample.upstream
            pool = self.sample.upstream.data
            feeds, dtypes = self.feeds(), {i: dtype_of(outputs[i]) for i in used}
            for feed, values in zip(feeds, self.runs):
                feed.update({f"g{i}": upstream_for(pool, i, values[i].shape, dtypes[i]) for i in used})
            is_open = bool(self.sample.unknown_axes)
            # Before Paddle 3.3, an upstream gradient must leave open the same sizes as its output does.
            shapes = {i: (outputs if is_open or -1 in outputs[i].shape else self.values)[i].shape for i in used}
            upstreams = [_placeholder(f"g{i}", shapes[i], dtypes[i]) for i in used]
            variables = [inputs[i] for i in self.wanting]
            upstreams[0].stop_gradient = not self.sample.second_order
            gradients = paddle.static.gradients([outputs[i] for i in used], variables, upstreams)
            if self.sample.second_order:
                self.values = self.second_gradients(program, gradients, [*variables, upstreams[0]], feeds[-1])
            else:
                self.values = self.execute(program, gradients or [None] * len(variables), feeds)[-1]

    def second_gradients(self, program: Any, gradients: list, sources: list, feed: dict) -> list:
        """What a `SecondOrderCall` gives in eager mode."""
        assert self.sample.upstream
        pool, used = self.sample.upstream.data[::-1], differentiated(gradients, [])
        arrays = [feed[source.name] for source in sources]
        feed.update({f"d{i}": upstream_for(pool, i, arrays[i].shape, arrays[i].dtype.name) for i in used})
        directions = [_placeholder(f"d{i}", sources[i].shape, arrays[i].dtype.name) for i in used]
        results = paddle.static.gradients([gradients[i] for i in used], sources, directions)
        (values,) = self.execute(program, results, [feed])
        return [np.zeros_like(array) if value is None else value for array, value in zip(arrays, values)]

    def placeholders(self) -> list:
        inputs = enumerate(zip(spec_shapes(self.sample.arrays, self.sample.unknown_axes), self.arrays))
        return [_placeholder(f"x{i}", shape, array.dtype.name, i in self.wanting) for i, (shape, array) in inputs]

    def feeds(self) -> list:
        """The inputs of each run."""
        runs = [self.sample.earlier, self.sample.arrays] if self.sample.earlier else [self.sample.arrays]
        return [{f"x{i}": array.data for i, array in enumerate(arrays)} for arrays in runs]

    def execute(self, program: Any, results: list, feeds: list) -> list:
        """The values of `results` in each run."""
        fetched = [result for result in results if hasattr(result, "stop_gradient")]
        executor = paddle.static.Executor(paddle.set_device(device.current().device))
        if (startup := paddle.static.default_startup_program()).global_block().ops:
            executor.run(startup)

        def run(feed: dict) -> list:
            arrays = map(_as_fetched, fetched, executor.run(program, feed, fetched) if fetched else ())
            return [
                next(arrays) if hasattr(result, "stop_gradient") else result if result is None else np.asarray(result)
                for result in results
            ]

        return [run(feed) for feed in feeds]


def _as_fetched(variable: Any, array: Any) -> Any:
    """Paddle 2.6 fetches an empty tensor as None."""
    is_empty = array is None and 0 in variable.shape
    return np.empty(np.maximum(variable.shape, 0), dtype_of(variable)) if is_empty else array


def _placeholder(name: str, shape: Any, dtype: str, grad: bool = False) -> Any:
    value = paddle.static.data(name, list(shape), dtype)
    value.stop_gradient = not grad
    return value


@contextlib.contextmanager
def fresh_program() -> Iterator[Any]:
    paddle.enable_static()
    sys.tracebacklimit = 1  # Paddle stores the Python stack with each op, which takes a sixth of a small graph's time.
    try:
        program = paddle.static.Program()
        with paddle.static.scope_guard(paddle.static.Scope()), paddle.static.program_guard(
            program, paddle.static.Program()
        ):
            yield program
    finally:
        del sys.tracebacklimit
        paddle.disable_static()
