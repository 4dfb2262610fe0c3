"""Observations of the backward pass: each op's share of each gradient, beside the upstream gradient that it got."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Sequence

import numpy as np

from parity.protocol.devices import Launch
from parity.protocol.ops import Array
from parity.protocol.recording import Observation, Site
from parity.worker.ops.tensors import dtype_name
from parity.worker.recording.call import Call, is_readable, read
from parity.worker.recording.launches import Launches
from parity.worker.recording.shares import Shares, Sinks
from parity.worker.recording.slicing import TOO_LARGE, Places, UncutCall, first_not_finite, observed_cast, sliced
from parity.worker.recording.sums import Sums

_MIXED = "its share of a gradient could not be told from those of other ops"
_UNREADABLE = "its result is no dense tensor"
_OVERFLOWED = "the gradient that it was handed had overflowed"

Followed = dict  # the tensor and the index of each result that takes a gradient, by its position


@dataclass(eq=False)
class Pending:
    """What is kept of a call until its gradients come. Its tensors are known by their index, as in a `UncutCall`."""

    site: Site
    shapes: list
    labels: list
    finite: bool
    results: dict[int, int]  # the index of each result that takes a gradient, by its position
    slices: dict[int, tuple[Places, Observation]]  # on which the share of each input is judged
    leaves: dict[int, Any] = field(default_factory=dict)  # the inputs that outlive the pass, such as weights
    thread: int = field(default_factory=threading.get_ident)
    inputs: set[int] = field(default_factory=set)  # those that get a share
    # The rest is about the backward pass that is running.
    upstreams: dict[int, np.ndarray] = field(default_factory=dict)
    leaves_before: dict[int, bytes] = field(default_factory=dict)
    launches: list[Launch] = field(default_factory=list)
    reached: set[int] = field(default_factory=set)  # the inputs whose share has come
    covered: bool = True  # whether each of those shares was observed

    @classmethod
    def for_call(cls, whole: UncutCall, results: Followed, inputs: Sequence[int]) -> Pending:
        """`inputs` are those that may get a share."""
        dtypes = {i: dtype_name(tensor) for i, (tensor, _) in results.items()}
        slices = {i: (places, whole.cut(places, dtypes)) for i in inputs if (places := whole.places([i])) is not None}
        finite, indices = all(at is None for at in whole.wild), {i: index for i, (_, index) in results.items()}
        return cls(whole.site, whole.shapes, whole.labels, finite, indices, slices)

    def begin_again(self) -> None:
        """A graph that is retained may have another pass."""
        self.upstreams, self.launches, self.reached, self.covered = {}, [], set(), True

    def read_leaves(self) -> dict[int, bytes]:
        return {i: read(leaf).tobytes() for i, leaf in self.leaves.items() if is_readable(leaf)}

    def changed_leaves(self) -> list[int]:
        """Those that the op's node has written to, if it has just run."""
        before, self.leaves_before = self.leaves_before, {}
        return [i for i, after in self.read_leaves().items() if before.get(i, after) != after] if before else []

    def observed(self, upstreams: dict[int, np.ndarray], shares: dict[int, np.ndarray]) -> Observation:
        """An observation of these gradients, whose inputs must all be cut to the same slice."""
        places, call = self.slices[next(iter(shares))]

        def cut(array: np.ndarray, tensor: int) -> np.ndarray:
            fits = array.size == math.prod(self.shapes[tensor])  # if not, the judge will say so
            return sliced(array.reshape(self.shapes[tensor]), self.labels[tensor], places) if fits else array

        return replace(
            call,
            arrays=[replace(array, grad=i in shares) for i, array in enumerate(call.arrays)],
            outputs={i: call.outputs[i] for i in upstreams},
            values=[cut(share, i) for i, share in shares.items()],
            upstream=Array(
                np.concatenate([cut(upstream, self.results[i]).ravel() for i, upstream in upstreams.items()])
            ),
            overflowed=self.finite and any(first_not_finite(share) is not None for share in shares.values()),
            in_backward=True,
        )


