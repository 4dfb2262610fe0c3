"""Seeing each op's own share of each gradient, with no change to the backward graph.

An extra node, such as a private alias of an input, would change the order in which the shares of one tensor are added
up, and so the last bits of the run. A hook after the op's own node does not. Paddle 2.6 has no such hook, and Paddle 3
cannot call it for a list of tensors. There a share is read at the input itself, if no other op adds to it.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, Callable, Iterator, Sequence

from parity.worker.ops.tensors import flattened

Sink = Callable[[str, dict], None]  # takes the name of a node, and the shares that it gave by the index of their input


class Shares:
    """`guarded` wraps each hook, so that an error in one never reaches the backward pass."""

    def __init__(self, guarded: Callable[[Callable], Callable]) -> None:
        self._guarded = guarded
        self._uses: Counter = Counter()  # of each node's results, in the backward pass that is running
        self._hooked: set = set()  # the nodes whose incoming gradient a user's hook may change
        self._handles: list = []

    def follow(self, inputs: Sequence, sources: Sequence, node: Any, listed: bool, sink: Sink, cast: Callable) -> None:
        """`sources` are the inputs' nodes from before the call, and `node` is that of its results.

        `listed` says that an argument is a list of tensors. `cast` takes the result and the input of each gradient
        cast that AMP has put after the op's own node.
        """
        own, waiting = node.node_ptr(), {i: each.node_ptr() for i, each in enumerate(sources) if each is not None}
        exits: dict = {}
        for last, edge, index, casting in _exits(node, waiting):
            if hasattr(last, "_register_post_hook") and not listed:
                exits.setdefault(last.node_ptr(), (last, {}))[1][edge] = index
                if casting:
                    casting._register_post_hook(_after(self._guarded(lambda made, given: cast(made[0], given[0]))))
            elif not casting and inputs[index].grad_fn.node_ptr() == sources[index].node_ptr():
                hook = functools.partial(self._at_input, own, sources[index].node_ptr(), last.name(), index, sink)
                self._handles.append(inputs[index].register_hook(self._guarded(hook)))
        for last, indices in exits.values():
            edges = sum(each is not None for each in last.next_functions)
            hook = functools.partial(self._at_node, own, last.name(), indices, edges, sink)
            last._register_post_hook(_after(self._guarded(hook)))

    def begin_backward(self, roots: Sequence) -> None:
        nodes, seen = [each.grad_fn for each in roots if each.grad_fn is not None], set()
        self._uses.update(each.node_ptr() for each in nodes)
        while nodes and self._handles:
            node = nodes.pop()
            if node.node_ptr() not in seen:
                seen.add(node.node_ptr())
                following = [each for each in node.next_functions if each is not None]
                self._uses.update(each.node_ptr() for each in following)
                nodes += following

    def note_hook(self, tensor: Any) -> None:
        if tensor.grad_fn is not None:
            self._hooked.add(tensor.grad_fn.node_ptr())

    def forget(self) -> None:
        """Remove the hooks, since one on a parameter would otherwise stay for ever."""
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._hooked.clear()
        self._uses.clear()

    def _at_node(self, own: int, name: str, indices: dict, edges: int, sink: Sink, made: list, _: list) -> None:
        made = [
            each for each in made if each._is_initialized()
        ]  # the others hold the places of inputs with no gradient
        if own not in self._hooked and len(made) == edges:
            sink(name, {index: made[edge] for edge, index in indices.items()})

    def _at_input(self, own: int, source: int, name: str, index: int, sink: Sink, gradient: Any) -> None:
        if self._uses[source] == 1 and not {own, source} & self._hooked:
            sink(name, {index: gradient})


def _exits(node: Any, waiting: dict, depth: int = 0) -> Iterator[tuple[Any, int, int, Any]]:
    """The edges by which gradients leave a call's own nodes: the node, the edge, the input, and any cast on the way.

    The edges come in the order of the arguments, which tells apart two inputs that one node has made.
    """
    for edge, following in enumerate(each for each in node.next_functions if each is not None):
        reached = following
        while reached and reached.name().startswith("Cast") and reached.node_ptr() not in waiting.values():
            reached = reached.next_functions[0]
        index = next((i for i, each in waiting.items() if reached and each == reached.node_ptr()), None)
        if index is not None:
            del waiting[index]
            yield node, edge, index, None if reached is following else following
        elif waiting and depth < 8:
            yield from _exits(following, waiting, depth + 1)


def _after(hook: Callable) -> Callable:
    def unchanged(made: Any, given: Any) -> Any:
        hook(flattened(made), flattened(given))
        return made

    return unchanged
