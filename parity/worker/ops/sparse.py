"""Calls of the sparse functions on dense tensors. The host converts both ways, so few helper kernels take part."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import paddle

from parity.errors import Unsupported
from parity.protocol.devices import Launch
from parity.worker.device import current, kernels
from parity.worker.ops.batch import resolve
from parity.worker.ops.tensors import dtype_name
from parity.worker.placement import report


def on_sparse(api: str, kernel: str, *args: Any, **kwargs: Any) -> Any:
    """A sparse argument is a dict of its `layout`, its dense `values`, and the `pattern` of those that it stores.

    The result is dense, and so are the gradients. The upstream gradient is stored where the result is.
    """
    given = {i: argument["values"] if isinstance(argument, dict) else argument for i, argument in enumerate(args)}
    given = {i: argument for i, argument in given.items() if isinstance(argument, paddle.Tensor)}
    dtype, arguments = dtype_name(given[0]), list(args)
    for i, tensor in given.items():
        arguments[i] = _operand(args[i]) if isinstance(args[i], dict) else tensor.detach()
        arguments[i].stop_gradient = tensor.stop_gradient
    _require(kernel, dtype)
    if paddle.__version__.startswith("2.") and any(
        0 in tensor.shape and not tensor.stop_gradient for tensor in given.values()
    ):
        raise Unsupported("Paddle 2's PyLayer, through which the gradient is read, crashes on an empty tensor")
    result = _unless_a_stub(resolve(api), *arguments, **kwargs)
    _report(kernel, dtype, [result])

    def backward(upstream: Any) -> tuple:
        name = kernel if kernel.startswith("scale") else kernel + "_grad"
        _require(name, dtype)
        _unless_a_stub(paddle.autograd.backward, [result], [_stored_like(result, upstream.numpy())])
        gradients = [None if tensor.stop_gradient else arguments[i].grad for i, tensor in given.items()]
        _report(name, dtype, [gradient for gradient in gradients if gradient is not None])
        return tuple(
            None if tensor.stop_gradient else _gradient(tensor, g) for tensor, g in zip(given.values(), gradients)
        )

    dense = _dense(result)
    return paddle.to_tensor(dense) if result.stop_gradient else _Densified.apply(dense, backward, *given.values())


class _Densified(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, dense: np.ndarray, backward: Callable, *tensors: Any) -> Any:
        context.gradients = backward
        return paddle.to_tensor(dense)

    @staticmethod
    def backward(context: Any, upstream: Any) -> Any:
        return context.gradients(upstream)


def _require(kernel: str, dtype: str) -> None:
    """Paddle would hand the device's memory to the CPU's kernel without copying it."""
    if dtype not in kernels().get(kernel, ()):
        raise Unsupported(f"the device has no {kernel} for {dtype}, and a sparse kernel cannot safely fall back")


def _unless_a_stub(function: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except NotImplementedError as error:
        if "Not support CPU" not in str(error):
            raise
        raise Unsupported(f"Paddle's CPU registers only a stub: {error}") from None


def _report(kernel: str, dtype: str, results: list) -> None:
    """Paddle's log names only the function. But the result of a sparse kernel that ran on the CPU stays there."""
    on_device = current().type == "cpu" or not any(result.place.is_cpu_place() for result in results)
    report([Launch(kernel, dtype, on_device)])


def _operand(described: dict) -> Any:
    values, places = described["values"].numpy(), np.argwhere(described["pattern"].numpy()).T
    if described["layout"] == "repeated":  # each element twice, and out of order
        places = np.concatenate([places[:, ::-1], places], 1)
    return _sparse(described["layout"] == "csr", places, values)


def _sparse(is_csr: bool, places: np.ndarray, dense: np.ndarray) -> Any:
    values = paddle.to_tensor(dense[tuple(places)])
    if not is_csr and not places.size:  # the public function takes the largest index, and so raises
        return paddle._C_ops.sparse_sparse_coo_tensor(values, paddle.to_tensor(places.copy()), list(dense.shape))
    if not is_csr:
        return paddle.sparse.sparse_coo_tensor(paddle.to_tensor(places.copy()), values, dense.shape)
    counts = np.zeros((*dense.shape[:-2], dense.shape[-2] + 1), "int64")
    np.add.at(counts, (*places[:-2], places[-2] + 1), 1)
    starts, columns = paddle.to_tensor(counts.cumsum(-1).ravel()), paddle.to_tensor(places[-1].copy())
    return paddle.sparse.sparse_csr_tensor(starts, columns, values, dense.shape)


def _places(x: Any) -> np.ndarray:
    """The coordinates of the stored elements, a row for each sparse axis."""
    if x.is_sparse_coo():
        return np.atleast_2d(x.indices().numpy()).astype("int64")  # the sum of all elements has a bare row
    counts = np.diff(x.crows().numpy().reshape(*x.shape[:-2], x.shape[-2] + 1))
    rows = np.repeat(np.indices(counts.shape).reshape(counts.ndim, -1), counts.ravel(), 1)
    return np.vstack([rows, x.cols().numpy()]).astype("int64")


def _dense(x: Any) -> np.ndarray:
    if not x.is_sparse():
        return x.numpy()
    values = x.values().numpy()
    dense = np.zeros(x.shape, values.dtype)
    dense[tuple(_places(x))] = values
    return dense


def _stored_like(x: Any, dense: np.ndarray) -> Any:
    return _sparse(x.is_sparse_csr(), _places(x), dense) if x.is_sparse() else paddle.to_tensor(dense)


def _gradient(x: Any, gradient: Any) -> Any:
    return paddle.to_tensor(np.zeros_like(x.numpy()) if gradient is None else _dense(gradient))
