"""Observations of what Paddle launches between the nodes of a backward pass.

It seeds the pass with ones, hands zeros to the results that nothing uses, adds up the shares of each tensor's gradient,
and adds a leaf's total to its `.grad`.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import paddle

from parity.protocol.devices import Launch
from parity.protocol.ops import Array, Slot
from parity.protocol.recording import ADD_IN_TURN, DTYPE, PLACE, Observation, Site
from parity.worker.ops.tensors import dtype_name
from parity.worker.recording.call import is_readable, read
from parity.worker.recording.launches import Launches, launch_on
from parity.worker.recording.shares import Shares, by_edge, walk
from parity.worker.recording.slicing import thinned

# The id that Paddle will give to the next hook on each leaf, for as long as it has had no hook but ours.
_next_hook: dict[int, int] = {}


@dataclass(eq=False)
class Receiver:
    """A tensor that takes a gradient. The hooks on the graph own this, so it lives as long as they do."""

    node: int
    site: Site
    # The hook of the call that made it. If that is not known, this may be another receiver under a second name.
    take_upstream: Callable | None = None
    leaf: Any = None
    hooked: bool = False  # a user's hook comes before ours


@dataclass
class _Pass:
    seeded: list[Receiver]  # the roots that start from ones
    adds_to_grad: bool
    py_layers: dict[int, list]  # the nodes to which the edges of each lead
    next_node: int = 0  # the one that last got a gradient, and so is about to run
    shares: dict = field(default_factory=lambda: defaultdict(list))  # by node: each receiver, and its share or None
    remade: dict = field(default_factory=dict)  # the comparison for each receiver that has a share from a second run


class Sums:
    """`guarded` wraps each hook, so that an error in one never reaches the backward pass."""

    def __init__(self, emit: Callable, launches: Launches, shares: Shares, guarded: Callable) -> None:
        self._emit, self._launches, self._shares, self._guarded = emit, launches, shares, guarded
        self._receivers: weakref.WeakValueDictionary = weakref.WeakValueDictionary()
        self._leaf_hooks: dict[Receiver, Any] = {}
        self._pass: _Pass | None = None
        self._unsettled: Callable[[], None] | None = None

    @property
    def is_running(self) -> bool:
        """Whether a backward pass is being recorded. A graph may outlive the steps that are."""
        return self._pass is not None

    def expect(self, result: Any, site: Site, take_upstream: Callable, is_alone: bool) -> None:
        """Follow a call's result. If it is the only one, it is known under any name."""
        node = result.grad_fn.node_ptr()
        if (node, None) not in self._receivers:  # a call may return its input
            self._hook(result, None if is_alone else _name_of(result), Receiver(node, site, take_upstream))

    def receiver(self, tensor: Any, node: Any, site: Site) -> Receiver | None:
        """`node` made the tensor. None is returned if an op has written to it since, and it was not met before."""
        pointer = node.node_ptr()
        known = self._receivers.get((pointer, None)) or self._receivers.get((pointer, _name_of(tensor)))
        if known or tensor.grad_fn.node_ptr() != pointer:
            return known
        if node.name() == "GradNodeAccumulation":
            return self._receivers.setdefault((pointer, None), Receiver(pointer, site, leaf=tensor))
        return self._hook(tensor, _name_of(tensor), Receiver(pointer, site, hooked=pointer in self._shares.hooked))

    def take_share(self, receivers: dict[int, Receiver | None], index: int, share: Any) -> None:
        receiver = receivers[index]
        if self._pass and receiver and (share is None or is_readable(share)):
            is_needed = self._shares.uses[receiver.node] > 1 or receiver in self._pass.remade
            kept = thinned(read(share), receiver.site.step) if share is not None and is_needed else None
            self._pass.shares[receiver.node].append((receiver, share is not None, kept))

    def take_remade(self, receiver: Receiver | None, share: Any, compare: Callable[[Any, Any], None]) -> None:
        """A graph's own shares cannot be seen. `compare` takes the total of its second run's, and the real one."""
        if self._pass and receiver:
            self._pass.remade[receiver] = compare
            self.take_share({0: receiver}, 0, share)

    @contextlib.contextmanager
    def backward(self, roots: Sequence, seeds: Sequence | None, adds_to_grad: bool, site: Site) -> Iterator[None]:
        """Surrounds a backward pass. That of a recomputed block runs inside another."""
        outer = self._pass, self._shares.uses, set(self._leaf_hooks)
        self._pass = None
        self._guarded(self._begin)(roots, seeds, adds_to_grad, site)
        try:
            yield
            self.settle()
        finally:
            self._pass, self._shares.uses, self._unsettled = *outer[:2], None
            for receiver in self._leaf_hooks.keys() - outer[2]:
                self._leaf_hooks.pop(receiver).remove()

    def run_py_layer(self, backward: Callable[[], Any]) -> Any:
        """The node of a `PyLayer` takes no hook, so its shares are read as its `backward` returns them."""
        edges = self._pass.py_layers.pop(self._pass.next_node, None) if self._pass else None
        made = backward()
        if edges:
            self._guarded(self._take_returned)(edges, made if isinstance(made, (list, tuple)) else [made])
        return made

    def settle(self) -> None:
        """Observe the last addition to a `.grad`. Call this before anything else may write to that."""
        observe, self._unsettled = self._unsettled, None
        if observe:
            self._guarded(observe)()

    def take_cleared(self, tensor: Any, site: Site) -> None:
        if is_readable(grad := tensor._grad_ivar()):
            self._observe_fill(grad, 0.0, [self._launches.unlogged(launch_on("full", grad))], site)

    def _take_returned(self, edges: list, made: tuple) -> None:
        receivers = dict(enumerate(self._receivers.get((node, None)) for node in edges if node))
        for index, share in enumerate(by_edge(made, list(map(bool, edges)))):
            self.take_share(receivers, index, share)

    def _hook(self, tensor: Any, name: int | None, receiver: Receiver) -> Receiver:
        tensor.register_hook(self._guarded(functools.partial(self._take_total, receiver)))
        return self._receivers.setdefault((receiver.node, name), receiver)

    def _begin(self, roots: Sequence, seeds: Sequence | None, adds_to_grad: bool, site: Site) -> None:
        self._shares.uses, py_layers = walk(roots)
        self._pass = _Pass([], adds_to_grad, py_layers)
        for root, seed in zip(roots, seeds or [None] * len(roots)):
            receiver = None if root.grad_fn is None else self.receiver(root, root.grad_fn, site)
            if seed is not None:
                self.take_share({0: receiver}, 0, seed)
            elif receiver:
                self._pass.seeded.append(receiver)
                self._pass.shares[receiver.node].append((receiver, True, None))
        for receiver in list(self._receivers.values()):
            if receiver.leaf is not None and receiver.node in self._shares.uses and receiver not in self._leaf_hooks:
                hook = receiver.leaf.register_hook(self._guarded(functools.partial(self._take_leaf, receiver)))
                self._leaf_hooks[receiver] = hook
                receiver.hooked = hook._hook_id not in (0, _next_hook.get(receiver.node))
                _next_hook[receiver.node] = 0 if receiver.hooked else hook._hook_id + 1

    def _take_total(self, receiver: Receiver, total: Any) -> None:
        if not self._pass:
            return
        self._pass.next_node = receiver.node
        if receiver.hooked or not is_readable(total):
            return
        arrived = self._pass.shares[receiver.node]
        rivals = {receiver, *(other for other, _, _ in arrived)}
        is_ambiguous = len(rivals) > 1 and not all(other.take_upstream for other in rivals)
        if is_ambiguous or len(arrived) != self._shares.uses[receiver.node]:
            return
        shares = [kept for other, was_made, kept in arrived if other is receiver and was_made]
        arrived[:] = [(other, was_made, None if other is receiver else kept) for other, was_made, kept in arrived]
        is_seed, compare = receiver in self._pass.seeded, self._pass.remade.pop(receiver, None)
        if compare and shares and not is_seed:
            real, total = total, self._added_again(shares)
            compare(read(total), thinned(read(real), receiver.site.step))
        if len(shares) == is_seed:
            self._observe_fill(total, float(is_seed), self._launches.take(launch_on("full", total)), receiver.site)
        elif len(shares) > 1 and not is_seed:
            add = launch_on("add", total)  # only a plug-in's is logged
            launches = [(self._launches.take(add) or [self._launches.unlogged(add)])[0] for _ in shares[1:]]
            self._observe_sum(shares, total, launches, receiver.site)

    def _added_again(self, shares: Sequence) -> Any:
        self._launches.catch_up()
        total = functools.reduce(paddle._C_ops.add, map(paddle.to_tensor, shares))
        self._launches.discard()
        return total

    def _take_leaf(self, receiver: Receiver, total: Any) -> None:
        """It is the leaf's last hook, so what it gets is added to `.grad` as soon as it returns."""
        self.settle()
        self._take_total(receiver, total)
        before, site = receiver.leaf._grad_ivar(), receiver.site
        if not (self._pass and self._pass.adds_to_grad and is_readable(total) and is_readable(before)):
            return
        # After `clear_grad`, Paddle puts the total in the place of the zeros.
        if not (earlier := read(before)).any():
            return
        shares, address = [thinned(array, site.step) for array in (earlier, read(total))], total.data_ptr()

        def observe(after: Any) -> None:
            if is_readable(after) and after.data_ptr() != address:
                self._observe_sum(shares, after, [self._launches.unlogged(launch_on("add", after))], site)

        if paddle.distributed.get_world_size() > 1:  # the ranks' mean may replace it at once, so it is made again
            observe(self._added_again(shares))
        else:
            self._unsettled = lambda: observe(receiver.leaf._grad_ivar())

    def _observe_sum(self, shares: list[np.ndarray], total: Any, launches: list[Launch], site: Site) -> None:
        slots = tuple(map(Slot, range(len(shares))))
        name, args = ("add", slots) if len(shares) == 2 else (ADD_IN_TURN, (list(slots),))
        value = thinned(read(total), site.step)
        if all((share.shape, share.dtype) == (value.shape, value.dtype) for share in shares):
            arrays, shapes, dtypes = list(map(Array, shares)), [list(total.shape)] * len(shares), {0: dtype_name(total)}
            self._emit(Observation(name, (args, {}), arrays, shapes, dtypes, launches, site, [value], in_backward=True))

    def _observe_fill(self, filled: Any, number: float, launches: list[Launch], site: Site) -> None:
        if launches:
            value, dtype = thinned(read(filled), site.step), dtype_name(filled)
            args = list(value.shape), number, DTYPE + dtype, PLACE
            self._emit(Observation("full", (args, {}), [], [], {0: dtype}, launches, site, [value]))


def _name_of(tensor: Any) -> int:
    """Tells apart the results of one node. Paddle may hand one on in another Python object."""
    return tensor.data_ptr() if is_readable(tensor) and tensor.is_dense() and 0 not in tensor.shape else id(tensor)