class Gradients:
    """`guarded` wraps each hook, so that an error in one never reaches the backward pass."""

    def __init__(self, emit: Callable[[Observation], None], launches: Launches, guarded: Callable) -> None:
        self._emit, self._launches, self._guarded = emit, launches, guarded
        self.shares = Shares(guarded)
        self.sums = Sums(emit, launches, self.shares, guarded)
        self._pending: weakref.WeakSet[Pending] = weakref.WeakSet()  # the hooks on the graph own them

    def follow(self, call: Call, whole: UncutCall, results: Followed) -> None:
        for launch in whole.launches:
            self._launches.skipped.setdefault(f"{launch.kernel}_grad", _MIXED)
        wanting = [i for i, source in enumerate(call.sources) if source is not None]
        receivers = {i: self.sums.receiver(call.tensors[i], call.sources[i], whole.site) for i in wanting}
        pending = Pending.for_call(whole, results, wanting)
        pending.leaves = {i: tensor for i, tensor in enumerate(call.tensors) if tensor.is_leaf and Shares.sees_nodes}
        self._pending.add(pending)
        for i, (tensor, _) in results.items():
            take_upstream = self._guarded(functools.partial(self._take_upstream, pending, i))
            self.sums.expect(tensor, whole.site, take_upstream, is_alone=len(results) == 1)
            tensor.register_hook(take_upstream)
        sinks = Sinks(
            functools.partial(self._take_shares, pending),
            functools.partial(self._take_cast, whole.site),
            functools.partial(self.sums.take_share, receivers),
        )
        pending.inputs = self.shares.follow(call.tensors, call.sources, tensor.grad_fn, sinks)

    def take_hook(self, tensor: Any, site: Site) -> None:
        """A user's hook may change the gradient that the tensor's op is handed, so that is read again after it."""
        if tensor.grad_fn is None:
            return
        receiver = self.sums.receiver(tensor, tensor.grad_fn, site)
        if receiver and receiver.take_upstream and self.shares.sees_nodes:
            tensor.register_hook(receiver.take_upstream)
        else:
            self.shares.hooked.add(tensor.grad_fn.node_ptr())

    def observe_node(self, pending: Pending, upstreams: dict, shares: dict, launches: list[Launch]) -> None:
        """Observe a gradient's op in a graph, which makes all of its shares at once."""
        pending.upstreams, pending.launches = upstreams, launches
        self._observe_shares(pending, shares)

    def forget(self, thread: int | None = None) -> None:
        """Follow no further the calls made so far, or those of one thread."""
        for pending in [pending for pending in self._pending if thread in (None, pending.thread)]:
            pending.slices.clear()
            pending.upstreams.clear()
            pending.leaves.clear()
            self._pending.remove(pending)
        self.shares.forget()

    def _take_upstream(self, pending: Pending, position: int, gradient: Any) -> None:
        """It is read before the op's node runs, since that may write its result over it."""
        if pending in self._pending and is_readable(gradient):
            if pending.reached:  # an earlier pass did not get to all of its inputs
                pending.begin_again()
            pending.upstreams[position] = read(gradient)
            pending.leaves_before = pending.leaves_before or pending.read_leaves()
            self._launches.catch_up()

    def _take_shares(self, pending: Pending, node: str, is_first: bool, shares: dict) -> None:
        if not pending.upstreams:
            return
        if is_first:  # nothing else has run since its upstream was read
            pending.launches += self._launches.new()
        elif self.shares.sees_nodes or not pending.launches:
            pending.launches += self._launches.claim(node)
        self._observe_shares(pending, shares)

    def _observe_shares(self, pending: Pending, shares: dict) -> None:
        """The call's launches are counted with its last share, and only if all its shares were observed."""
        pending.reached.update(shares)
        changed = pending.changed_leaves()
        launches, is_last = list(pending.launches), pending.reached >= pending.inputs
        # Paddle hands zeros to the results that nothing uses, such as a norm's statistics.
        upstreams = sorted(pending.upstreams.items())
        used = dict([(i, upstream) for i, upstream in upstreams if upstream.any()] or upstreams[:1])
        made = [i for i in sorted(shares) if shares[i] is not None]
        inputs = [i for i in made if i in pending.slices and is_readable(shares[i])]
        if any(first_not_finite(upstream) is not None for upstream in used.values()):
            self._launches.skip(launches, _OVERFLOWED)
            self._launches.overflowed += launches if is_last else []
            inputs = []
        elif inputs != made:
            pending.covered = False
            self._launches.skip(launches, TOO_LARGE if set(made) - pending.slices.keys() else _UNREADABLE)
        uncut = [i for i in inputs if not pending.slices[i][0]]
        for number, group in enumerate(filter(None, [uncut, *([i] for i in inputs if i not in uncut)])):
            seen = pending.observed(used, {i: read(shares[i]) for i in group})
            by_name = [replace(launch, kernel=f"{launch.kernel}_grad") for launch in seen.launches[-1:]]
            counts = launches and is_last and pending.covered and not number
            self._emit(replace(seen, launches=launches or by_name, repeats_launch=not counts, changed=changed))
        if is_last:
            pending.begin_again()

    def _take_cast(self, site: Site, made: Any, given: Any) -> None:
        if self.sums.is_running and is_readable(made) and (launches := self._launches.claim("Cast")):
            seen = observed_cast(read(given), read(made), dtype_name(made), launches, site)
            self._emit(replace(seen, in_backward=True))
