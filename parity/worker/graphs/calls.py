"""An op of a graph, as a call of `paddle._C_ops`."""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Callable

import numpy as np
import paddle
from paddle import _C_ops


def _constant(attrs: dict) -> Any:
    return paddle.to_tensor(np.reshape(attrs["values"], attrs["shape"]), attrs["dtype"], paddle.CPUPlace())


def _as_full(attrs: dict, value: Any, shape: Any) -> list:
    return [_numbers(shape), value.item(), attrs["dtype"], paddle.framework._current_expected_place()]


# The ops that eager mode has in another form. Each takes its attributes and then its operands.
_IN_EAGER_MODE: dict[str, Callable[..., tuple[str, list]]] = {
    "assign_out": lambda attrs, *operands: ("assign", [operands[0]]),
    "assign_value": lambda attrs, *_: ("assign", [_constant(attrs)]),
    "full_with_tensor": lambda attrs, *operands: ("full", _as_full(attrs, *operands)),
}


def short_name(op: Any) -> str:
    """Without its dialect, or the mark of an op that works in place."""
    return op.name().partition(".")[2].rstrip("_")


def as_call(op: Any, operands: list) -> tuple[str, list]:
    """The function's name, and its arguments in order."""
    name, attrs = short_name(op), op.attrs()
    if name in _IN_EAGER_MODE:
        return _IN_EAGER_MODE[name](attrs, *operands)
    name = name if name in _signatures() else op.name().partition(".")[2]  # an update exists only in place
    given = named_arguments(op, operands)
    return name, [given[parameter] for _, parameter in parameters_of(op)]


def named_arguments(op: Any, operands: list, like: Any = None) -> dict[str, Any]:
    """An attribute that the graph has made a tensor is a number again. A gradient's op is read `like` its forward."""
    given = {**op.attrs(), **dict(zip(op.get_input_names(), operands))}
    sources = dict(zip(op.get_input_names(), op.operands_source()))
    for kind, parameter in parameters_of(like or op):
        if "Tensor" not in kind and parameter in sources and given[parameter] is not None:
            given[parameter] = _as_attribute(given[parameter], sources[parameter].get_defining_op(), kind)
        elif "Place" in kind:
            given[parameter] = paddle.framework._current_expected_place()
    return given


def parameters_of(op: Any) -> list[tuple[str, str]]:
    """The C++ type and the name of each. An op that exists only in graphs takes its tensors, then its attributes."""
    declared = _signatures().get(short_name(op)) or _signatures().get(short_name(op) + "_")
    return declared or [
        *(("Tensor", name) for name in op.get_input_names()),
        *(("", name) for name in op.get_attr_names()),
    ]


def runs_eagerly(name: str) -> bool:
    return name in _signatures() and hasattr(_C_ops, name)


def _as_attribute(value: Any, maker: Any, kind: str) -> Any:
    if maker is not None and maker.name() == "pd_op.full_int_array":
        return maker.attrs()["value"]
    return _numbers(value) if "IntArray" in kind or "vector" in kind else _numbers(value)[0]


def _numbers(value: Any) -> list:
    return [tensor.item() for tensor in value] if isinstance(value, list) else value.numpy().ravel().tolist()


@functools.lru_cache(maxsize=None)
def _signatures() -> dict[str, list[tuple[str, str]]]:
    """Each op's parameters in order, with their C++ types. A graph has the names; only the headers have the order."""
    signatures = {}
    for file in ("api.h", "fused_api.h"):
        with open(os.path.join(paddle.sysconfig.get_include(), "paddle/phi/api/include", file)) as header:
            declarations = re.findall(r"^PADDLE_API .*? (\w+)\((.*)\);$", header.read(), re.MULTILINE)
        for name, text in declarations:
            # Since 3.2 the last parameter points to where the result may go. Its name differs between versions.
            bare = re.sub(r'\{[^}]*\}|"[^"]*"|, paddle::optional<(std::tuple<)?(paddle::)?Tensor\*.*', "", text)
            parts = (part.partition("=")[0].strip() for part in bare.split(",") if part)
            signatures[name] = [re.findall(r"(.*) (\w+)$", part)[0] for part in parts]
    return signatures
