"""The calls that can be recorded, and calling one again as a model called it."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core

from parity.errors import Unsupported
from parity.protocol.recording import ADD_IN_TURN, DTYPE, PLACE, RECORDABLE, UNSET, writes_to_input
from parity.worker.ops.tensors import flattened
from parity.worker.programs import building, static_mode

_BINARY = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
OPERATORS = [f"__{side}{name}__" for name in _BINARY for side in ("", "r")]
OPERATORS += [f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem")]
# Of a tuple, only the first result is judged, but for these.
_JUDGED = {
    **dict.fromkeys(["cross_entropy_with_softmax", "cross_entropy_with_softmax_"], (1,)),
    **dict.fromkeys(["cummax", "cummin", "kthvalue", "mode", "max_pool2d_with_index", "max_pool3d_with_index"], (0, 1)),
    "batch_norm": (0, 1, 2),
}
# The other results of these are saved for the gradient, in a form of the kernel's choosing, or are never read.
_WITH_BYPRODUCTS = re.compile(
    r"norm|_ln$|_loss$|dropout|attn|attention|cross_entropy|warp|epilogue|einsum|squeeze|reshape|flatten|"
    r"^(roi_pool|segment_pool|send_u_recv|send_ue_recv|rnn|accuracy|coalesce_tensor)$"
)


def functions(module: Any = _C_ops) -> dict:
    return {
        name: variable for name, variable in vars(module).items() if callable(variable) and RECORDABLE.fullmatch(name)
    }


def judged(name: str, result: Any) -> list:
    """The positions, among a call's flattened results, of those that its inputs determine."""
    if name == "fused_rotary_position_embedding":
        return [i for i, output in enumerate(flattened(result)) if output._is_initialized()]
    if name == "rnn":  # its second result is the state of its dropout
        return [i for i in range(len(flattened(result))) if i != 1]
    if name == "coalesce_tensor":  # the last is the buffer in which the others now lie
        return list(range(len(result[0])))
    everything = isinstance(result, list) or name in ("check_finite_and_unscale_", "update_loss_scaling_")
    return list(range(len(flattened(result)))) if everything else list(_JUDGED.get(name, [0]))


def has_unjudged_results(name: str, results: list, positions: list) -> bool:
    """Whether the call gave its caller a tensor that is not among these."""
    others = (result for i, result in enumerate(results) if i not in positions and isinstance(result, paddle.Tensor))
    return not _WITH_BYPRODUCTS.search(name) and any(result._is_initialized() for result in others)


def plain(value: Any) -> Any:
    """An argument that is no tensor, as it can be stored."""
    kind = type(value).__name__
    if isinstance(value, slice):
        return slice(*map(plain, (value.start, value.stop, value.step)))
    if isinstance(value, np.generic):
        return value.item()
    if value is None or value is ... or isinstance(value, (bool, int, float, complex, str)):
        return value
    if kind in ("DataType", "VarType"):
        name = str(value).rpartition(".")[2].lower()
        return None if name == "undefined" else DTYPE + name.replace("fp", "float").replace("bf16", "bfloat16")
    if isinstance(value, paddle.Tensor) and not value._is_initialized():
        return UNSET
    if isinstance(value, paddle.Tensor) and value.is_dist():
        raise Unsupported("one of its tensors is sharded, and may have been moved between ranks inside the call")
    if kind.endswith("Place"):
        return PLACE
    raise Unsupported(f"one of its arguments cannot be recorded ({kind})")


def replay(name: str, *args: Any, outputs: list, joined: bool = False, times: float = 1, **kwargs: Any) -> list:
    """The results at these positions.

    `joined` puts them end to end, for one upstream gradient to cover them all. `times` makes of a slice's mean its part
    in the mean of the whole tensor.
    """
    tensors = [argument for argument in flattened(args) if isinstance(argument, paddle.Tensor)]
    widen = any(tensor.dtype == paddle.float64 for tensor in tensors)  # the reference has no kernels of mixed dtypes
    args, kwargs = _revived(args, widen), {key: _revived(argument, widen) for key, argument in kwargs.items()}
    if writes_to_input(name) and name.endswith("_") and not all(tensor.stop_gradient for tensor in tensors):
        args = (args[0].clone(), *args[1:])  # a leaf of the graph cannot be written to
    if name == ADD_IN_TURN:
        return [functools.reduce(_C_ops.add, args[0])]
    function = getattr(paddle.Tensor if name.startswith("__") else _C_ops, name)
    is_eager = name.startswith("__") or hasattr(core.eager.ops, name)
    result = function(*args, **kwargs) if is_eager else _in_a_graph(function, args)
    results = flattened(args[0] if result is None else result)
    chosen = [results[i] if times == 1 else results[i] * times for i in outputs]
    return [paddle.concat([output.reshape([-1]) for output in chosen])] if joined else chosen


def _in_a_graph(function: Any, args: tuple) -> list:
    """Many fused ops exist only there."""
    feed: dict = {}

    def fed(argument: Any) -> Any:
        if not isinstance(argument, paddle.Tensor):
            return list(map(fed, argument)) if isinstance(argument, list) else argument
        name = f"x{len(feed)}"
        feed[name] = argument.get_tensor()
        return paddle.static.data(name, argument.shape, argument.dtype)

    with static_mode(), building(paddle.static.Program()):
        results = flattened(function(*map(fed, args)))
        fetched = paddle.static.Executor().run(feed=feed, fetch_list=results[:1])
    return list(map(paddle.to_tensor, fetched))


def _revived(value: Any, widen: bool) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(_revived(item, widen) for item in value)
    if isinstance(value, paddle.Tensor) and widen and value.is_floating_point():
        return value.astype("float64")
    if isinstance(value, str) and value.startswith(DTYPE):
        return getattr(paddle, "float64" if widen and "float" in value else value[len(DTYPE) :])
    if isinstance(value, str) and value in (PLACE, UNSET):
        return paddle.framework._current_expected_place() if value == PLACE else paddle.Tensor()
    return value
