"""Arguments from the host as tensors, and results back as arrays, with as few helper kernels as can be."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import paddle

from parity.errors import Unsupported
from parity.protocol.ops import Slot
from parity.wire import FLOAT8_BYTES

_FLOATS = ("float16", "float32", "float64", "uint16")  # uint16 is how Paddle spells bfloat16 in NumPy


def filled(tree: Any, fill: Callable[[int], Any]) -> Any:
    """The arguments, with each slot replaced."""
    if isinstance(tree, Slot):
        return fill(tree.index)
    if isinstance(tree, dict):
        return {name: filled(item, fill) for name, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        return type(tree)([filled(item, fill) for item in tree])
    return tree


def flattened(result: Any) -> list:
    """An op's results in order, without those that are None."""
    if isinstance(result, (list, tuple)):
        return [leaf for item in result for leaf in flattened(item)]
    return [] if result is None else [result]


def to_tensor(data: np.ndarray, layout: str = "contiguous", grad: bool = False) -> Any:
    if layout == "transposed" and data.ndim > 1:
        tensor = paddle.transpose(_contiguous(np.ascontiguousarray(data.T)), list(range(data.ndim))[::-1])
    elif layout == "sliced" and data.ndim and data.size:
        # Every other element, from an offset, with something else between them.
        storage = np.repeat(np.flip(data), 2, -1)
        storage[..., 1::2] = data
        tensor = paddle.strided_slice(_contiguous(storage), [data.ndim - 1], [1], [storage.shape[-1]], [2])
    else:
        tensor = _contiguous(data)
    tensor.stop_gradient = not grad
    return tensor


def _contiguous(data: np.ndarray) -> Any:
    if not data.dtype.names:
        # On a GPU, `paddle.to_tensor` would make a tensor of one element with the kernel `full`.
        return paddle.Tensor(value=np.asarray(data), place=paddle.framework._current_expected_place(), zero_copy=False)
    # Paddle takes no float8 from NumPy, and a cast would be a kernel under test.
    (dtype,) = data.dtype.names
    if not hasattr(paddle, dtype):
        raise Unsupported(f"Paddle {paddle.__version__} has no {dtype}")
    on_cpu = paddle.to_tensor(data[dtype].reshape(-1), place=paddle.CPUPlace()).view(dtype).reshape(data.shape)
    return on_cpu._copy_to(paddle.framework._current_expected_place(), True)


def to_numpy(result: Any) -> np.ndarray:
    if not isinstance(result, paddle.Tensor):
        return np.asarray(result)
    array = result.numpy()  # float8 comes as int8
    return array.view(FLOAT8_BYTES.get(dtype_of(result), array.dtype)) if array.dtype == np.int8 else array


def dtype_of(tensor: Any) -> str:
    """The tensor's dtype, as NumPy names it."""
    name = str(tensor.dtype).rpartition(".")[2].lower()
    return {"bfloat16": "uint16", "bf16": "uint16"}.get(name, name.replace("fp", "float"))


def dtype_name(tensor: Any) -> str:
    """The tensor's dtype, as Paddle's kernels name it."""
    return dtype_of(tensor).replace("uint16", "bfloat16")


def differentiated(outputs: list, skipped: list) -> list:
    """The positions of the outputs that take an upstream gradient."""
    used = [
        i
        for i, output in enumerate(outputs)
        if i not in skipped and not getattr(output, "stop_gradient", True) and dtype_of(output) in _FLOATS
    ]
    if not used:
        raise Unsupported(f"it has no gradient in Paddle {paddle.__version__}")
    return used


def upstream_for(pool: np.ndarray, output: int, shape: Any, dtype: str) -> np.ndarray:
    values = np.resize(pool[output:], shape)
    if values.dtype == dtype:
        return values
    if values.dtype == np.uint16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if dtype != "uint16":
        return values.astype(dtype)
    bits = values.astype(np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def two_periods(output: np.ndarray, periods: int) -> np.ndarray:
    """The first period along the first axis, and the one that is furthest from it; or the last, if all are equal."""
    if not output.ndim or len(output) % periods:
        return output[:2].copy() if output.ndim else output  # its shape is wrong, and so is this
    rows = output.reshape(periods, -1)
    furthest, distance, step = periods - 1, 0.0, max((1 << 22) // max(rows.shape[1], 1), 1)
    for start in range(0, periods, step):
        block = rows[start : start + step]
        if (block != rows[0]).any():
            gaps = np.nan_to_num(np.abs(block.astype(np.complex128) - rows[0]), nan=np.inf)
            gaps[(block == rows[0]) | ((block != block) & (rows[0] != rows[0]))] = 0
            if gaps.max() > distance:
                furthest, distance = start + int(gaps.max(1).argmax()), gaps.max()
    return rows[[0, furthest]].reshape(-1, *output.shape[1:])


def same_bits(a: Any, b: Any) -> bool:
    return a is b or (a is not None and b is not None and a.shape == b.shape and a.tobytes() == b.tobytes())


def has_changed(now: np.ndarray, before: np.ndarray) -> bool:
    """A kernel whose result shares its input's memory may write one NaN over another."""
    if same_bits(now, before) or now.shape != before.shape:
        return now.shape != before.shape
    is_nan = [array & 0x7FFF > 0x7F80 if array.dtype == np.uint16 else array != array for array in (now, before)]
    numbers = ~(is_nan[0] & is_nan[1])
    return not same_bits(now[numbers], before[numbers])
