"""One call of an op, read from the device before it is made and after."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable

import numpy as np
import paddle

from parity.errors import Unsupported
from parity.families import RANDOM
from parity.protocol.ops import Slot
from parity.protocol.recording import writes_to_input
from parity.worker import device
from parity.worker.ops import recorded, updates
from parity.worker.ops.tensors import flattened

_SLACK = 1 << 20  # bytes
_RANKINGS = ("argsort", "topk")
_WITH_RESIDUAL = ("fused_rms_norm_quant", "fused_bias_residual_layernorm")
LEGACY = "legacy:"  # before the name of an op of `_legacy_C_ops`, which is launched without a word in the log
# Paddle's loss scaler, accuracy, recurrent layers and fleet use these. Each is judged as the same call of `_C_ops`.
_AS_CURRENT: dict[str, Callable[..., tuple[str, tuple]]] = {
    "check_finite_and_unscale": lambda gradients, scale, *_: ("check_finite_and_unscale_", (gradients, scale)),
    "split": lambda x, outputs, *attributes: ("split", (x, [int(size) for size in attributes[1]], attributes[3])),
    "accuracy": lambda *args: ("accuracy", args[:3]),
    "coalesce_tensor": lambda tensors, *_: (
        "coalesce_tensor",
        (tensors, tensors[0].dtype, True, False, False, 0.0, False, -1, -1, [], []),
    ),
}


class Call:
    """An intercepted call. Its inputs are read at once, since the op may write to them.

    Raises `Unsupported` if the call can have no truth.
    """

    def __init__(self, name: str, args: tuple, kwargs: dict) -> None:
        if name.startswith(LEGACY):
            if name[len(LEGACY) :] not in _AS_CURRENT:
                raise Unsupported("it was called through `_legacy_C_ops`")
            name, args = _AS_CURRENT[name[len(LEGACY) :]](*args)
        if RANDOM.search(name) or (name == "rnn" and args[5] and args[9] > 1 and not args[12]):  # it has a dropout
            raise Unsupported("its result depends on random numbers")
        if "empty" in name or kwargs.get("out") is not None:
            raise Unsupported("its result is not determined by its inputs")
        if name == "full_":  # an initializer's tensor has no memory yet
            name, args = "full", args[1:]
        self.name, self._first, self._update = name, args[:1], updates.as_given(name, args)
        if self._update:
            args, kwargs = (), self._update
        self.tensors: list = []
        self.arguments = self._plain(
            (args, {key: argument for key, argument in kwargs.items() if key not in ("name", "out")})
        )
        self.inputs = [read(tensor) for tensor in self.tensors]
        self.manners = [
            (not tensor.stop_gradient, _layout(tensor)) for tensor in self.tensors
        ]  # `Array`'s grad and layout
        self.sources = [None if tensor.stop_gradient else tensor.grad_fn for tensor in self.tensors]

    def results(self, returned: Any, to_repeat: bool) -> tuple[list, list[int]]:
        """Returns the tensors that the call gave, and the positions of those that are to be judged.

        A call that is recorded `to_repeat` it elsewhere leaves out its indices, which may differ there.
        """
        if self.name in _RANKINGS and not to_repeat:
            return list(returned), [0, 1]
        if self.name in _WITH_RESIDUAL and isinstance(self.arguments[0][2], Slot):
            return list(returned), [0, 1]
        if self._update:
            written = flattened(updates.written(self._update))
            return written, list(range(len(written)))
        return flattened(self._first if returned is None else returned), recorded.judged(self.name, returned)

    def changed(self, results: list) -> list[int]:
        """The inputs that it has written to, and should not have. An op returns those that it may write to."""
        pairs: Iterable = enumerate(zip(self.tensors, self.inputs))
        if writes_to_input(self.name):
            written = {result.data_ptr() for result in results if is_readable(result) and result._is_initialized()}
            first = results[0] if is_readable(results[0]) else self.tensors[0]  # another input may be a view of it
            pairs = (
                (i, (tensor, before))
                for i, (tensor, before) in pairs
                if before.size and tensor.data_ptr() not in written and not tensor._is_shared_buffer_with(first)
            )
        return [i for i, (tensor, before) in pairs if read(tensor).tobytes() != before.tobytes()]

    def take_choice(self, outputs: list[np.ndarray]) -> None:
        """What a dropout has kept becomes an input of its definition, and so does a sort's order of ties."""
        if self.name == "dropout" and not self.arguments[0][3]:
            choice = np.asarray((outputs[0] & 0x7FFF if outputs[0].dtype == np.uint16 else outputs[0]) != 0)
        elif self.name in _RANKINGS and len(outputs) > 1:
            choice = outputs[1]
        else:
            return
        self.arguments[1]["kept"] = Slot(len(self.inputs))
        self.inputs.append(choice)
        self.manners.append((False, "contiguous"))

    def _plain(self, value: Any) -> Any:
        if is_readable(value):
            self.tensors.append(value)
            return Slot(len(self.tensors) - 1)
        if isinstance(value, (list, tuple)):
            return (tuple if isinstance(value, tuple) else list)(map(self._plain, value))
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        return recorded.plain(value)


def is_readable(tensor: Any) -> bool:
    dense = isinstance(tensor, paddle.Tensor) and (tensor.is_dense() or _is_replicated(tensor))
    return dense and min(tensor.shape, default=0) >= 0 and (tensor._is_initialized() or 0 in tensor.shape)


def is_computed(tensor: Any) -> bool:
    """Whether its gradient passes through an op. An update returns the parameters themselves, which are leaves."""
    return isinstance(tensor, paddle.Tensor) and not (tensor.stop_gradient or tensor.is_leaf)


def read(tensor: Any) -> np.ndarray:
    """`numpy()` waits for no stream of the user's. And it copies a view's whole allocation, which it then keeps."""
    if not tensor.place.is_cpu_place():
        device.wait_for_stream()
    tensor = tensor._local_value() if tensor.is_dist() else tensor
    allocated = tensor._holder_size() if hasattr(tensor, "_holder_size") and tensor._is_initialized() else 0
    if allocated > 2 * math.prod(tensor.shape) * tensor.element_size() + _SLACK:
        tensor = tensor._copy_to(paddle.CPUPlace(), True)
    return np.asarray(tensor.numpy(), order="C")


def _is_replicated(tensor: Any) -> bool:
    """Whether it is a DistTensor that each rank has whole. Any other may be moved between ranks inside a call."""
    return tensor.is_dist() and all(placement.is_replicated() for placement in tensor.placements)


def _layout(tensor: Any) -> str:
    return "contiguous" if tensor.is_contiguous() else "transposed" if tensor.ndim > 1 else "sliced"
