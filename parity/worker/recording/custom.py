"""A model's custom op, against the reference that its user has registered, or else against its own differences.

An observation of it holds what the op gave, the truth, how far that truth moves with the inputs, and its own doubt.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np
import paddle
from paddle.base import framework

from parity.custom import REFERENCES
from parity.errors import Unsupported
from parity.protocol.devices import Launch
from parity.protocol.ops import POISON, Array, Slot
from parity.protocol.recording import CUSTOM, Observation, Site
from parity.protocol.requests import gist
from parity.worker import custom, device, memory
from parity.worker.ops.tensors import dtype_name, dtype_of, flattened, upstream_for
from parity.worker.recording.call import is_computed, is_readable, read
from parity.worker.recording.launches import Launches

_INSIDE = "it is a part of a custom op, which has a result of its own"
_NUDGE = 2.0**-20
_DIRECTIONS = 3
_MOST_ELEMENTS = 1 << 16
_STEPS = {"float64": 2.0**-20, "float32": 2.0**-8}  # of finite differences, as a share of a typical element


class Comparison(NamedTuple):
    got: np.ndarray
    truth: np.ndarray
    moves: np.ndarray
    doubt: np.ndarray

    def observed(self, launches: list[Launch], site: Site, counts: bool, dtype: str) -> Observation:
        """A large tensor is judged on its ends, an even spread, and the element that is furthest off."""
        places: Any = slice(None)
        if self.got.size > _MOST_ELEMENTS and self.got.shape == self.truth.shape:
            distance = np.nan_to_num(np.abs(_wide(self.got) - self.truth), nan=np.inf).ravel()
            places = np.append(np.linspace(0, self.got.size - 1, _MOST_ELEMENTS).astype(int), distance.argmax())
        got, *arrays = (array if isinstance(places, slice) else array.ravel()[places] for array in self)
        arguments = (Slot(0), Slot(1), Slot(2)), {"kept": None}
        inputs, shapes = list(map(Array, arrays)), [list(array.shape) for array in arrays]
        return Observation(
            CUSTOM, arguments, inputs, shapes, {0: dtype}, launches, site, [got], repeats_launch=not counts
        )


class CustomCall:
    """Its inputs are read at once, since the op may write to them. It is then made again on copies of them."""

    def __init__(self, name: str, function: Callable, args: tuple) -> None:
        self.name, self._function, self._args, self.reference = name, function, args, REFERENCES.get(name)
        self.tensors = list(filter(is_readable, flattened(args)))
        self._inputs = [read(tensor) for tensor in self.tensors]
        self._floats = [i for i, tensor in enumerate(self.tensors) if tensor.is_floating_point()]
        self.wanting = [i for i in self._floats if not self.tensors[i].stop_gradient]

    def outputs(self, results: list) -> Iterator[tuple[Comparison, str]]:
        """Each result beside the reference's, and its dtype."""
        if self.reference is None:
            raise Unsupported("it has no reference; name one with `parity.custom.register_reference`")
        truths = self._of_reference(lambda _, results: results)
        if len(truths) != len(results):
            raise Unsupported(f"its reference has {len(truths)} results, and it has {len(results)}")
        for result, (truth, moves) in zip(results, truths):
            yield Comparison(read(result), truth, moves, np.zeros_like(moves)), dtype_name(result)

    def gradients(self, results: list, before_backward: Callable[[], None]) -> tuple[list, list]:
        """An uneven upstream gradient for each result that takes one, and the gradients that the op makes of them."""
        random = np.random.default_rng(0)
        pool = random.uniform(0.25, 1.75, 251) * random.choice([-1, 1], 251)
        upstreams = [
            None if result.stop_gradient else upstream_for(pool, i, result.shape, dtype_of(result))
            for i, result in enumerate(results)
        ]
        with _leaving_no_trace(), paddle.set_grad_enabled(True):
            tensors = self._copies(self._inputs)
            results = self._call(self._function, tensors)
            before_backward()
            with memory.poisoned(POISON, size=0):  # The device's allocator is the model's, and is left alone.
                gradients = self._backward(tensors, results, upstreams)
        return upstreams, list(map(read, gradients))

    def against_reference(self, upstreams: list, gradients: list) -> Iterator[tuple[Comparison, str]]:
        wide = [None if upstream is None else _wide(upstream) for upstream in upstreams]
        truths = self._of_reference(lambda tensors, results: self._backward(tensors, results, wide))
        for i, got, (truth, moves) in zip(self.wanting, gradients, truths):
            yield Comparison(got, truth, moves, np.zeros_like(moves)), dtype_name(self.tensors[i])

    def against_differences(self, upstreams: list, gradients: list) -> Iterator[tuple[Comparison, str]]:
        """Each gradient along a few random directions, beside the slope of the op's own results."""
        dtype = next((dtype for dtype in _STEPS if self._repeats_in(dtype)), None)
        if dtype is None:
            raise Unsupported("it has no reference, and does not repeat its results in float32 or float64")
        random = np.random.default_rng(0)
        for i, gradient in zip(self.wanting, map(_wide, gradients)):
            directions = [random.normal(size=gradient.shape) for _ in range(_DIRECTIONS)]
            slopes, doubts = np.array([self._slope(i, direction, upstreams, dtype) for direction in directions]).T
            got = np.array([np.sum(gradient * direction) for direction in directions])
            yield Comparison(got, slopes, np.full(_DIRECTIONS, 4 * np.linalg.norm(gradient)), doubts), "float64"

    def _slope(self, position: int, direction: np.ndarray, upstreams: list, dtype: str) -> tuple[float, float]:
        """The doubt covers the results' rounding, and their bending within the step, as at a kink."""
        x = _wide(self._inputs[position])
        step = _STEPS[dtype] * (min(np.sqrt(np.mean(x * x)), 1) or 1)

        def weighted(steps: int) -> np.ndarray:
            inputs = [
                x + steps * step * direction if i == position else operand for i, operand in enumerate(self._inputs)
            ]
            pairs = zip(self._in_dtype(inputs, dtype), upstreams)
            return np.concatenate(
                [(_wide(y) * _wide(upstream)).ravel() for y, upstream in pairs if upstream is not None]
            )

        below, at, above = map(weighted, (-1, 0, 1))
        bending, rounding = np.linalg.norm(above - 2 * at + below), np.finfo(dtype).eps * np.linalg.norm(at)
        return np.sum(above - below) / (2 * step), 4 * (bending + rounding) / (2 * step)

    def _repeats_in(self, dtype: str) -> bool:
        with contextlib.suppress(Exception):  # It has no kernel of that dtype.
            first, second = (self._in_dtype(self._inputs, dtype) for _ in range(2))
            return all(np.allclose(a, b, 1e-5, 1e-6, equal_nan=True) for a, b in zip(first, second))
        return False

    def _in_dtype(self, inputs: Sequence[np.ndarray], dtype: str) -> list[np.ndarray]:
        converted = [_wide(array).astype(dtype) if i in self._floats else array for i, array in enumerate(inputs)]
        with _leaving_no_trace(), paddle.no_grad():
            return list(map(read, self._call(self._function, self._copies(converted))))

    def _of_reference(self, select: Callable[[list, list], list]) -> list[tuple[np.ndarray, np.ndarray]]:
        """What `select` takes of the reference's inputs and results, and how fast that moves with the inputs."""
        random = np.random.default_rng(0)
        signs = [random.choice([-1, 1], array.shape) for array in self._inputs]

        def evaluate(way: int) -> list[np.ndarray]:
            pairs = enumerate(zip(self._inputs, signs))
            inputs = [
                _wide(array) * (1 + way * _NUDGE * sign) if i in self._floats else array for i, (array, sign) in pairs
            ]
            with _leaving_no_trace(), framework._dygraph_place_guard(paddle.CPUPlace()), paddle.set_grad_enabled(True):
                tensors = self._copies(inputs, paddle.CPUPlace())
                with custom.calls() as called:
                    results = self._call(self.reference, tensors)
                if called:
                    raise Unsupported(f"its reference calls the custom op {next(iter(called))}, and so proves nothing")
                return [_wide(read(tensor)) for tensor in select(tensors, results)]

        truths = zip(*map(evaluate, (0, 1, -1)))
        return [(at, np.fmax(abs(above - at), abs(below - at)) / _NUDGE) for at, above, below in truths]

    def _copies(self, inputs: Sequence[np.ndarray], place: Any = None) -> list:
        pairs = enumerate(zip(inputs, self.tensors))
        return [
            paddle.to_tensor(array, None, place or tensor.place, i not in self.wanting) for i, (array, tensor) in pairs
        ]

    def _call(self, function: Any, tensors: list) -> list:
        copies = iter(tensors)
        args = paddle.utils.map_structure(lambda arg: next(copies) if is_readable(arg) else arg, self._args)
        return list(filter(is_readable, flattened(function(*args))))

    def _backward(self, tensors: list, results: list, upstreams: list) -> list:
        used = [(y, g) for y, g in zip(results, upstreams) if g is not None and not y.stop_gradient]
        if used:
            paddle.autograd.backward([y for y, _ in used], [paddle.to_tensor(g, place=y.place) for y, g in used])
        zeros = (paddle.to_tensor(np.zeros_like(read(tensors[i]))) for i in self.wanting)
        return [zero if tensors[i].grad is None else tensors[i].grad for i, zero in zip(self.wanting, zeros)]


