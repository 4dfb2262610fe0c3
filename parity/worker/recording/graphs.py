"""Observations of the ops inside a graph, from a second run of it on the inputs that it really got."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Callable, Collection, Mapping, Sequence

import numpy as np
import paddle

from parity.errors import Unsupported
from parity.families import RANDOM
from parity.protocol.devices import Launch
from parity.protocol.ops import Slot
from parity.protocol.recording import RECORDABLE, Site
from parity.worker import device
from parity.worker.graphs.calls import as_call, named_arguments, parameters_of, short_name
from parity.worker.graphs.pieces import as_tensor, in_place, run_in_pieces
from parity.worker.graphs.walk import Walk, all_ops, source_name
from parity.worker.ops.tensors import dtype_name, flattened
from parity.worker.placement import is_plumbing
from parity.worker.recording.call import Call, is_readable, read
from parity.worker.recording.gradients import Pending
from parity.worker.recording.launches import launch_at
from parity.worker.recording.recorder import Recorder, reason_of
from parity.worker.recording.sites import site_in_graph

_GRAD = "_grad"
# A second run of these would be noticed: by another rank, by a file, or by the user's own code.
_ACTS_OUTSIDE = re.compile(r"pd_op\.(?!print|share_data|shadow|feed|fetch|memcpy|send_u)(.*)")
_LEAST_LIKENESS, _BY_SHAPE = 0.75, 0.9
_NO_FORWARD = "in a graph, the forward op of its gradient was not found"


@dataclass
class _Forward:
    """An op whose gradient may follow. Each mapping is by the name of an argument or of a result."""

    op: Any
    arguments: dict[str, Any]  # with names in place of the tensors
    inputs: dict[str, list[int]]  # their indices in the call
    results: dict[str, list[tuple[int, list]]]  # their positions in the call, and their shapes
    pending: Pending

    def likeness(self, given: Mapping[str, Any], for_shape: Collection[str]) -> float:
        """The share of a gradient op's tensors that are this op's own, under the same names. 0 if it cannot be its.

        It need not be 1. Paddle may have merged two equal constants in only one of the graphs, or have written over a
        tensor that the gradient needs only `for_shape`.
        """
        same = {name: self.arguments[name] == _named(given[name]) for name in self.arguments.keys() & given.keys()}
        tensors = [name for name in same if any(isinstance(part, paddle.Tensor) for part in flattened(given[name]))]
        upstreams = (
            pair for name, own in self.results.items() for pair in zip(own, flattened(given.get(name + _GRAD)))
        )
        fits = all(shape == upstream.shape for (_, shape), upstream in upstreams if is_readable(upstream))
        if not (fits and all(is_same for name, is_same in same.items() if name not in tensors)):
            return 0
        alike = {name for name in tensors if name in for_shape and self._shapes(name) == _shapes(given[name])}
        return float(np.mean([same[name] or _BY_SHAPE * (name in alike) for name in tensors] or [1]))

    def _shapes(self, name: str) -> list:
        return [list(self.pending.shapes[index]) for index in self.inputs.get(name, ())]


class GraphRun:
    """The second run of one graph, and of its backward graph if it has one.

    Raises `Unsupported` if they must not run twice. `site` is that of the graph's own call.
    """

    def __init__(self, recorder: Recorder, programs: Sequence, place: Any, site: Site) -> None:
        self._recorder, self._place, self._site = recorder, place, site
        self._names = {op.name() for program in programs for op in all_ops(program.global_block())}
        self._forwards: dict[str, list[_Forward]] = defaultdict(list)
        self.dtypes: set[str] = set()  # in which its kernels have computed
        self.draws_in_order = _draws_in_order(programs[0])
        self.has_stacks = "cf.tuple_pop" in self._names  # which a run of the backward graph uses up
        for name in sorted(self._names):
            if (match := _ACTS_OUTSIDE.fullmatch(name)) and not RECORDABLE.fullmatch(match[1]):
                raise Unsupported(f"it holds {name}, which must not run twice")
            if name.startswith(("onednn_op.", "cinn_")):
                raise Unsupported(f"it holds {name}, whose values cannot be read")

    def run(self, program: Any, given: Callable[[str], Any], is_observed: bool) -> dict[str, Any]:
        """`given` finds an input or a parameter by its name. Returns those and the outputs, as they end up."""
        block, sources = program.global_block(), {}

        def source(op: Any) -> Any:
            sources[source_name(op)] = op.result(0)
            return given(source_name(op))

        observe = self._observe if is_observed else lambda *_: None
        compute = functools.partial(run_in_pieces, place=self._place, observe=observe)
        walk = Walk(source, compute, functools.partial(on_device, place=self._place))
        walk.values.update({value.id: given(name) for name, value in block.kwargs().items()})
        outputs = walk.run(block)
        return {**{name: walk.values[value.id] for name, value in sources.items()}, **dict(outputs)}

    def _observe(self, op: Any, operands: list, results: list) -> None:
        launches = [self._recorder.launches.unlogged(launch) for launch in _launches(op, operands, results)]
        self.dtypes.update(launch.dtype for launch in launches)
        try:
            if launches and op.name().startswith("custom_op."):
                self._recorder.launches.skip_custom(launches, "it is inside a graph")
            elif launches:
                observe = self._observe_gradient if short_name(op).endswith(_GRAD) else self._observe_forward
                observe(op, operands, results, launches)
        except Exception as error:
            self._recorder.launches.skip(launches, reason_of(error))

    def _observe_forward(self, op: Any, operands: list, results: list, launches: list[Launch]) -> None:
        written = {operand: result for result, operand in in_place(op).items()}
        aliases = [_mapped(_alias, operand) if i in written else operand for i, operand in enumerate(operands)]
        name, args = as_call(op, aliases)
        call = Call(name, tuple(args), {})
        for operand, result in written.items() if name.endswith("_") else ():  # as an eager call would leave them
            for alias, tensor in zip(flattened(aliases[operand]), flattened(results[result])):
                alias.get_tensor()._share_data_nocheck_with(tensor.get_tensor())
        shown = [result for result, is_hidden in zip(results, op.get_output_intermediate_status()) if not is_hidden]
        has_gradient = f"pd_op.{short_name(op)}{_GRAD}" in self._names
        site = site_in_graph(op, self._site)
        whole, followed = self._recorder.observe(
            call, shown[0] if len(shown) == 1 else tuple(shown), launches, site, _is_float if has_gradient else None
        )
        if followed:
            parameters = [parameter for _, parameter in parameters_of(op)]
            slots = {name: _indices(argument) for name, argument in zip(parameters, call.arguments[0])}
            given, made = named_arguments(op, operands), dict(zip(op.get_output_names(), results))
            positions = {tensor.name: (position, tensor.shape) for position, (tensor, _) in followed.items()}
            self._forwards[short_name(op)].append(
                _Forward(
                    op,
                    {
                        name: _named(value)
                        for name, value in {**{parameter: given[parameter] for parameter in parameters}, **made}.items()
                    },
                    slots,
                    {
                        name: [positions[value.name] for value in flattened(own) if value.name in positions]
                        for name, own in made.items()
                    },
                    Pending.for_call(
                        whole, followed, [i for i, tensor in enumerate(call.tensors) if _is_float(tensor)]
                    ),
                )
            )

    def _observe_gradient(self, op: Any, operands: list, results: list, launches: list[Launch]) -> None:
        candidates = self._forwards[short_name(op)[: -len(_GRAD)]]
        given = named_arguments(op, operands, like=candidates[0].op) if candidates else {}
        sources = zip(op.get_input_names(), op.operands_source())
        for_shape = [name for name, value in sources if value.initialized() and op.is_no_need_buffer(value)]
        forward = max(candidates[::-1], key=lambda forward: forward.likeness(given, for_shape), default=None)
        if forward is None or forward.likeness(given, for_shape) <= _LEAST_LIKENESS:
            raise Unsupported(_NO_FORWARD)
        upstreams = {
            position: read(upstream)
            for name, own in forward.results.items()
            for (position, _), upstream in zip(own, flattened(given.get(name + _GRAD)))
            if is_readable(upstream)
        }
        shares = {
            index: share
            for name, made in zip(op.get_output_names(), results)
            for index, share in zip(forward.inputs[name[: -len(_GRAD)]], flattened(made))
            if is_readable(share)
        }
        self._recorder.gradients.observe_node(forward.pending, upstreams, shares, launches)


def on_device(tensor: Any, place: Any) -> Any:
    """A tensor as a graph takes it: packed, and on the graph's device. One that is ours already keeps its name."""
    tensor = paddle.to_tensor(tensor, place=place) if isinstance(tensor, np.ndarray) else tensor
    if not isinstance(tensor, paddle.Tensor) or not tensor._is_initialized():
        return tensor
    moved = tensor if tensor.is_contiguous() and tensor.place._equals(place) else tensor._copy_to(place, True)
    return as_tensor(moved.get_tensor(), tensor.name if tensor.name.startswith("parity_") else "")


