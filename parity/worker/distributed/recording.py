"""Recording what this rank puts into its collectives and gets out, so that the host can join the ranks' records.

Each rank counts the calls of each sort, and all go by one schedule. So they record the same calls with no message.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Callable, ContextManager, Sequence

import numpy as np
import paddle
from paddle.base import core

from parity.protocol.collectives import Exchange, entry_of_call
from parity.protocol.recording import Site
from parity.worker.recording.intercept import wrap

_FIRST_CALLS = 16  # of each sort; later ones are recorded at distances that grow by a quarter
_MOST_ELEMENTS = 1 << 12  # of each end of a tensor, and of its middle
_OPS = {"product": "prod"}
# The methods of a process group, each with its call and its first arguments. `tensor` is both input and output.
_METHODS = {
    "all_reduce": ("all_reduce", "tensor op"),
    "reduce": ("reduce", "tensor dst op"),
    "broadcast": ("broadcast", "tensor src"),
    "all_gather": ("all_gather", "out in"),
    "all_gather_into_tensor": ("all_gather", "out in"),
    "all_gather_partial": ("all_gather", "out in num id"),
    "reduce_scatter": ("reduce_scatter", "out in op"),
    "reduce_scatter_tensor": ("reduce_scatter", "out in op"),
    "scatter": ("scatter", "out in src"),
    "scatter_tensor": ("scatter", "out in src"),
    "gather": ("gather", "in out dst"),
    "all_to_all": ("alltoall", "out in"),
    "all_to_all_tensor": ("alltoall", "out in"),
    "all_to_all_single": ("alltoall", "out in out_sizes in_sizes"),
    "send": ("send", "in dst"),
    "send_partial": ("send", "in dst num id"),
    "recv": ("send", "out src"),
    "recv_partial": ("send", "out src num id"),
}

Part = tuple  # a tensor, and the range of its elements


@dataclass
class _Pending:
    """A call whose outputs are still to be read. In a batch, so are its inputs."""

    exchange: Exchange
    outputs: Sequence[Part]
    inputs: Sequence[Part] = ()
    task: Any = None


@dataclass
class _Replicas:
    """A `DataParallel` model. Its reducer calls the library from C++, so its gradients are read before and after."""

    layer: Any
    group: Any
    key: str = ""  # of the backward pass that is being recorded
    own_gradients: dict = field(default_factory=dict)


class Collectives:
    """`guard` makes the context of our own work, and `calling` that of an entry."""

    def __init__(
        self,
        emit: Callable[[Exchange], None],
        site: Callable[[], Site | None] = lambda: None,
        guard: Callable[[], ContextManager] = contextlib.nullcontext,
        calling: Callable[[str], ContextManager] = lambda entry: contextlib.nullcontext(),
    ) -> None:
        self._emit, self._site, self._guard, self._calling = emit, site, guard, calling
        self.around_library: Callable[..., None] = lambda has_run: None  # whose steps may launch kernels
        self._counts: Counter = Counter()
        self._due: dict[str, int] = {}
        self._awaited: dict[int, _Pending] = {}  # by the task's id
        self._batch: list[_Pending] | None = None
        self._replicas: dict[int, _Replicas] = {}  # by the reducer's id
        for method in (name + suffix for name in _METHODS for suffix in ("", "_on_calc_stream")):
            if hasattr(core.ProcessGroup, method):
                wrap(core.ProcessGroup, method, self._handler(method))
        for name in ("wait", "synchronize"):
            wrap(core.task, name, self._wait)
        if hasattr(core.ProcessGroup, "_start_coalescing"):
            wrap(core.ProcessGroup, "_start_coalescing", self._begin_batch)
            wrap(core.ProcessGroup, "_end_coalescing", self._end_batch)
        wrap(paddle.DataParallel, "init_reducer", self._init_reducer)
        wrap(core.EagerReducer, "prepare_for_backward", self._before_backward)
        wrap(core.eager, "run_backward", self._backward)

    def finish(self) -> None:
        for pending in self._awaited.values():
            self._emit(replace(pending.exchange, unjudged="the script never waited for its task"))
        self._awaited.clear()

    def _handler(self, method: str) -> Callable:
        name, parameters = _METHODS[method.replace("_on_calc_stream", "")]

        def handle(function: Callable, process_group: Any, *args: Any, **kwargs: Any) -> Any:
            given, pending = {**dict(zip(parameters.split(), args)), **kwargs}, None
            if "tensor" in given and name == "send":  # Paddle's name for it, where it is given by keyword
                given["in" if "dst" in given else "out"] = given.pop("tensor")
            with self._guard():
                pending = self._begin(name, _group_of(process_group), given)
            with self._calling(entry_of_call(name, is_sender="out" not in given)):
                self.around_library(has_run=False)
                task = function(process_group, *args, **kwargs)
                self.around_library(has_run=True)
            with self._guard():
                if pending:
                    is_in_turn = method.endswith("_on_calc_stream") or (name == "gather" and args[4:5] == (True,))
                    self._follow(replace(pending, task=None if is_in_turn else task))
            return task

        return handle

    def _begin(self, name: str, group: Any, given: dict) -> _Pending | None:
        rank, count = group.ranks[group.rank], len(group.ranks)
        peer = next((group.ranks[given[key]] for key in ("src", "dst") if key in given), -1)
        inputs, outputs = _parts(name, given, count, is_root=peer == rank)
        op = str(given.get("op", "")).rpartition(".")[2].lower()
        first = [*inputs, *outputs][0]
        size = 0 if name == "alltoall" else (first[2] - first[1]).bit_length()
        route = f"{rank}>{peer}" if inputs else f"{peer}>{rank}"
        if not (
            key := self._key(f"{group.id}/{name}/{op}/{first[0].dtype}/{size}/{route if name == 'send' else peer}")
        ):
            return None
        parties, peers = (sorted([rank, peer]), [peer]) if name == "send" else (list(group.ranks), [])
        exchange = Exchange(name, rank, parties, _OPS.get(op, op), peer, [], [], peers, key=key, site=self._site())
        if self._batch is not None and name == "send":  # Reading now would wait for calls that have not begun.
            return _Pending(exchange, outputs, inputs)
        return _Pending(replace(exchange, inputs=list(map(_read, inputs))), outputs)

    def _key(self, sort: str) -> str:
        """The call's name among the ranks, or nothing if it is not due."""
        self._counts[sort] += 1
        if (count := self._counts[sort]) < self._due.get(sort, 0) or core.is_cuda_graph_capturing():
            return ""
        self._due[sort] = count + 1 if count < _FIRST_CALLS else count + count // 4
        return f"{sort}/{count}"

    def _follow(self, pending: _Pending) -> None:
        if self._batch is not None:
            return self._batch.append(pending)
        if pending.inputs:
            pending.exchange = replace(pending.exchange, inputs=list(map(_read, pending.inputs)))
        if pending.task is not None and pending.outputs:
            self._awaited[id(pending.task)] = pending
        else:
            self._complete(pending)

    def _complete(self, pending: _Pending) -> None:
        with self._calling(entry_of_call(pending.exchange.name, is_sender=False)):
            outputs = list(map(_read, pending.outputs))
        self._emit(replace(pending.exchange, outputs=outputs))

    def _wait(self, wait: Callable, task: Any, *args: Any, **kwargs: Any) -> Any:
        result = wait(task, *args, **kwargs)
        with self._guard():
            if pending := self._awaited.pop(id(task), None):
                self._complete(pending)
        return result

    def _begin_batch(self, begin: Callable, *args: Any) -> None:
        begin(*args)
        self._batch = []

    def _end_batch(self, end: Callable, *args: Any) -> None:
        batch, self._batch = self._batch or [], None
        end(*args)
        with self._guard():
            for pending in batch:
                self._follow(pending)

    def _init_reducer(self, init: Callable, layer: Any) -> None:
        """Hooks run in the order of their making, so ours stand on both sides of the reducer's."""
        replicas = _Replicas(layer, layer.group)
        for name, parameter in _synchronised(layer):
            parameter._register_backward_hook(functools.partial(self._before_reducer, replicas, name, parameter))
        init(layer)
        for _, parameter in _synchronised(layer):
            parameter._register_backward_hook(lambda: self.around_library(has_run=True))
        self._replicas[id(layer._reducer)] = replicas

    def _before_backward(self, prepare: Callable, reducer: Any, *args: Any) -> None:
        prepare(reducer, *args)
        if (replicas := self._replicas.get(id(reducer))) and not replicas.key:
            replicas.key, replicas.own_gradients = self._key(f"{replicas.group.id}/gradients") or "-", {}
            for name, parameter in _synchronised(replicas.layer) if replicas.layer.find_unused_parameters else ():
                self._take_gradient(replicas, name, parameter)  # An unused one adds what it has from earlier passes.

    def _before_reducer(self, replicas: _Replicas, name: str, parameter: Any) -> None:
        self._take_gradient(replicas, name, parameter)
        self.around_library(has_run=False)

    def _take_gradient(self, replicas: _Replicas, name: str, parameter: Any) -> None:
        with self._guard():
            if replicas.key not in ("", "-"):
                own = _read_gradient(parameter)
                replicas.own_gradients[name] = np.zeros_like(_read(_whole(parameter))) if own is None else own

    def _backward(self, run: Callable, *args: Any, **kwargs: Any) -> Any:
        active = [replicas for replicas in self._replicas.values() if replicas.key]
        self._replicas, outer = {}, self._replicas  # A recomputed block runs a pass inside this one.
        try:
            result = run(*args, **kwargs)
        finally:
            self._replicas = outer
        with self._guard():
            for replicas in (replicas for replicas in active if replicas.own_gradients or replicas.key == "-"):
                self._emit_gradients(replicas)
        return result

    def _emit_gradients(self, replicas: _Replicas) -> None:
        group, key, replicas.key = replicas.group, replicas.key, ""
        for name, parameter in _synchronised(replicas.layer):
            if (own := replicas.own_gradients.pop(name, None)) is not None and not _is_sparse(parameter):
                mean = [gradient for gradient in [_read_gradient(parameter)] if gradient is not None]
                where, rank = replace(self._site() or Site(0), layer=name), group.ranks[group.rank]
                self._emit(
                    Exchange("all_reduce", rank, group.ranks, "avg", -1, [own], mean, key=f"{key}/{name}", site=where)
                )


