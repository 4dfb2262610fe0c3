"""The second run of a script's graph, which is recorded, and its comparison with the run that the script gets."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import paddle
from paddle.base import core

from parity.vocabulary import HALVES
from parity.worker.ops.tensors import dtype_of
from parity.worker.recording.call import is_computed, is_readable, read
from parity.worker.recording.graphs import GraphRun, on_device
from parity.worker.recording.launches import launch_on
from parity.worker.recording.recorder import reason_of
from parity.worker.script.watcher import Watcher

_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
_DIFFERS = "it gave other results when it was run again on the same inputs, to judge its ops"
_FILLED = "it fills a graph's gradient with zeros, which the comparison of its gradients shows"


class SecondRun:
    """Whatever keeps it from being made, or from agreeing, is a gap under the graph's `name`."""

    def __init__(self, watcher: Watcher, name: str) -> None:
        self._watcher, self._recorder, self._name, self._has_failed = watcher, watcher.recorder, name, False

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """What we launch here in eager mode is not the script's, and is neither recorded nor counted."""
        with self._watcher.alone() as may_record, self._recorder.own_work():
            self._recorder.gradients.sums.settle()
            self._recorder.launches.catch_up()
            self._has_failed |= not may_record
            try:
                yield
            except Exception as error:
                self._watcher.unseen(self._name, reason_of(error))
                self._has_failed = True
            finally:
                self._recorder.launches.discard()

    def begin(self, programs: Sequence, place: Any, is_the_same: bool = True) -> None:
        """`is_the_same` says that the script runs just these graphs, with no further pass."""
        self._place, self._site = place, self._recorder.site()
        self._graph = GraphRun(self._recorder, programs, place, self._site)
        self._repeats = is_the_same and not self._graph.has_stacks

    def run(self, program: Any, given: Callable[[str], Any]) -> dict[str, Any]:
        """In half precision it runs once more. If that gives the same bits, so must the script's run, or nearly."""
        made = self._run(program, given, is_observed=True)
        if self._repeats and not self._graph.dtypes.isdisjoint(HALVES):
            rerun = self._run(program, given, is_observed=False)
            pairs = ((tensor, rerun[name]) for name, tensor in made.items() if is_readable(tensor))
            self._repeats = all(read(first).tobytes() == read(second).tobytes() for first, second in pairs)
        return made

    def _run(self, program: Any, given: Callable[[str], Any], is_observed: bool) -> dict[str, Any]:
        """It draws the random numbers that the script's run will draw."""
        with _random_state_kept(), paddle.amp.auto_cast(False), paddle.no_grad():
            return {} if self._has_failed else self._graph.run(program, given, is_observed)

    def compare(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Each pair is a result of this run, and the script's own."""
        arrays = [[_values(tensor) for tensor in pair] for pair in pairs if all(map(_has_values, pair))]
        largest = _largest(second for second, _ in arrays)
        for second, real in arrays:
            self._compare(largest, second, real)

    def follow(
        self, program: Any, kept: dict, outputs: Iterable[tuple[str, Any]], inputs: Sequence, shares: Mapping[str, int]
    ) -> None:
        """Run the backward graph too, when its gradients come.

        Args:
            program: The backward graph.
            kept: What it takes from the forward one, by name.
            outputs: The real results of the forward graph, each after the name of its gradient.
            inputs: The real inputs and parameters.
            shares: For the name of each gradient that it makes, the index in `inputs`.
        """
        sums, upstreams = self._recorder.gradients.sums, {}
        wanting = {i: tensor for i, tensor in enumerate(inputs) if not tensor.stop_gradient}
        receivers = {i: sums.receiver(tensor, tensor.grad_fn, self._site) for i, tensor in wanting.items()}
        outputs = [(name, tensor) for name, tensor in outputs if is_computed(tensor)]
        blanks = {name: self._blank(tensor) for name, tensor in [*outputs, *wanting.items()]}

        def take(name: str, gradient: Any) -> None:
            """Paddle calls the hook of each output, used or not, just before the backward graph."""
            with self.guarded():
                upstreams[name] = gradient if is_readable(gradient) else blanks[name]()
                if len(upstreams) == count:
                    given = {**kept, **upstreams}
                    upstreams.clear()
                    made = self.run(program, lambda name: on_device(given[name], self._place))
                    by_input = {index: made[name] for name, index in shares.items() if is_readable(made.get(name))}
                    compare = functools.partial(self._compare, _largest(map(_values, by_input.values())))
                    for index, receiver in receivers.items():
                        sums.take_remade(receiver, by_input[index] if index in by_input else blanks[index](), compare)

        count = len(outputs)  # the hooks must not keep the outputs, which own them
        for name, tensor in outputs:
            sums.expect(tensor, self._site, lambda _: None, is_alone=count == 1)
            tensor.register_hook(functools.partial(take, name))

    def _blank(self, tensor: Any) -> Callable[[], Any]:
        """Paddle fills with zeros the gradient of an output that nothing uses, and of an input that has no effect."""
        shape, dtype, fill = tensor.shape, dtype_of(tensor), launch_on("full", tensor)

        def zeros() -> Any:
            self._recorder.launches.harmless[fill, _FILLED] += 1
            return paddle.to_tensor(np.zeros(shape, dtype))

        return zeros

    def _compare(self, largest: float, second: np.ndarray, real: np.ndarray) -> None:
        """A device may add in another order each time. That moves the lower half of the digits at most.

        It moves a result that cancels to nothing by a share of the others, of which the `largest` is given.
        """
        if not self._graph.draws_in_order:
            return
        second, real = _values(second).ravel(), _values(real).ravel()
        epsilon = max(
            _EPSILONS.get(dtype, 0.0) for dtype in {"float32", *(() if self._repeats else self._graph.dtypes)}
        )
        allowed = epsilon**0.5 / 8 * (_largest([second]) + largest / 16) if second.dtype.kind == "f" else 0
        if second.shape != real.shape or not np.allclose(second, real, rtol=0, atol=allowed, equal_nan=True):
            self._watcher.unseen(self._name, _DIFFERS)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    cpu_state, device_state = core.default_cpu_generator().get_state(), paddle.get_rng_state()
    try:
        yield
    finally:
        core.default_cpu_generator().set_state(cpu_state)
        paddle.set_rng_state(device_state)  # Paddle 3.0 raises if it is given a device


def _has_values(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) or is_readable(tensor)


def _values(tensor: Any) -> np.ndarray:
    array = tensor if isinstance(tensor, np.ndarray) else read(tensor)
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


def _largest(arrays: Iterable[np.ndarray]) -> float:
    floats = (np.abs(array[np.isfinite(array)]) for array in arrays if array.dtype.kind == "f")
    return float(max((array.max(initial=0) for array in floats), default=0))
