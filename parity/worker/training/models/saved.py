"""A model that `paddle.jit.save` wrote, as a Layer that calls its ops one by one.

`paddle.jit.load` runs the whole graph in one call and one dtype. Op by op it can run in float64, take rounding noise,
and be replayed, as any other model can.
"""

from __future__ import annotations

import functools
import os
import re
from typing import Any

import paddle
from paddle import _C_ops

from parity.errors import Unsupported, UsageError

_CONSTANTS = ("pd_op.full", "pd_op.full_int_array")
_OUTPUTS = ("builtin.shadow_output", "pd_op.fetch")


class SavedModel(paddle.nn.Layer):
    def __init__(self, path: str) -> None:
        super().__init__()
        prefix = re.sub(r"\.(json|pdmodel|pdiparams)$", "", path)
        if not os.path.isfile(prefix + ".json"):
            if os.path.isfile(prefix + ".pdmodel"):
                raise UsageError(f"{prefix}.pdmodel is in Paddle 2's format; save the model again with Paddle 3")
            raise UsageError(f"{path} is neither FILE.py:NAME nor a saved model: there is no {prefix}.json")
        loaded = paddle.jit.load(prefix)
        self._program = loaded.program()
        self._held = {}
        for saved in loaded.state_dict().values():
            value, name = saved.numpy(), saved.name.replace(".", "_")
            if value.dtype.kind == "f" and not saved.stop_gradient:
                start = paddle.nn.initializer.Assign(value)
                self.add_parameter(name, self.create_parameter(value.shape, default_initializer=start))
            else:
                self.register_buffer(name, paddle.to_tensor(value))
            self._held[saved.name] = name
        ops = self._program.global_block().ops
        inputs = [op.attrs() for op in ops if op.name() == "pd_op.data"]
        self.specs = [(list(each["shape"]), each["dtype"].name.lower()) for each in inputs]

    @paddle.jit.not_to_static
    def forward(self, *inputs: Any) -> list:
        values: dict = {}
        waiting, outputs = list(inputs), []
        real = next((each.dtype for each in (*inputs, *self.parameters()) if each.is_floating_point()), None)
        for op in self._program.global_block().ops:
            operands = [values[each.id] if each.initialized() else None for each in op.operands_source()]
            if op.name() in _OUTPUTS:
                outputs += operands
                continue
            if op.name() == "builtin.parameter":
                results = [getattr(self, self._held[op.attrs()["parameter_name"]])]
            elif op.name() == "pd_op.data":
                results = [waiting.pop(0)]
            elif op.name() == "builtin.combine":
                results = [operands]
            elif op.name() == "builtin.split":
                results = list(operands[0] or ())
            else:
                results = _call(op, operands, real)
            values.update((value.id, result) for value, result in zip(op.results(), results))
        return outputs


def _call(op: Any, operands: list, real: Any) -> list:
    name = op.name().partition(".")[2].rstrip("_")
    if name not in _signatures():
        raise Unsupported(f"the saved model holds {op.name()}, which cannot be called on its own")
    given = {**op.attrs(), **dict(zip(op.get_input_names(), operands))}
    sources = dict(zip(op.get_input_names(), op.operands_source()))
    arguments = []
    for kind, parameter in _signatures()[name]:
        value = given[parameter]
        maker = sources[parameter].get_defining_op() if value is not None and parameter in sources else None
        if "Tensor" not in kind and maker and maker.name() in _CONSTANTS:  # an attribute, which the graph made a tensor
            value = maker.attrs()["value"]
        elif "Place" in kind:
            value = paddle.framework._current_expected_place()
        elif "DataType" in kind and value == paddle.float32:
            value = real or value
        arguments.append(value)
    result = getattr(_C_ops, name)(*arguments)
    return list(result) if isinstance(result, tuple) else [result]


@functools.lru_cache(maxsize=None)
def _signatures() -> dict[str, list[tuple[str, str]]]:
    """Each op's parameters in order, with their C++ types. A graph has the names; only this header has the order."""
    with open(os.path.join(paddle.sysconfig.get_include(), "paddle/phi/api/include/api.h")) as header:
        declarations = re.findall(r"^PADDLE_API .*? (\w+)\((.*)\);$", header.read(), re.MULTILINE)
    found = {}
    for name, text in declarations:
        bare = re.sub(r'\{[^}]*\}|"[^"]*"|, paddle::optional<[^=]*> predefined_out.*', "", text)
        found[name] = [
            re.findall(r"(.*) (\w+)$", each.partition("=")[0].strip())[0] for each in bare.split(",") if each
        ]
    return found