def _draws_in_order(program: Any) -> bool:
    """Whether each op that draws needs the one before. Paddle runs others in any order, so they swap their numbers."""
    count = 0
    after: dict[int, int] = {}  # the number of the last draw on which each value depends
    for op in all_ops(program.global_block()):
        last = max((after.get(value.id, 0) for value in op.operands_source() if value.initialized()), default=0)
        if (RANDOM.search(op.name()) or "dropout" in op.name()) and not op.attrs().get("is_test"):
            if last < count:
                return False
            last = count = count + 1
        after.update({value.id: last for value in op.results()})
    return True


def _launches(op: Any, operands: list, results: list) -> list[Launch]:
    """In a graph, the result of a kernel that fell back stays on the CPU. So here its place does prove where it ran."""
    made = [tensor for tensor in flattened(results) if tensor._is_initialized()]
    is_attribute = short_name(op) == "full" and op.attrs()["place"].is_cpu_place()
    if not made or is_attribute or is_plumbing(short_name(op)):
        return []
    attributes = {name for kind, name in parameters_of(op) if "Tensor" not in kind}
    attributes |= set(op.get_input_names() if op.has_attr("place") else ())  # it makes a tensor from numbers
    tensors = flattened([operand for name, operand in zip(op.get_input_names(), operands) if name not in attributes])
    readable = [*filter(is_readable, tensors), *made]
    dtype = dtype_name(next(filter(_is_float, readable[: None if short_name(op) != "cast" else 1]), readable[0]))
    launch = launch_at(short_name(op), dtype, made[0].place)
    was_copied_back = 0 in in_place(op) and dtype not in device.kernels().get(launch.kernel, ())
    return [replace(launch, on_device=False) if was_copied_back else launch]


def _is_float(tensor: Any) -> bool:
    return is_readable(tensor) and tensor.is_floating_point()


def _alias(tensor: Any) -> Any:
    return as_tensor(tensor.get_tensor())


def _mapped(function: Callable, value: Any) -> Any:
    return list(map(function, value)) if isinstance(value, list) else function(value)


def _named(value: Any) -> Any:
    return _mapped(lambda part: part.name if isinstance(part, paddle.Tensor) else repr(part), value)


def _shapes(value: Any) -> list:
    return [list(tensor.shape) for tensor in flattened(value)]


def _indices(argument: Any) -> list[int]:
    return [slot.index for slot in flattened(argument) if isinstance(slot, Slot)]