def _group_of(process_group: Any) -> Any:
    groups = paddle.distributed.collective._get_group_map().values()
    return next(group for group in groups if group.process_group is process_group)


def _synchronised(layer: Any) -> list:
    return [
        (name, parameter)
        for name, parameter in layer._layers.named_parameters()
        if parameter.trainable and not getattr(parameter, "no_sync", False)
    ]


def _is_sparse(parameter: Any) -> bool:
    return parameter.grad is not None and parameter.grad.is_selected_rows()


def _read_gradient(parameter: Any) -> np.ndarray | None:
    return None if parameter.grad is None or _is_sparse(parameter) else _read(_whole(parameter.grad))


def _parts(name: str, given: dict, ranks: int, is_root: bool) -> tuple[list[Part], list[Part]]:
    """A call's inputs and outputs, with one part for each peer where it has several."""
    if "tensor" in given:
        return [_whole(given["tensor"])], [_whole(given["tensor"])]
    inputs = {"reduce_scatter": ranks, "alltoall": ranks, "scatter": ranks * is_root}.get(name, int("in" in given))
    outputs = {"all_gather": ranks, "alltoall": ranks, "gather": ranks * is_root}.get(name, int("out" in given))

    def split(side: str, count: int) -> list[Part]:
        if count and isinstance(given[side], (list, tuple)):
            return list(map(_whole, given[side]))
        if count == 1 and "num" in given:
            return [_split(given[side], [1] * given["num"])[given["id"]]]
        return _split(given[side], given.get(f"{side}_sizes") or [1] * count) if count else []

    return split("in", inputs), split("out", outputs)


