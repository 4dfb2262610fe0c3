"""Following a graph's control flow on the host, and handing each straight run of its ops to whatever computes them."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence

import paddle

from parity.worker import device

Values = dict  # by the id of each value in the graph: a tensor, a list of them, or None

INPUTS = ("pd_op.data", "pd_op.feed")
PARAMETER = "builtin.parameter"
# The attribute under which each gives out its operand.
_OUTPUTS = {
    "builtin.shadow_output": "output_name",
    "builtin.set_parameter": "parameter_name",
    "pd_op.fetch": "name",
    "cf.yield": "",
}


def _array_write(array: list, x: Any, i: Any) -> list:
    array[int(i.item()) : int(i.item()) + 1] = [x]
    return array


def _array_to_tensor(attrs: dict, array: list) -> Any:
    return (paddle.stack if attrs["use_stack"] else paddle.concat)(array, attrs["axis"])


def _shared(x: Any) -> Any:
    """A device with no kernel for it leaves the result on the CPU, where the ops that follow then run."""
    return x if "share_data" in device.kernels() or not x._is_initialized() else x.cpu()


def _pushed(stack: list, *values: Any) -> list:
    stack.append(values)
    return []


# Each takes its attributes and then its operands, and gives its results. These only group and ungroup tensors.
GROUPING: dict[str, Callable[..., Sequence]] = {
    "builtin.combine": lambda attrs, *values: [list(values)],
    "builtin.split": lambda attrs, values: values or (),
    "builtin.slice": lambda attrs, values: (values or ())[attrs["index"] :],
}
# These keep values for later, or choose among them.
_ON_THE_HOST: dict[str, Callable[..., Sequence]] = {
    "cf.stack_create": lambda attrs: [[]] * 3,  # one stack, its inlet and its outlet
    "cf.tuple_push": lambda attrs, *operands: _pushed(*operands),
    "cf.tuple_pop": lambda attrs, stack: stack.pop(),
    "cf.has_elements": lambda attrs, stack: [paddle.to_tensor([bool(stack)])],
    "pd_op.print": lambda attrs, x: [x],
    "pd_op.assert": lambda attrs, *_: [],
    "pd_op.share_data": lambda attrs, x: [_shared(x)],
    "pd_op.select_input": lambda attrs, which, *values: [values[int(which.item())]],
    "pd_op.create_array": lambda attrs: [[]],
    "pd_op.array_write": lambda attrs, *operands: [_array_write(*operands)],
    "pd_op.array_read": lambda attrs, array, i: [array[int(i.item())]],
    "pd_op.array_length": lambda attrs, array: [paddle.to_tensor([len(array)])],
    "pd_op.array_to_tensor": lambda attrs, array: [_array_to_tensor(attrs, array)],
}


class Walk:
    """One run of a graph.

    Args:
        source: Gives the tensor of an op that is an input or a parameter.
        compute: Takes some ops in order and the `values`, and enters their results there.
        to_device: Moves a result of a branch or a loop. Paddle takes those to be on the device, wherever made.
    """

    def __init__(
        self, source: Callable, compute: Callable[[Sequence, Values], None], to_device: Callable = lambda value: value
    ) -> None:
        self.values: Values = {}
        self._source, self._compute, self._to_device = source, compute, to_device

    def run(self, block: Any) -> list[tuple[str, Any]]:
        """Returns the block's outputs, each with its name."""
        straight: list = []
        outputs = []
        for op in block.ops:
            name = op.name()
            if name in _OUTPUTS:
                outputs += [(op.attrs().get(_OUTPUTS[name], ""), value) for value in op.operands_source()]
            elif name in (PARAMETER, *INPUTS):
                enter(op, [self._source(op)], self.values)
            elif op.num_regions() or name.rstrip("_") in _ON_THE_HOST:
                self._compute(straight, self.values)
                straight = []
                enter(op, self._on_the_host(op), self.values)
            else:
                straight.append(op)
        self._compute(straight, self.values)
        return [(name, self.values[value.id] if value.initialized() else None) for name, value in outputs]

    def _on_the_host(self, op: Any) -> Sequence:
        name, operands = op.name(), operands_of(op, self.values)
        if name == "pd_op.if":
            return self._yielded(op.as_if_op().true_block() if operands[0].item() else op.as_if_op().false_block())
        if name == "pd_op.while":
            body, (going, *results) = op.as_while_op().body(), operands
            while going.item():
                self.values.update(zip((value.id for value in body.args()), results))
                going, *results = self._yielded(body)
            return results
        if op.num_regions():  # a `PyLayer`, or a group of ops
            return self._yielded(next(iter(op.blocks())))
        return _ON_THE_HOST[name.rstrip("_")](op.attrs(), *operands)

    def _yielded(self, block: Any) -> list:
        return [self._to_device(value) for name, value in self.run(block) if not name]


def operands_of(op: Any, values: Values) -> list:
    return [values[value.id] if value.initialized() else None for value in op.operands_source()]


def enter(op: Any, results: Sequence, values: Values) -> None:
    values.update({value.id: None for value in op.results()})
    values.update(zip((value.id for value in op.results()), results))


def source_name(op: Any) -> str:
    """The name of an input or of a parameter."""
    return op.attrs()["parameter_name" if op.name() == PARAMETER else "name"]


def all_ops(block: Any) -> Iterator[Any]:
    """Those inside its branches and loops too."""
    for op in block.ops:
        yield op
        yield from (inner for nested in (op.blocks() if op.num_regions() else ()) for inner in all_ops(nested))
