"""A call that is probed for overruns, leaks and missing waits."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Sequence

import paddle

from parity.protocol.requests import gist
from parity.worker import device, memory
from parity.worker.ops.calls import EagerCall
from parity.worker.ops.tensors import dtype_of, same_bits
from parity.worker.runtime import delivery, streams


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
            if all(map(same_bits, self._with_inputs(deliver_late), self.probed)):
                return
            # What depends on unwritten memory differs too. So it is tried again, beside a call that we let wait.
            late, timely = self._in_poison(deliver_late), self._in_poison(deliver_and_wait)
            if not all(map(same_bits, late, timely)):
                stale = self._in_poison(streams.clear, must_arrive=False)
                self.probed, self.early = late, all(map(same_bits, late, stale))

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
        return values if not must_arrive or all(map(same_bits, (operand.numpy() for operand in inputs), arrays)) else []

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
        if not self.early and not all(map(same_bits, self.probed, self.answer.values or ())):
            self.answer.other_values = [list(self.probed)]


@functools.lru_cache(maxsize=None)
def _racing_stream() -> Any:
    """Its buffers stay. In a chunk of the cache they would keep the rest of that chunk from being poisoned."""
    memory.empty_cache()
    delivery.telling_size()  # It is measured in the usual stream.
    return streams.side_stream()