class Customs:
    """Observes the calls of custom ops. A gradient is judged once in each step, on an upstream gradient of our own."""

    def __init__(self, emit: Callable[[Observation], None], launches: Launches) -> None:
        self._emit, self._launches = emit, launches
        self._step = 0
        self._inside: dict[tuple, list[Launch]] = {}  # what each gradient that was judged in this step launches

    def observe(self, call: CustomCall, returned: Any, site: Site, follows: bool) -> None:
        results = list(filter(is_readable, flattened(returned)))
        tensors = [*results, *call.tensors]
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0])
        own = Launch(call.name, dtype_name(first), first.place.is_cpu_place() == (device.current().type == "cpu"))
        self._excuse(self._launches.new())
        self._judge(own, site, lambda: call.outputs(results))
        computed = list(filter(is_computed, results))
        if follows and computed and call.wanting:
            inside = self._judge_gradient(call, results, replace(own, kernel=f"{call.name}_grad"), site)
            # The ops in a `PyLayer`'s backward pass are recorded as any others.
            if computed[0].grad_fn.name().startswith("CustomOp"):
                pending = list(inside)
                for result in computed:
                    result.register_hook(lambda _: self._excuse(pending))

    def _judge_gradient(self, call: CustomCall, results: list, own: Launch, site: Site) -> list[Launch]:
        """Returns the launches inside it."""
        key = own, *(tuple(tensor.shape) for tensor in call.tensors)
        if site.step != self._step:
            self._step, self._inside = site.step, {}

        def compare() -> Iterator[tuple[Comparison, str]]:
            made = call.gradients(results, self._launches.discard)
            self._inside[key] += self._launches.peek()
            return (call.against_reference if call.reference else call.against_differences)(*made)

        if key not in self._inside:
            self._inside[key] = []
            self._judge(own, site, compare)
        return self._inside[key]

    def _judge(self, own: Launch, site: Site, compare: Callable[[], Iterator]) -> None:
        self._launches.unlogged(own)
        try:
            for index, (comparison, dtype) in enumerate(list(compare())):
                self._emit(comparison.observed([own], site, not index, dtype))
        except Exception as error:
            why = str(error) if isinstance(error, Unsupported) else gist(type(error).__name__, str(error))
            self._launches.skip_custom([own], why)
        self._launches.discard()

    def _excuse(self, launches: list[Launch]) -> None:
        self._launches.harmless.update((launch, _INSIDE) for launch in launches)
        launches.clear()


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """The model must draw the same random numbers as if it were not watched, and AMP must cast none of these calls."""
    states = [(name, paddle.get_rng_state(name)) for name in {"cpu", paddle.get_device()}]
    try:
        with paddle.amp.auto_cast(enable=False):
            yield
    finally:
        for name, state in states:
            paddle.set_rng_state(state, name)


def _wide(array: np.ndarray) -> np.ndarray:
    """bfloat16 is uint16 here."""
    return np.asarray(
        (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array, np.float64
    )