def _whole(tensor: Any) -> Part:
    return tensor, 0, int(np.prod(tensor.shape))


def _split(tensor: Any, shares: Sequence[int]) -> list[Part]:
    ends = np.cumsum([0, *shares]) * _whole(tensor)[2] // max(sum(shares), 1)
    return [(tensor, int(start), int(stop)) for start, stop in zip(ends, ends[1:])]


def _read(part: Part) -> np.ndarray:
    """Both ends and the middle of a large part. No kernel is launched, and no more than that is copied."""
    tensor, start, stop = part
    if start == stop or not tensor.is_contiguous():
        return _ends(tensor.numpy().reshape(-1), start, stop)
    flat = type(tensor.get_tensor())()
    flat._share_data_with(tensor.get_tensor())
    flat._set_dims([_whole(tensor)[2]])
    return np.concatenate([np.array(flat._slice(begin, end)) for begin, end in _ranges(start, stop)])


def _ends(values: np.ndarray, start: int, stop: int) -> np.ndarray:
    return np.concatenate([values[begin:end] for begin, end in _ranges(start, stop)])


def _ranges(start: int, stop: int) -> list[tuple[int, int]]:
    if stop - start <= 3 * _MOST_ELEMENTS:
        return [(start, stop)]
    begins = start, (start + stop - _MOST_ELEMENTS) // 2, stop - _MOST_ELEMENTS
    return [(begin, begin + _MOST_ELEMENTS) for begin in begins]
