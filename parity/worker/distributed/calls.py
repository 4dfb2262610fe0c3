"""One rank's part in one call of `paddle.distributed`."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
from dataclasses import replace
from typing import Any, Callable

import numpy as np
import paddle
from paddle import distributed
from paddle.base import core

from parity.errors import Unsupported
from parity.protocol.collectives import CollectiveCall, Exchange, entry_of_call
from parity.protocol.ops import POISON
from parity.worker import device
from parity.worker.distributed.launch import of_all_hosts, refusals
from parity.worker.missing import exported
from parity.worker.ops.tensors import has_changed
from parity.worker.runtime import delivery, streams
from parity.worker.runtime.probing import calling, place_of

_MARGIN = 3  # elements on each side of a view; an odd number, so that it is not aligned
_IN_PAIRS = ("two-at-once", "two-groups")
_LATE_SECONDS = 0.05  # for which the last rank stays away


def run(call: CollectiveCall, to_all_hosts: bool) -> list[Exchange | None]:
    """This rank's exchange, or None if it is outside the group. Or else those of all ranks, for several hosts."""
    if call.layout == "strided" and paddle.__version__.startswith("2."):
        raise Unsupported("Paddle 2 hands a strided tensor to any library as if it were packed")
    is_paired = call.manner == "two-groups"
    group = _group(tuple(call.group), "first" * is_paired) if call.in_subgroup or is_paired else None
    with refusals(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        own = _Part(call, group).exchange() if distributed.get_rank() in call.group else None
    return of_all_hosts(own) if to_all_hosts else [own]


@functools.lru_cache(maxsize=None)
def _group(ranks: tuple[int, ...], purpose: str) -> Any:
    return distributed.new_group(list(ranks))


class _Part:
    def __init__(self, call: CollectiveCall, group: Any) -> None:
        self.call, self.group, self.rank = call, group, distributed.get_rank()
        self._buffers: list[tuple[Any, np.ndarray, Any]] = []  # each with its first contents, and the view's index
        self._is_async, self._input_buffers = call.manner in ("async", *_IN_PAIRS), 0
        self._has_wrong_follower = False

    def exchange(self) -> Exchange:
        call = self.call
        if call.name == "barrier" or call.form == "object":
            with calling(self._entry):
                results = self._at_barrier() if call.name == "barrier" else self._of_objects()
        else:
            results = self._of_tensors()
        return Exchange(call.name, self.rank, call.group, call.op, call.root, [], results, call.peers, self._damage())

    @property
    def _entry(self) -> str:
        """The root of a `gather` only receives, and that of a `scatter` only sends."""
        is_root = self.rank == self.call.root
        return entry_of_call(self.call.name, is_sender=is_root != (self.call.name == "gather"))

    def _at_barrier(self) -> list[np.ndarray]:
        """Paddle's store counts the ranks that have arrived."""
        store, key = core.create_or_get_global_tcp_store(), f"parity/barrier/{self.call.group}/{self.call.in_subgroup}"
        time.sleep(_LATE_SECONDS * (self.rank == self.call.group[-1]))
        before = (store.add(key, 1) - 1) // len(self.call.group) * len(self.call.group)
        distributed.barrier(self.group)
        return [np.array([store.add(key, 0) - before], np.int64)]

    def _of_objects(self) -> list[np.ndarray]:
        call, objects = self.call, [array.tolist() for array in self.call.inputs]
        received: list = [None] * len(call.output_shapes)
        if call.name == "all_gather":
            distributed.all_gather_object(received := [], objects[0])
        elif call.name == "broadcast":
            distributed.broadcast_object_list(received := objects, call.root)
        elif call.name == "scatter":
            distributed.scatter_object_list(received, objects, call.root)
        else:
            if received:
                exported(distributed, "recv_object_list")(received, call.peers[-1])
            if objects:
                exported(distributed, "send_object_list")(objects, call.peers[0])
        return [np.array(values, call.dtype) for values in received]

    def _of_tensors(self) -> list[np.ndarray]:
        call, on_device = self.call, device.current().type != "cpu"
        if is_late := on_device and call.manner in ("late", "side-stream", *_IN_PAIRS):
            delivery.telling_size()  # It is measured in the usual stream.
        side = streams.side_stream() if call.manner == "side-stream" and on_device else None
        with paddle.device.stream_guard(side) if side else contextlib.nullcontext():
            parts = [self, *self._followers()]
            for part in parts:
                part._make_tensors()
            # The outputs too are still to be written, so a call that does not wait its turn loses its result.
            pending = [*self.inputs, *(() if call.is_in_place else self.outputs)] if is_late else []
            arrays = [tensor.numpy() for tensor in pending]
            _kept = streams.deliver_late(pending, arrays, delivery.hold_up) if is_late else None
            if call.manner == "two-groups":  # The other ranks then have both calls in flight.
                time.sleep(_LATE_SECONDS * (self.rank == call.group[-1]))
            with calling(self._entry):
                for tasks in [getattr(part, call.name)() for part in parts]:
                    for task in tasks if isinstance(tasks, list) else [tasks] if self._is_async else ():
                        task.wait()
                results = [tensor.numpy() for tensor in self.outputs]
                self._has_wrong_follower = any(part._is_not_zero() for part in parts[1:])
                if on_device:
                    streams.settle()
        if any(str(tensor.place) != str(place_of()) for tensor in self.outputs if tensor.size):
            raise Unsupported("its results are not on the device")
        if call.form == "tensor" and results and not call.is_in_place:
            results = np.split(results[0], np.cumsum([shape[0] for shape in call.output_shapes])[:-1])
        return results

    def _followers(self) -> list[_Part]:
        """The same call on zeros, which is made before this one has been waited for; perhaps in a second group."""
        if self.call.manner not in _IN_PAIRS:
            return []
        on_zeros, group = replace(self.call, inputs=list(map(np.zeros_like, self.call.inputs))), self.group
        if self.call.manner == "two-groups":
            # Both groups make the same calls, so a library cannot tell their messages apart by counting.
            group = _group(tuple(self.call.group), "second")
            for connecting in (self.group, group):  # A group's first call waits to connect.
                _Part(replace(on_zeros, manner="sync"), connecting)._of_tensors()
        return [_Part(on_zeros, group)]

    def _is_not_zero(self) -> bool:
        is_defined = self.call.name != "reduce" or self.rank == self.call.root
        return is_defined and any(tensor.numpy().any() for tensor in self.outputs)

    def _make_tensors(self) -> None:
        call, joined = self.call, self.call.form == "tensor"
        blanks = [_poison(shape, call.dtype) for shape in call.output_shapes]
        if call.layout == "in-place":
            is_gathered, at, length = call.name == "all_gather", call.group.index(self.rank), len(blanks[0])
            parts = [*blanks[:at], *call.inputs, *blanks[at + 1 :]] if is_gathered else call.inputs
            whole = paddle.to_tensor(np.concatenate(parts))
            own = whole._slice(at * length, (at + 1) * length)
            self.inputs, self.outputs = ([own], [whole]) if is_gathered else ([whole], [own])
            return
        self.inputs = self._tensors(call.inputs, joined)
        self._input_buffers = len(self._buffers)
        self.outputs = self.inputs if call.is_in_place else self._tensors(blanks, joined)

    def _tensors(self, arrays: list[np.ndarray], joined: bool) -> list:
        return [self._tensor(array) for array in ([np.concatenate(arrays)] if joined and len(arrays) > 1 else arrays)]

    def _tensor(self, array: np.ndarray) -> Any:
        """Most are the start of a longer buffer, whose rest shows an overrun."""
        if not array.size or not array.ndim or self.call.layout == "whole":
            return paddle.to_tensor(array)
        start, step = _MARGIN * (self.call.layout == "offset"), 1 + (self.call.layout == "strided")
        index = slice(start, start + step * len(array), step)
        contents = _poison([index.stop + _MARGIN, *array.shape[1:]], array.dtype)
        contents[index] = array
        buffer = paddle.to_tensor(contents)
        self._buffers.append((buffer, contents, index))
        return buffer[index] if step > 1 else buffer._slice(index.start, index.stop)

    def _damage(self) -> str:
        """How the call has written where it should not have."""
        if self._has_wrong_follower:
            return "a call on zeros that was in flight with it did not give zeros"
        for number, (buffer, before, index) in enumerate(self._buffers):
            after = buffer.numpy()
            is_input = number < self._input_buffers and not self.call.is_in_place
            if is_input and has_changed(after[index], before[index]):
                return "the call changed its input"
            after[index] = before[index]
            if after.tobytes() != before.tobytes():
                return "it wrote outside its tensor"
        return ""

    def _api(self, name: str) -> Callable:
        """Outside `distributed.stream`, Paddle makes a sum of an average, or raises."""
        if self.call.manner == "calc-stream" or self.call.op == "avg":
            in_turn = self.call.manner == "calc-stream"
            return functools.partial(getattr(distributed.stream, name), group=self.group, use_calc_stream=in_turn)
        return functools.partial(getattr(distributed, name), group=self.group, sync_op=not self._is_async)

    @property
    def _op(self) -> Any:
        return getattr(distributed.ReduceOp, self.call.op.upper())

    def _as_given(self, tensors: list) -> Any:
        return tensors[0] if self.call.form == "tensor" and tensors else tensors

    def all_reduce(self) -> Any:
        return self._api("all_reduce")(self.inputs[0], op=self._op)

    def reduce(self) -> Any:
        return self._api("reduce")(self.inputs[0], dst=self.call.root, op=self._op)

    def broadcast(self) -> Any:
        return self._api("broadcast")(self.inputs[0], src=self.call.root)

    def all_gather(self) -> Any:
        return self._api("all_gather")(self._as_given(self.outputs), self.inputs[0])

    def gather(self) -> Any:
        return self._api("gather")(self.inputs[0], self.outputs or None, dst=self.call.root)

    def scatter(self) -> Any:
        return self._api("scatter")(self.outputs[0], self.inputs or None, src=self.call.root)

    def reduce_scatter(self) -> Any:
        return self._api("reduce_scatter")(self.outputs[0], self._as_given(self.inputs), op=self._op)

    def alltoall(self) -> Any:
        lists = [self._as_given(self.outputs), self._as_given(self.inputs)]
        if paddle.__version__.startswith("2.") and self.call.form == "tensor":
            lists.reverse()  # Its Python hands the two tensors to its C++ the wrong way round.
        return self._api("alltoall")(*lists[:: _argument_order(self.call.manner)])

    def alltoall_single(self) -> Any:
        splits = [len(array) for array in self.call.inputs], [shape[0] for shape in self.call.output_shapes]
        sizes = dict(zip(("in_split_sizes", "out_split_sizes"), splits)) if self.call.sized else {}
        tensors = [self.outputs[0], self.inputs[0]]
        return self._api("alltoall_single")(*tensors[:: _argument_order(self.call.manner)], **sizes)

    def send(self) -> Any:
        """Several messages to one peer arrive in order."""
        tasks = []
        for name, tensor, peer in self._messages():
            with calling(f"xccl_{name}"):
                tasks.append(self._api(name)(tensor, peer))
        return tasks if self._is_async else []

    def batch_isend_irecv(self) -> Any:
        """A plug-in's calls are not grouped, so the ring would wait for ever unless one rank sent first."""
        messages = self._messages()[:: -1 if self.rank == self.call.group[0] else 1]
        ops = [distributed.P2POp(getattr(distributed, f"i{name}"), *rest, self.group) for name, *rest in messages]
        return list(distributed.batch_isend_irecv(ops))

    def _messages(self) -> list[tuple[str, Any, int]]:
        """What it receives, and then what it sends."""
        sent = [("send", *pair) for pair in zip(self.inputs, self.call.peers)]
        return [*(("recv", *pair) for pair in zip(self.outputs, self.call.peers[len(sent) :])), *sent]


def _argument_order(manner: str) -> int:
    """Paddle 2 has the input first, except under `stream`."""
    return -1 if paddle.__version__.startswith("2.") and manner != "calc-stream" else 1


def _poison(shape: Any, dtype: Any) -> np.ndarray:
    dtype = np.dtype("uint16" if dtype == "bfloat16" else dtype)
    filler = True if dtype.kind == "b" else np.full(dtype.itemsize, POISON, np.uint8).view(dtype)[0]
    return np.full(shape, filler, dtype)
