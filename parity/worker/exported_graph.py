"""An exported graph, run by calling its ops one by one.

Paddle runs a whole graph in one call and one dtype. Op by op it can run in float64, take rounding noise, and be
recorded, as any other model can.
"""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Callable, Sequence

import numpy as np
import paddle
from paddle import _C_ops

from parity.errors import Unsupported
from parity.worker.programs import static_mode

_INPUTS = ("pd_op.data", "pd_op.feed")
_OUTPUTS = ("builtin.shadow_output", "pd_op.fetch", "cf.yield")
_FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16)


def _array_write(array: list, x: Any, i: Any) -> list:
    array[int(i.item()) : int(i.item()) + 1] = [x]
    return array


# The ops that exist only in graphs. Each takes its attributes and then its operands, and gives its one result.
_OF_GRAPHS: dict[str, Callable[..., Any]] = {
    "combine": lambda attrs, *values: list(values),
    "assign_out": lambda attrs, x, out: x,
    "share_data": lambda attrs, x: x,
    "select_input": lambda attrs, which, *values: values[int(which.item())],
    "create_array": lambda attrs: [],
    "array_write": lambda attrs, *operands: _array_write(*operands),
    "array_read": lambda attrs, array, i: array[int(i.item())],
    "array_length": lambda attrs, array: paddle.to_tensor([len(array)]),
    "array_to_tensor": lambda attrs, array: (paddle.stack if attrs["use_stack"] else paddle.concat)(
        array, attrs["axis"]
    ),
    "assign_value": lambda attrs, *_: paddle.to_tensor(
        np.reshape(attrs["values"], attrs["shape"]), _real(attrs["dtype"])
    ),
}


def load(file: str, weights_file: str | None) -> tuple[Any, dict[str, np.ndarray]]:
    """The program in a `.json` or a `.pdmodel`, in Paddle 3's IR, and its weights by name."""
    prefix, scope = os.path.splitext(file)[0], paddle.static.Scope()
    with static_mode(), paddle.static.scope_guard(scope):
        if file.endswith(".pdmodel"):
            with paddle.pir_utils.OldIrGuard():
                legacy = paddle.static.load_inference_model(prefix, paddle.static.Executor(paddle.CPUPlace()))[0]
                program = paddle.pir.translate_to_pir(legacy.desc)
        else:
            program = paddle.static.Program()
            paddle.base.core.deserialize_pir_program(file, program)
            if weights_file:
                program = paddle.static.load_inference_model(prefix, paddle.static.Executor(paddle.CPUPlace()))[0]
    names = [op.attrs()["parameter_name"] for op in program.global_block().ops if op.name() == "builtin.parameter"]
    if names and not weights_file:
        raise FileNotFoundError(f"the model has weights, and there is no {prefix}.pdiparams")
    return program, {name: np.array(scope.find_var(name).get_tensor()) for name in names}


def inputs_of(program: Any) -> list[tuple[str, list[int], str]]:
    """The name, shape and dtype of each of the graph's inputs. -1 is any size."""
    ops = sorted(
        (op for op in program.global_block().ops if op.name() in _INPUTS), key=lambda x: x.attrs().get("col", 0)
    )
    return [(op.attrs()["name"], list(op.result(0).shape), op.result(0).dtype.name.lower()) for op in ops]


def run(program: Any, inputs: Sequence, weight: Callable[[str], Any]) -> list:
    """Run the graph op by op. Floats that it creates have Paddle's default dtype."""
    named = dict(zip((name for name, _, _ in inputs_of(program)), inputs))
    return _run_block(program.global_block(), {}, named, weight)


def _run_block(block: Any, values: dict, inputs: dict, weight: Callable[[str], Any]) -> list:
    outputs = []
    for op in block.ops:
        name = op.name()
        operands: list = [values[each.id] if each.initialized() else None for each in op.operands_source()]
        if name in _OUTPUTS:
            outputs += operands
            continue
        if name == "builtin.parameter":
            results = [weight(op.attrs()["parameter_name"])]
        elif name in _INPUTS:
            results = [inputs[op.attrs()["name"]]]
        elif name in ("builtin.split", "builtin.slice"):
            results = list(operands[0] or ())[op.attrs().get("index", 0) :]
        elif name == "pd_op.if":
            branch = op.as_if_op().true_block() if operands[0].item() else op.as_if_op().false_block()
            results = _run_block(branch, values, inputs, weight)
        elif name == "pd_op.while":
            body, (going, *results) = op.as_while_op().body(), operands
            while going.item():
                values.update(zip((each.id for each in body.args()), results))
                going, *results = _run_block(body, values, inputs, weight)
        else:
            results = _call(op, operands)
        values.update({value.id: None for value in op.results()})
        values.update(zip((value.id for value in op.results()), results))
    return outputs


def _call(op: Any, operands: list) -> list:
    name = op.name().partition(".")[2].rstrip("_")
    if name in _OF_GRAPHS:
        return [_OF_GRAPHS[name](op.attrs(), *operands)]
    if name not in _signatures() or not hasattr(_C_ops, name):
        raise Unsupported(f"the model holds {op.name()}, which cannot be called on its own")
    given = {**op.attrs(), **dict(zip(op.get_input_names(), operands))}
    sources = dict(zip(op.get_input_names(), op.operands_source()))
    arguments = []
    for kind, parameter in _signatures()[name]:
        value = given[parameter]
        if "Tensor" not in kind and value is not None and parameter in sources:  # the graph made this a tensor
            value = _as_attribute(value, sources[parameter].get_defining_op(), kind)
        elif "Place" in kind:
            value = paddle.framework._current_expected_place()
        arguments.append(_real(value) if "DataType" in kind else value)
    if name in ("argmax", "argmin"):  # their bindings differ from the header, and from version to version
        x, axis, keepdim, flatten, dtype = arguments
        return [getattr(paddle, name)(x, None if flatten else axis, keepdim, dtype.name.lower())]
    result = getattr(_C_ops, name)(*arguments)
    results = list(result) if isinstance(result, tuple) else [result]
    if min(getattr(results[0], "shape", ()), default=0) < 0:  # Paddle goes on, and crashes later
        raise ValueError(f"{name} gives the shape {list(results[0].shape)}, so its input is too small")
    return results


def _as_attribute(value: Any, maker: Any, kind: str) -> Any:
    if maker is not None and maker.name() == "pd_op.full_int_array":
        return maker.attrs()["value"]
    numbers = [each.item() for each in value] if isinstance(value, list) else value.numpy().ravel().tolist()
    return numbers if "IntArray" in kind or "vector" in kind else numbers[0]


def _real(dtype: Any) -> Any:
    return getattr(paddle, paddle.get_default_dtype()) if dtype in _FLOATS else dtype


@functools.lru_cache(maxsize=None)
def _signatures() -> dict[str, list[tuple[str, str]]]:
    """Each op's parameters in order, with their C++ types. A graph has the names; only this header has the order."""
    with open(os.path.join(paddle.sysconfig.get_include(), "paddle/phi/api/include/api.h")) as header:
        declarations = re.findall(r"^PADDLE_API .*? (\w+)\((.*)\);$", header.read(), re.MULTILINE)
    signatures = {}
    for name, text in declarations:
        # Since 3.2 the last parameter points to where the result may go. Its name differs from version to version.
        bare = re.sub(r'\{[^}]*\}|"[^"]*"|, paddle::optional<(std::tuple<)?(paddle::)?Tensor\*.*', "", text)
        signatures[name] = [
            re.findall(r"(.*) (\w+)$", each.partition("=")[0].strip())[0] for each in bare.split(",") if each
        ]
    return signatures
