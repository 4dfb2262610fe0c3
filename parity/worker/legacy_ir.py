"""Paddle's legacy IR, which IPU compilation and `BuildStrategy`'s fusion passes still need."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager

import paddle
from paddle import _C_ops
from paddle.base.framework import Variable, convert_np_dtype_to_dtype_
from paddle.base.layer_helper import LayerHelper

from parity.errors import Unsupported


def guard() -> ContextManager[None]:
    """Inside it, static programs are built in the legacy IR."""
    restore_builders()
    return paddle.pir_utils.OldIrGuard() if paddle.framework.use_pir_api() else contextlib.nullcontext()


@functools.lru_cache(maxsize=None)
def restore_builders() -> None:
    """Paddle 3.3 moved `sum`, `matmul`, `tanh` and others to C++, where they refuse the legacy IR. Its ops remain."""
    moved = getattr(paddle.base.dygraph, "generated_tensor_methods_patch", None)
    for name in dict(moved.funcs_map + moved.nn_funcs_map) if moved else ():
        setattr(_C_ops, name, _either_ir(name, getattr(_C_ops, name)))
        if hasattr(Variable, name):
            setattr(Variable, name, getattr(_C_ops, name))


def _either_ir(name: str, native: Callable) -> Callable:
    def call(*args: Any, **kwargs: Any) -> Any:
        # An eager tensor counts as a `Variable` too.
        if paddle.in_dynamic_mode() or not any(
            isinstance(argument, Variable) for argument in (*args, *kwargs.values())
        ):
            return native(*args, **kwargs)
        if name not in _BUILDERS:
            raise Unsupported(f"Paddle {paddle.__version__} cannot build `{name}` in the legacy IR")
        kwargs.pop("name", None)
        return _BUILDERS[name](*args, **kwargs)

    return call


def _op(kind: str, x: Variable, y: Variable | None = None, result: Any = None, **attrs: Any) -> Variable:
    helper = LayerHelper(kind)
    out = helper.create_variable_for_type_inference(result or x.dtype)
    helper.append_op(type=kind, inputs={"X": x} if y is None else {"X": x, "Y": y}, outputs={"Out": out}, attrs=attrs)
    return out


def _sum(x: Variable, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Variable:
    axes = [] if axis is None else [axis] if isinstance(axis, int) else list(axis)
    dtype = dtype or ("int64" if x.dtype in (paddle.bool, paddle.int32) else None)
    return _op("reduce_sum", x.astype(dtype) if dtype else x, dim=axes or [0], keep_dim=keepdim, reduce_all=not axes)


def _arg(kind: str, x: Variable, axis: int | None = None, keepdim: bool = False, dtype: Any = "int64") -> Variable:
    attrs = {"axis": axis or 0, "flatten": axis is None, "keepdims": keepdim}
    return _op(kind, x, result=dtype, dtype=convert_np_dtype_to_dtype_(dtype), **attrs)


def _matmul(x: Variable, y: Variable, transpose_x: bool = False, transpose_y: bool = False) -> Variable:
    return _op("matmul_v2", x, y, trans_x=transpose_x, trans_y=transpose_y)


_SAME_NAME = (
    "abs acos asin bmm ceil cos cosh dot exp floor log log10 log1p log2 round rsqrt sigmoid sign sin sinh sqrt tanh"
)
_BUILDERS: dict[str, Callable] = {
    **{name: functools.partial(_op, name) for name in _SAME_NAME.split()},
    **{
        name: functools.partial(_op, name, result="bool")
        for name in ("greater_than", "logical_and", "logical_or", "logical_not")
    },
    "multiply": functools.partial(_op, "elementwise_mul"),
    "maximum": functools.partial(_op, "elementwise_max"),
    "minimum": functools.partial(_op, "elementwise_min"),
    "argmax": functools.partial(_arg, "arg_max"),
    "argmin": functools.partial(_arg, "arg_min"),
    "any": lambda x: _op("reduce_any", x, reduce_all=True),
    "gelu": lambda x, approximate=False, name=None: _op("gelu", x, approximate=approximate in (True, "tanh")),
    "softplus": lambda x, beta=1.0, threshold=20.0, name=None: _op("softplus", x, beta=beta, threshold=threshold),
    "matmul": _matmul,
    "sum": _sum,
}
