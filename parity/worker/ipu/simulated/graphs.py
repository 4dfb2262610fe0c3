"""Taking a legacy-IR training program apart, as Paddle's IPU passes do: a forward graph, and an optimizer."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.base import core

_ROLE = core.op_proto_and_checker_maker.OpRole
_FORWARD, _LOSS, _OPTIMIZE = int(_ROLE.Forward), int(_ROLE.Loss), int(_ROLE.Optimize)
_CAST_SUFFIXES = (".cast_fp16", ".cast_fp32")
_OPTIMIZERS = ("sgd", "momentum", "adam", "adamw", "adamax", "lamb", "adadelta", "adagrad", "rmsprop")
_REFUSED_ATTRIBUTES = {"use_nesterov": "nesterov", "multi_precision": "multi_precision", "lazy_mode": "lazy_mode"}
_REFUSED_OPS = {"sign": "L1Decay regularizer", "clip": "ClipGradByValue", "clip_by_norm": "ClipGradByNorm"}


def forward_graph(program: Any) -> Any:
    """The program without its backward and optimizer ops; PopART derives its own."""
    return _keep(program, lambda op: op.attr("op_role") in (_FORWARD, _LOSS))


def loss_name(program: Any) -> str:
    """What is minimized: the output of the op that `minimize` marked, or else of `identity_loss`."""
    ops = program.global_block().ops
    marked = [op for op in ops if op.attr("op_role") == _LOSS] or [op for op in ops if op.type == "identity_loss"]
    if len(marked) != 1 or len(marked[0].output_arg_names) != 1:
        raise ValueError("Can only support one loss name")
    return marked[0].output_arg_names[0]


def update_graph(program: Any) -> Any:
    """The optimizer's ops alone, in float32 whatever the model was cast to, as PopART's accumulators are."""
    update = _keep(program, lambda op: op.attr("op_role") == _OPTIMIZE and not _is_inserted_cast(op))
    block = update.global_block()
    for op in block.ops:
        _check_optimizer_op(op)
        for name in op.input_arg_names:
            if name.endswith(_CAST_SUFFIXES):
                op._rename_input(name, name.rsplit(".", 1)[0])
    for variable in block.vars.values():
        if variable.dtype == paddle.float16:
            variable.desc.set_dtype(paddle.float32)
    return update


def optimizer_ops(program: Any) -> list[Any]:
    return [op for op in program.global_block().ops if op.type in _OPTIMIZERS]


def persistent_inputs(program: Any) -> list[str]:
    block = program.global_block()
    return sorted({name for op in block.ops for name in op.input_arg_names if block.var(name).persistable})


def lower(forward: Any) -> Any:
    """Rewrite what PopART has and Paddle's kernels lack: `identity_loss`, and batch norm's half-precision weights."""
    block = forward.global_block()
    for index, op in enumerate(list(block.ops)):
        if op.type == "identity_loss":
            kind = ("reduce_sum", "reduce_mean", "assign")[op.attr("reduction")]
            ends = {"inputs": {"X": op.input("X")}, "outputs": {"Out": op.output("Out")}}
            block._remove_op(index)
            block._insert_op(
                index, type=kind, attrs={} if kind == "assign" else {"reduce_all": True, "dim": []}, **ends
            )
        elif op.type in ("batch_norm", "layer_norm"):
            for slot in {"Scale", "Bias", "Mean", "Variance"}.intersection(op.input_names):
                for name in op.input(slot):
                    block.var(name).desc.set_dtype(paddle.float32)
    return forward


def _keep(program: Any, is_kept: Any) -> Any:
    copy = program.clone()
    block = copy.global_block()
    for index in reversed(range(len(block.ops))):
        if not is_kept(block.ops[index]):
            block._remove_op(index, sync=False)
    block._sync_with_cpp()
    return copy


def _is_inserted_cast(op: Any) -> bool:
    return op.type == "cast" and op.output("Out")[0].endswith(_CAST_SUFFIXES)


def _check_optimizer_op(op: Any) -> None:
    if "param" in map(str.lower, op.input_names) and op.type not in _OPTIMIZERS:
        raise ValueError(f"Unknown optimizer related op_type: {op.type}")
    if op.type in _REFUSED_OPS:
        raise NotImplementedError(f"Unsupported {_REFUSED_OPS[op.type]}")
    for attribute, name in _REFUSED_ATTRIBUTES.items():
        if op.has_attr(attribute) and op.attr(attribute):
            raise NotImplementedError(f"ipu does not support {name} mode.")
