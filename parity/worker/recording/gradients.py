"""Observations of the backward pass: each op's share of each gradient, beside the upstream gradient that it got."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, Callable

import numpy as np

from parity.protocol import Array, Observation, Site
from parity.worker.ops.tensors import dtype_name
from parity.worker.recording.call import Call, is_readable, read
from parity.worker.recording.launches import Launches
from parity.worker.recording.shares import Shares
from parity.worker.recording.slicing import TOO_LARGE, Places, UncutCall, first_not_finite, observed_cast, sliced

_MIXED = "its share of a gradient could not be told from those of other ops"
_OVERFLOWED = "the gradient that it was handed had overflowed"


@dataclass
class _Pending:
    """What is kept of a call until its gradients come. Its tensors are known by their index, as in a `UncutCall`."""

    site: Site
    shapes: list
    labels: list
    finite: bool
    results: dict[int, int]  # the index of each result that takes a gradient, by its position
    slices: dict[int, tuple[Places, Observation]]  # on which the share of each input is judged
    upstreams: dict[int, np.ndarray] = field(default_factory=dict)

    def observed(self, upstreams: dict[int, np.ndarray], shares: dict[int, np.ndarray]) -> Observation:
        """An observation of these gradients, whose inputs must all be cut to the same slice."""
        places, call = self.slices[next(iter(shares))]

        def cut(array: np.ndarray, tensor: int) -> np.ndarray:
            fits = array.size == math.prod(self.shapes[tensor])  # if not, the judge will say so
            return sliced(array.reshape(self.shapes[tensor]), self.labels[tensor], places) if fits else array

        return replace(
            call,
            arrays=[replace(each, grad=i in shares) for i, each in enumerate(call.arrays)],
            outputs={i: call.outputs[i] for i in upstreams},
            values=[cut(share, i) for i, share in shares.items()],
            upstream=Array(np.concatenate([cut(each, self.results[i]).ravel() for i, each in upstreams.items()])),
            overflowed=self.finite and any(first_not_finite(each) is not None for each in shares.values()),
            in_backward=True,
        )


class Gradients:
    """`guarded` wraps each hook, so that an error in one never reaches the backward pass."""

    def __init__(self, emit: Callable[[Observation], None], launches: Launches, guarded: Callable) -> None:
        self._emit, self._launches, self._guarded = emit, launches, guarded
        self.shares = Shares(guarded)
        self._pending: dict[object, _Pending] = {}

    def follow(self, call: Call, whole: UncutCall, results: dict[int, tuple[Any, int]]) -> None:
        """`results` has the tensor and the index of each that takes a gradient, by its position."""
        dtypes, slices, key = {i: dtype_name(tensor) for i, (tensor, _) in results.items()}, {}, object()
        for launch in whole.launches:
            self._launches.skipped.setdefault(f"{launch.kernel}_grad", _MIXED)
        for i in (i for i, source in enumerate(call.sources[: len(whole.inputs)]) if source is not None):
            if (places := whole.places([i])) is None:
                self._launches.skip(whole.launches, TOO_LARGE, "_grad")
            else:
                slices[i] = places, whole.cut(places, dtypes)
        finite, indices = all(each is None for each in whole.wild), {i: index for i, (_, index) in results.items()}
        self._pending[key] = _Pending(whole.site, whole.shapes, whole.labels, finite, indices, slices)
        for i, (tensor, _) in results.items():
            tensor.register_hook(self._guarded(functools.partial(self._take_upstream, key, i)))
        sinks = functools.partial(self._take_shares, key), functools.partial(self._take_cast, key)
        self.shares.follow(call.tensors, call.sources, tensor.grad_fn, call.has_list, *sinks)

    def forget(self) -> None:
        self._pending.clear()
        self.shares.forget()

    def _take_upstream(self, key: object, position: int, gradient: Any) -> None:
        """It is read before the op's node runs, since that may write its result over it."""
        if key in self._pending and is_readable(gradient):
            self._pending[key].upstreams[position] = read(gradient)

    def _take_shares(self, key: object, node: str, shares: dict) -> None:
        pending, launches = self._pending.get(key), self._launches.claim(node)
        if not (pending and pending.upstreams):
            return
        # Paddle hands zeros to the results that nothing uses, such as a norm's statistics.
        upstreams = {i: x for i, x in sorted(pending.upstreams.items()) if x.any() or len(pending.upstreams) == 1}
        inputs = [i for i in sorted(shares) if i in pending.slices and is_readable(shares[i]) and upstreams]
        if any(first_not_finite(each) is not None for each in upstreams.values()):
            self._launches.skip(launches, _OVERFLOWED)
            inputs = []
        uncut = [i for i in inputs if not pending.slices[i][0]]
        for number, group in enumerate(filter(None, [uncut, *([i] for i in inputs if i not in uncut)])):
            seen = pending.observed(upstreams, {i: read(shares[i]) for i in group})
            by_name = [replace(each, kernel=f"{each.kernel}_grad") for each in seen.launches[-1:]]
            self._emit(replace(seen, launches=launches or by_name, repeats_launch=number > 0))
        for i in shares:
            pending.slices.pop(i, None)
        if not pending.slices:
            pending.upstreams.clear()

    def _take_cast(self, key: object, made: Any, given: Any) -> None:
        launches = self._launches.claim("Cast")
        if key in self._pending and is_readable(made) and launches:
            seen = observed_cast(read(given), read(made), dtype_name(made), launches, self._pending[key].site)
            self._emit(replace(seen, in_backward=True))
