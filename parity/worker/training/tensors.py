"""Moving a model's and its optimizers' tensors to and from NumPy, under stable keys."""

from __future__ import annotations

from typing import Any, Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import paddle

from parity.protocol.training import State

_FROZEN: WeakKeyDictionary = WeakKeyDictionary()


def to_numpy(tensor: Any) -> np.ndarray:
    """A copy, in the tensor's own dtype (bfloat16 as uint16). A sparse gradient is made dense."""
    if isinstance(tensor, np.ndarray):  # an executor's result
        return tensor
    if tensor.is_selected_rows():
        rows = tensor._get_tensor_from_selected_rows().numpy()
        dense = np.zeros((tensor.get_selected_rows().height(), *rows.shape[1:]), rows.dtype)
        np.add.at(dense, tensor.rows(), rows)
        return dense
    return tensor.numpy()


def plain(leaf: Any) -> np.ndarray | None:
    """A part of a model's output as a NumPy array, if it is a tensor."""
    return to_numpy(leaf) if isinstance(leaf, paddle.Tensor) else None


def widen(array: np.ndarray, dtype: str = "float64") -> np.ndarray:
    """The array with floats of any format converted to `dtype`. Integers stay as they are."""
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) << 16).astype(np.uint32).view(np.float32)
    return np.asarray(array, dtype) if array.dtype.kind == "f" else array


def assign(tensor: Any, array: np.ndarray) -> None:
    """Overwrite a tensor in place. It takes the array's dtype."""
    tensor.get_tensor().set(np.asarray(array), paddle.framework._current_expected_place())


def each_leaf(function: Callable, nest: Any) -> Any:
    """`nest` with `function` applied to what its lists, tuples and dicts hold."""
    if isinstance(nest, dict):
        return {key: each_leaf(function, item) for key, item in nest.items()}
    if isinstance(nest, (list, tuple)):
        return [each_leaf(function, item) for item in nest]
    return function(nest)


def flatten(nest: Any, key: str) -> dict:
    """The leaves of a nest, by their paths below `key`."""
    if not isinstance(nest, (dict, list, tuple)):
        return {key: nest}
    items = nest.items() if isinstance(nest, dict) else enumerate(nest)
    return {path: leaf for name, item in items for path, leaf in flatten(item, f"{key}/{name}").items()}


def trainable(model: Any) -> dict:
    return {name: parameter for name, parameter in model.named_parameters() if not parameter.stop_gradient}


def model_tensors(model: Any) -> dict:
    """Parameters and buffers. Paddle keeps running statistics as frozen parameters; all of those count as buffers."""
    frozen = _FROZEN.setdefault(model, set())  # a kernel that writes to one may unfreeze it, as those of QAT do
    frozen.update(name for name, parameter in model.named_parameters() if parameter.stop_gradient)
    parameters = {
        (State.BUFFER if name in frozen else State.PARAMETER).key(name): parameter
        for name, parameter in model.named_parameters()
    }
    kept = model.state_dict()  # a buffer that is not persistable is derived, so it is no part of the state
    return {**parameters, **{State.BUFFER.key(name): buffer for name, buffer in model.named_buffers() if name in kept}}


def optimizer_tensors(model: Any, optimizers: Sequence) -> dict:
    names = {parameter.name: name for name, parameter in model.named_parameters()}
    state = {}
    for optimizer in optimizers:
        for generated, master in getattr(optimizer, "_master_weights", {}).items():
            names[master.name] = names[generated]
            state[State.MASTER.key(names[generated])] = master
        for slot, accumulators in optimizer._accumulators.items():
            state.update(
                {f"{slot}/{names[owner]}": accumulator for owner, accumulator in accumulators.items() if owner in names}
            )
    return state


def parameters_of(optimizer: Any) -> list:
    groups = [group["params"] if isinstance(group, dict) else [group] for group in optimizer._parameter_list]
    return [parameter for group in groups for parameter in group if not parameter.stop_gradient]


def create_accumulators(optimizers: Sequence) -> None:
    """Paddle makes them, and takes them from a loaded checkpoint, only at the first step: too late to look at them."""
    block = paddle.base.framework.default_main_program().global_block()
    with paddle.utils.unique_name.guard(), paddle.no_grad():
        for optimizer in optimizers:
            optimizer.helper = paddle.base.layer_helper.LayerHelper(type(optimizer).__name__)
            optimizer._create_accumulators(block, parameters_of(optimizer))


def needs_closure(optimizer: Any) -> bool:
    """Whether it evaluates the loss itself, as L-BFGS does."""
    return isinstance(optimizer, paddle.optimizer.LBFGS)
