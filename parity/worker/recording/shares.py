"""Seeing each op's own share of each gradient, with no change to the backward graph.

An extra node, such as a private alias of an input, would change the order in which the shares of one tensor are added
up, and so the last bits of the run. A hook after the op's own node does not. Paddle 2.6 has no such hook. There a
share is read at the input itself, if no other op adds to it.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from paddle.base import core


class Sinks(NamedTuple):
    """Where the gradients of one call go. An input is known by its index, and a share that was not made is None."""

    node: Callable[[str, bool, dict], None]  # takes the name of a node, whether it is the first, and its shares
    cast: Callable[[Any, Any], None]  # takes the result and the input of a cast that AMP has put after a node
    input: Callable[[int, Any], None]  # takes a share as it reaches its input, after any casts


class _Exit(NamedTuple):
    """The way by which one input's share leaves a call."""

    nodes: list  # the call's own, from its first
    edge: int  # of the last of those
    casts: list
    input: int


class Shares:
    """`guarded` wraps each hook, so that an error in one never reaches the backward pass."""

    sees_nodes = hasattr(core.GradNodeBase, "_register_post_hook")

    def __init__(self, guarded: Callable[[Callable], Callable]) -> None:
        self._guarded = guarded
        self.uses: Counter = Counter()  # of each node's results, in the backward pass that is running
        self.hooked: set = set()  # the nodes whose incoming gradient a user's hook may change
        self._handles: list = []

    def follow(self, inputs: Sequence, sources: Sequence, first: Any, sinks: Sinks) -> set[int]:
        """Returns the inputs that get a share. `sources` are their nodes from before the call."""
        own, waiting = first.node_ptr(), {i: node.node_ptr() for i, node in enumerate(sources) if node is not None}
        exits = list(_exits([first], dict(waiting)))
        if self.sees_nodes:
            for pointer, node in {node.node_ptr(): node for way in exits for node in way.nodes}.items():
                leaving = [(way.edge, way.input, not way.casts) for way in exits if way.nodes[-1].node_ptr() == pointer]
                edges = [following is not None for following in node.next_functions]
                self._after(node, self._at_node, own, node.name(), pointer == own, edges, leaving, sinks)
            for way in exits:
                for cast in way.casts:
                    self._after(cast, _at_cast, way.input if cast is way.casts[-1] else None, sinks)
        else:
            for nodes, _, casts, index in exits:
                if not casts and inputs[index].grad_fn.node_ptr() == waiting[index]:
                    hook = functools.partial(self._at_input, own, waiting[index], nodes[-1].name(), index, sinks)
                    self._handles.append(inputs[index].register_hook(self._guarded(hook)))
        return {way.input for way in exits}

    def forget(self) -> None:
        """Remove the hooks, since one on a parameter would otherwise stay for ever."""
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self.hooked.clear()

    def _after(self, node: Any, hook: Callable, *args: Any) -> None:
        guarded = self._guarded(functools.partial(hook, *args))

        def unchanged(made: tuple, given: tuple) -> tuple:
            guarded(made, given)
            return (None,) * len(made)  # Paddle then keeps its own, whereas it cannot take back a list of tensors

        node._register_post_hook(unchanged)

    def _at_node(
        self, own: int, name: str, is_first: bool, edges: list, leaving: list, sinks: Sinks, made: tuple, _: tuple
    ) -> None:
        shares = by_edge(made, edges)
        if own not in self.hooked:
            sinks.node(name, is_first, {index: shares[edge] for edge, index, _ in leaving})
        for edge, index, is_direct in leaving:
            if is_direct:
                sinks.input(index, shares[edge])

    def _at_input(self, own: int, source: int, name: str, index: int, sinks: Sinks, gradient: Any) -> None:
        if self.uses[source] == 1 and not {own, source} & self.hooked:
            sinks.node(name, False, {index: gradient})


def walk(roots: Sequence) -> tuple[Counter, dict[int, list]]:
    """Returns how many edges lead to each node of a backward pass, and where those of each `PyLayer` lead.

    A root counts as an edge.
    """
    nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
    uses: Counter = Counter()
    py_layers = {}
    while nodes:
        node = nodes.pop()
        uses[node.node_ptr()] += 1
        if uses[node.node_ptr()] == 1:
            nodes += filter(None, node.next_functions)
            if node.name().startswith("GradNodePyLayer"):
                py_layers[node.node_ptr()] = [edge and edge.node_ptr() for edge in node.next_functions]
    return uses, py_layers


def _at_cast(index: int | None, sinks: Sinks, made: tuple, given: tuple) -> None:
    sinks.cast(made[0], given[0])
    if index is not None:
        sinks.input(index, made[0])


def by_edge(made: tuple, edges: Sequence[bool]) -> list:
    """A node's result for each edge that leads somewhere. An input that has no gradient may have no edge at all."""
    flat = [share for slot in made for share in (slot if isinstance(slot, (list, tuple)) else [slot])]
    flat = [share if share is not None and share._is_initialized() else None for share in flat]
    if len(flat) == len(edges):
        return [share for share, leads in zip(flat, edges) if leads]
    shares = [share for share in flat if share is not None]
    if len(shares) != sum(edges):
        raise LookupError("the results of a backward node do not match its edges")
    return shares


def _exits(nodes: list, waiting: dict) -> Iterator[_Exit]:
    """The edges come in the order of the arguments, which tells apart two inputs that one node has made."""
    for edge, following in enumerate(node for node in nodes[-1].next_functions if node is not None):
        reached, casts = following, []
        while reached and reached.name().startswith("Cast") and reached.node_ptr() not in waiting.values():
            casts.append(reached)
            reached = reached.next_functions[0]
        index = next((i for i, source in waiting.items() if reached and source == reached.node_ptr()), None)
        if index is not None:
            del waiting[index]
            yield _Exit(nodes, edge, casts, index)
        elif waiting and len(nodes) <= 8:
            yield from _exits([*nodes, following], waiting)
