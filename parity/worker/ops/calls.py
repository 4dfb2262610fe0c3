"""One sample's call in each mode, in steps, so that a batch can observe the op's own step alone."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import paddle

from parity.protocol.ops import Answer, OpCall, spec_shapes
from parity.protocol.requests import gist
from parity.worker import device, memory
from parity.worker.ops.tensors import (
    differentiated,
    dtype_of,
    filled,
    flattened,
    to_numpy,
    to_tensor,
    two_periods,
    upstream_for,
)
from parity.worker.programs import as_outputs
from parity.worker.runtime import delivery, streams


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
        changed = [i for i, (tensor, array) in watched if _has_changed(to_numpy(tensor), array)]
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
            if len(distinct) < 4 and not any(all(map(_same, values, other)) for other in distinct):
                distinct.append(values)
        return distinct[1:]


class GuardedCall(EagerCall):
    """Before the call that is observed, it is made between guard bytes, in memory that is all NaN, and too early."""

    leaked, early, unprobed = 0, False, ""
    probed: Sequence = ()

    def probe(self, seed: int | None) -> None:
        """A gradient's forward pass is probed too, since its overrun would spoil the batch as well."""
        if self.ended:
            return
        self._seed, races = seed, device.current().type != "cpu"
        with contextlib.suppress(Exception):  # It raises again in the race, which lets the guards come first.
            if races:
                _racing_stream()
        try:
            for run in [self._outputs, self._gradients][: 1 + bool(self.sample.upstream)]:
                overrun, self.leaked = memory.probe(run)
                self.overrun = self.overrun or overrun
            self.probed = self.copy.read()
            if races and not self.overrun:
                self._race()
        except Exception as error:  # If the kernel has raised, so will the call that is observed, which names it.
            self.unprobed = gist(type(error).__name__, str(error))
        vars(self).pop("copy", None)

    def _race(self) -> None:
        """Make the call while its stream has still to write its inputs, or a gradient's upstream.

        That stream is not the usual one, which a kernel might use whatever it is told.
        """
        deliver_late = functools.partial(streams.deliver_late, delay=delivery.hold_up)

        def deliver_and_wait(inputs: list, arrays: list) -> list:
            sources = deliver_late(inputs, arrays)
            streams.settle()
            return sources

        with paddle.device.stream_guard(_racing_stream()):
            if all(map(_same, self._with_inputs(deliver_late), self.probed)):
                return
            # What depends on unwritten memory differs too. So it is tried again, beside a call that we let wait.
            late, timely = self._in_poison(deliver_late), self._in_poison(deliver_and_wait)
            if not all(map(_same, late, timely)):
                stale = self._in_poison(streams.clear, must_arrive=False)
                self.probed, self.early = late, all(map(_same, late, stale))

    def _in_poison(self, deliver: Callable[[list, list], Any], must_arrive: bool = True) -> list:
        with memory.poisoned(memory.NAN, (1 << 18) + 16 * sum(array.nbytes for array in self.arrays)):
            return self._with_inputs(deliver, must_arrive)

    def _with_inputs(self, deliver: Callable[[list, list], Any], must_arrive: bool = True) -> list:
        """The results, or none if the inputs did not arrive, which is the fault of a copy."""
        call = self._anew()
        call.prepare()
        if self.sample.upstream:
            call.forward()
            call.prepare_backward()
        inputs = [
            tensor
            for tensor in (call.upstreams if self.sample.upstream else call.tensors)
            if tensor.size and tensor.is_contiguous() and "float8" not in dtype_of(tensor)  # NumPy has no float8
        ]
        arrays = [operand.numpy() for operand in inputs]
        _kept = deliver(inputs, arrays)
        call.backward() if self.sample.upstream else call.forward()
        values = call.read()
        return values if not must_arrive or all(map(_same, (operand.numpy() for operand in inputs), arrays)) else []

    def _anew(self) -> EagerCall:
        """The same call, which draws the same numbers if its op is random."""
        if self._seed is not None:
            paddle.seed(self._seed)
        return EagerCall(self.function, self.sample)

    def _outputs(self, before_step: Callable[[], None]) -> list:
        self.copy = self._anew()
        before_step()
        self.copy.prepare()
        self.copy.forward()
        return [tensor for tensor in (*self.copy.values, *self.copy.tensors) if isinstance(tensor, paddle.Tensor)]

    def _gradients(self, before_step: Callable[[], None]) -> list:
        self._outputs(lambda: None)
        self.copy.prepare_backward()
        before_step()
        self.copy.backward()
        return [gradient for gradient in self.copy.values if gradient is not None]

    def collect(self) -> None:
        super().collect()
        self.answer.overrun, self.answer.leaked, self.answer.early = self.overrun, self.leaked, self.early
        self.answer.unprobed = self.unprobed
        if not self.early and not all(map(_same, self.probed, self.answer.values or ())):
            self.answer.other_values = [list(self.probed)]


@functools.lru_cache(maxsize=None)
def _racing_stream() -> Any:
    """Its buffers stay. In a chunk of the cache they would keep the rest of that chunk from being poisoned."""
    memory.empty_cache()
    delivery.telling_size()  # It is measured in the usual stream.
    return streams.side_stream()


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


def _views_share_memory() -> bool:
    """Some vendors' images switch strided kernels off. A view is then a copy, by its user's choice."""
    return bool(paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"])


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


def _has_changed(now: np.ndarray, before: np.ndarray) -> bool:
    """A kernel whose result shares its input's memory may write one NaN over another."""
    if _same(now, before) or now.shape != before.shape:
        return now.shape != before.shape
    is_nan = [array & 0x7FFF > 0x7F80 if array.dtype == np.uint16 else array != array for array in (now, before)]
    numbers = ~(is_nan[0] & is_nan[1])
    return not _same(now[numbers], before[numbers])


def _same(a: Any, b: Any) -> bool:
    return a is b or (a is not None and b is not None and a.shape == b.shape and a.tobytes() == b.tobytes())
