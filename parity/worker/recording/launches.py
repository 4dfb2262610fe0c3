"""The launches in Paddle's log, read as they come, each to be claimed by at most one observation."""

from __future__ import annotations

import re
import threading
from collections import Counter, defaultdict
from typing import Any, Callable, Sequence

from parity.protocol.devices import Launch
from parity.protocol.recording import DRAWS
from parity.worker import device, log
from parity.worker.ops.tensors import dtype_name
from parity.worker.placement import launches_in

_THREAD = re.compile(r"^[IWE]\d{4} [\d:.]+ +(\d+) .*\n", re.MULTILINE)
IN_ANOTHER_THREAD = "another thread launched it outside any call that can be seen"
# The kernels that have no one right answer. One that draws and also computes, as `rrelu` does, is not among them.
_FREE = {
    **dict.fromkeys(["uniform", "uniform_inplace", "gaussian", "gaussian_inplace", "truncated_gaussian_random"], DRAWS),
    **dict.fromkeys(["randint", "random", "randperm", "bernoulli", "binomial", "multinomial", "poisson"], DRAWS),
    **dict.fromkeys(["exponential", "dirichlet", "standard_gamma"], DRAWS),
    **dict.fromkeys(["empty", "empty_like"], "it only allocates memory"),
}
_SKIPPED = "it was handed a gradient that had overflowed, and the loss scaler skipped that step"


class Launches:
    """`read` gives what has been logged since it was last called. By default it reads the worker's own log."""

    def __init__(self, read: Callable[[], str] | None = None) -> None:
        self._read, self._position = read or self._read_own, 0 if read else log.mark()
        self.resting: set[int] = set()  # the threads that are between watched steps, whose launches are not counted
        self._unclaimed: list[Launch] = []
        self.seen: Counter = Counter()
        self.skipped: dict[str, str] = {}  # why a kernel's launch has no observation
        self.custom: set[str] = set()  # those of them that are a user's own ops
        self.harmless: Counter = Counter()  # of each launch that cannot matter, with the reason
        self.overflowed: list[Launch] = []  # those that were handed a gradient that is not finite

    def new(self) -> list[Launch]:
        """This thread's launches since the last call. Those of other threads are only counted."""
        lines: dict[int, list[str]] = defaultdict(list)
        for line in _THREAD.finditer(self._read()):
            lines[int(line[1])].append(line[0])
        by_thread = {thread: list(launches_in("".join(lines[thread]))) for thread in lines.keys() - self.resting}
        launched = by_thread.pop(threading.get_native_id(), [])
        elsewhere = [launch for launches in by_thread.values() for launch in launches if launch.on_device]
        self.skip(elsewhere, IN_ANOTHER_THREAD)
        self._count(launched + elsewhere)
        return launched

    def _count(self, launches: Sequence[Launch]) -> None:
        self.seen.update(launches)
        self.harmless.update((launch, _FREE[launch.kernel]) for launch in launches if launch.kernel in _FREE)

    def catch_up(self) -> None:
        self._unclaimed += self.new()

    def excuse_new(self, why: str) -> None:
        self.harmless.update((launch, why) for launch in self.new())

    def claim(self, node: str) -> list[Launch]:
        """The latest launch that a node of the backward graph, such as `Pool2dGradNode`, would make."""
        op = node.partition("GradNode")[0].lower()
        graded = self._take_last(lambda launch: launch.kernel.replace("_", "") == op + "grad")
        return graded or self._take_last(lambda launch: launch.kernel == op)  # some gradients are forward kernels

    def take(self, sought: Launch) -> list[Launch]:
        """Claim one such launch, if there is any."""
        return self._take_last(lambda launch: launch == sought)

    def unlogged(self, launch: Launch) -> Launch:
        """Count a launch that Paddle makes without a word in its log."""
        self._count([launch])
        return launch

    def skip_step(self) -> None:
        """A loss scaler has found an overflow, and so throws the gradients away."""
        self.harmless.update((launch, _SKIPPED) for launch in self.overflowed)
        self.overflowed.clear()

    def reset(self) -> None:
        self._unclaimed, self.overflowed, self.skipped = [], [], {}
        self.seen, self.harmless, self.custom = Counter(), Counter(), set()

    def skip(self, launches: Sequence[Launch], why: str, suffix: str = "") -> None:
        self.skipped.update({launch.kernel + suffix: why for launch in launches})

    def skip_custom(self, launches: Sequence[Launch], why: str) -> None:
        self.skip(launches, f"it is a custom op, and {why}")
        self.custom.update(launch.kernel for launch in launches)

    def latest(self) -> list[Launch]:
        self.catch_up()
        return self._unclaimed[-1:]

    def peek(self) -> list[Launch]:
        """The launches of the recorder's own work, which are not counted."""
        return list(launches_in(self._read()))

    def discard(self) -> None:
        """Drop the launches of the recorder's own work."""
        self._read()

    def _take_last(self, fits: Callable[[Launch], bool]) -> list[Launch]:
        self.catch_up()
        index = next((i for i in reversed(range(len(self._unclaimed))) if fits(self._unclaimed[i])), None)
        return [] if index is None else [self._unclaimed.pop(index)]

    def _read_own(self) -> str:
        start, self._position = self._position, log.mark()
        return log.since(start) if start < self._position else ""


def launch_on(kernel: str, tensor: Any) -> Launch:
    """The launch of a kernel on this tensor, which falls back to the CPU if the device has none."""
    dtype, is_there = dtype_name(tensor), tensor.place.is_cpu_place() == (device.current().type == "cpu")
    return Launch(kernel, dtype, is_there and dtype in device.kernels().get(kernel, ()))


def launch_at(kernel: str, dtype: str, place: Any) -> Launch:
    return Launch(kernel, dtype, place.is_cpu_place() == (device.current().type == "cpu"))


def dtypes_launched(dtypes: Sequence[str], launches: Sequence[Launch]) -> list[str]:
    """The dtypes in which a kernel got its inputs. AMP and type promotion cast them inside the call, in order."""
    casts = Counter(launch.dtype for launch in launches[:-1] if launch.kernel == "cast")
    sought = next((launch.dtype for launch in launches if launch.kernel not in ("cast", "full")), "")
    launched = []
    for dtype in dtypes:
        is_cast = bool(sought) and dtype != sought and casts[dtype] > 0
        casts[dtype] -= is_cast
        launched.append(sought if is_cast else dtype)
    return launched
