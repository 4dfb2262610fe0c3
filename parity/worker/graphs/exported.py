"""An exported graph, run by calling its ops one by one.

Paddle runs a whole graph in one call and one dtype. Op by op it can run in float64, take rounding noise, and be
recorded, as any other model can.
"""

from __future__ import annotations

import itertools
import os
from typing import Any, Callable, Sequence

import numpy as np
import paddle
from paddle import _C_ops

from parity.errors import Unsupported
from parity.worker.graphs.calls import as_call, runs_eagerly, short_name
from parity.worker.graphs.walk import GROUPING, INPUTS, PARAMETER, Values, Walk, enter, operands_of, source_name
from parity.worker.programs import static_mode

_FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16)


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
    names = [source_name(op) for op in program.global_block().ops if op.name() == PARAMETER]
    if names and not weights_file:
        raise FileNotFoundError(f"the model has weights, and there is no {prefix}.pdiparams")
    return program, {name: np.array(scope.find_var(name).get_tensor()) for name in names}


def inputs_of(program: Any) -> list[tuple[str, list[int], str]]:
    """The name, shape and dtype of each of the graph's inputs. -1 is any size."""
    ops = sorted(
        (op for op in program.global_block().ops if op.name() in INPUTS), key=lambda x: x.attrs().get("col", 0)
    )
    return [(op.attrs()["name"], list(op.result(0).shape), op.result(0).dtype.name.lower()) for op in ops]


def computing_ops(program: Any) -> list:
    """Those that give a tensor, and need one."""
    ops = (op for op in program.global_block().ops if op.name().startswith("pd_op.") and op.name() != "pd_op.fetch")
    return [op for op in ops if op.num_operands() and op.num_results() and op.result(0).is_dense_tensor_type()]


def save_beginning(program: Any, last: int, file: str) -> None:
    """Save the graph with the result of one of its `computing_ops` as its only output."""
    block, end = (shorter := program.clone()).global_block(), computing_ops(shorter)[last]
    later = itertools.takewhile(lambda op: op.id() != end.id(), block.ops[::-1])
    for op in [op for op in later if op.name() not in (PARAMETER, *INPUTS)]:
        block.remove_op(op)
    with static_mode(), paddle.static.program_guard(shorter):
        paddle._pir_ops.fetch(end.result(0), "fetch_name_0", 0).persistable = True
    paddle.base.core.serialize_pir_program(shorter, file)


def run(program: Any, inputs: Sequence, weight: Callable[[str], Any]) -> list:
    """Run the graph op by op. Floats that it creates have Paddle's default dtype."""
    named = dict(zip((name for name, _, _ in inputs_of(program)), inputs))

    def source(op: Any) -> Any:
        return weight(source_name(op)) if op.name() == PARAMETER else named[source_name(op)]

    return [output for _, output in Walk(source, _call_each).run(program.global_block())]


def _call_each(ops: Sequence, values: Values) -> None:
    for op in ops:
        enter(op, _call(op, operands_of(op, values)), values)


def _call(op: Any, operands: list) -> Sequence:
    attrs = op.attrs()
    if op.name() in GROUPING:
        return GROUPING[op.name()](attrs, *operands)
    if short_name(op) == "assign_value":
        return [paddle.to_tensor(np.reshape(attrs["values"], attrs["shape"]), _real(attrs["dtype"]))]
    name, arguments = as_call(op, operands)
    if not runs_eagerly(name):
        raise Unsupported(f"the model holds {op.name()}, which cannot be called on its own")
    arguments = list(map(_real, arguments))
    if name in ("argmax", "argmin"):  # their bindings differ from the header, and from version to version
        x, axis, keepdim, flatten, dtype = arguments
        return [getattr(paddle, name)(x, None if flatten else axis, keepdim, dtype.name.lower())]
    result = getattr(_C_ops, name)(*arguments)
    results = list(result) if isinstance(result, tuple) else [result]
    if min(getattr(results[0], "shape", ()), default=0) < 0:  # Paddle goes on, and crashes later
        raise ValueError(f"{name} gives the shape {list(results[0].shape)}, so its input is too small")
    return results


def _real(argument: Any) -> Any:
    is_float = isinstance(argument, type(paddle.float32)) and argument in _FLOATS
    return getattr(paddle, paddle.get_default_dtype()) if is_float else argument
