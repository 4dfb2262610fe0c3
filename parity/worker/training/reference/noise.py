"""A float64 run that errs as a lower precision may: every op's results and gradients get rounding-sized noise.

Results are changed in their own memory, so that a backward kernel which reuses one (softmax, tanh) sees the error
too, as it would on a device.
"""

from __future__ import annotations

import ctypes
import functools
import math
import re
from typing import Any, Callable, ContextManager

import numpy as np
import paddle
from paddle import _C_ops

from parity.families import LOGARITHMS, PRODUCTS, STATISTICS, SUMS
from parity.protocol.training import Probe, Roundoffs
from parity.worker.training.patching import patched

OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "pow", "matmul") for side in ("", "r")]
# These only move or choose numbers. `_selects` finds the others, more slowly.
_EXACT = re.compile(
    r"(.*_|cast|assign|full.*|(un)?squeeze|reshape|flatten|transpose|concat|stack|unstack|unbind|split.*|.*slice|"
    r"view.*|flip|roll|pad.*|tri[lu]|where|relu|abs|sign|max|min|maximum|minimum|topk|arange|one_hot|empty.*|dropout)$"
)
_SHARED = 0.25  # equal values round alike, so a part of each tensor's error is common to all its elements
_KERNELS = {
    "linear": "matmul add",
    "sub": "subtract",
    "mul": "multiply scale",
    "truediv": "divide",
    "pow": "elementwise_pow",
}
_ADD = _C_ops.add  # as it is before `Noise.active` wraps it
_CTYPES = {paddle.float64: ctypes.c_double, paddle.float32: ctypes.c_float}


class Noise:
    """One probe's errors. Probes 2k and 2k + 1 are opposite, so that between them they cross a tie from both sides."""

    def __init__(self, probe: Probe) -> None:
        self.roundoffs = probe.roundoffs
        self.rng = np.random.default_rng([probe.seed, probe.number // 2])
        self.deviation = self.roundoffs.gain * (-0.5 if probe.number % 2 else 0.5)  # a rounding's is about u / 2
        self.largest_activation = self.largest_gradient = 0.0  # which tell an honest overflow

    def active(self) -> ContextManager[None]:
        global _active
        _active = self
        return patched(_wrappers())

    def like(self, array: np.ndarray) -> np.ndarray:
        """An error for each element, in units of roundoff."""
        pool = _pool()
        first = int(self.rng.integers(pool.size // 2))
        errors = pool[first : first + array.size]
        if errors.size < array.size:
            errors = np.resize(errors, array.size)
        return (errors.reshape(array.shape) + _SHARED * self.rng.standard_normal()) * self.deviation

    def rounded(self, array: np.ndarray, unit: float) -> np.ndarray:
        return array * (1 + unit * self.like(array)) if array.dtype.kind == "f" else array

    def disturb(self, name: str, inputs: list, outputs: list) -> None:
        kernels = _kernels_of(name)
        forward = self.roundoffs.for_kernels(kernels)
        backward = forward.for_kernels([f"{kernel}_grad" for kernel in kernels])
        work = _work(name, inputs, outputs[0])
        product = bool(PRODUCTS.search(name))
        smallest = min((_size(operand) for operand in inputs if not operand.stop_gradient), default=work)
        within = _size(inputs[0]) / min(inputs[0].shape[:2] or [1]) if inputs and STATISTICS.search(name) else 1
        if "norm" in name and inputs and not inputs[0].is_leaf:  # a hook on a parameter would stay for ever
            inputs[0].register_hook(_on_gradient(self._shift_gradient, backward, within))
        for output in outputs:
            if any(output._is_shared_buffer_with(operand) for operand in inputs) or not output.is_contiguous():
                continue
            logarithm = output is outputs[-1] and bool(LOGARITHMS.search(name))
            if product or logarithm or not _selects(inputs, _memory(output)):
                unit = _unit(forward, product, max(work / _size(output), within))
                self._disturb_result(name, _memory(output), forward, unit, logarithm)
            if not output.stop_gradient:
                unit = _unit(backward, product, work / smallest)
                output.register_hook(_on_gradient(self._disturb_gradient, backward, unit))

    def _disturb_result(self, name: str, values: np.ndarray, own: Roundoffs, unit: float, logarithm: bool) -> None:
        product = PRODUCTS.search(name)
        cancels = product or SUMS.search(name)
        size = np.abs(values)
        peak = float(size.max())
        if not math.isfinite(peak):
            size[~np.isfinite(size)] = 0
            peak = float(size.max())
        self.largest_activation = max(self.largest_activation, peak)
        error = (size + logarithm) * unit
        if cancels:  # then the error follows the terms, not their small sum; a product's operands are rounded too
            error += (size != 0) * (size.mean() * (unit if product else unit - self.roundoffs.unit))
        error = (error + (size != 0) * own.underflow) * self.like(values)
        if cancels:
            values += error
        else:  # rounding never carries a value across a whole number: a probability stays within [0, 1]
            np.clip(values + error, np.floor(values), np.ceil(values), out=values)

    def _disturb_gradient(self, values: np.ndarray, own: Roundoffs, unit: float) -> np.ndarray:
        size = np.abs(values)
        self.largest_gradient = max(self.largest_gradient, float(size.max()))
        return (size * unit + np.minimum(size, own.underflow / own.loss_scale)) * self.like(values)

    def _shift_gradient(self, values: np.ndarray, own: Roundoffs, terms: float) -> np.ndarray:
        """A norm's backward pass subtracts a mean, whose one error is then in every element."""
        return np.abs(values).mean() * (own.accumulator * (1 + math.sqrt(terms) / 8)) * self.like(np.empty(()))


def _unit(own: Roundoffs, product: bool, terms: float) -> float:
    """Adding terms one by one, the worst honest order, errs as the root of their number."""
    return max(own.unit, own.operand if product else 0.0) + own.accumulator * math.sqrt(max(terms - 1, 0)) / 2


def _on_gradient(error: Callable[..., np.ndarray], *arguments: Any) -> Callable:
    """A hook that adds an error to a gradient. One that is differentiated again must stay in the graph."""

    def hook(gradient: Any) -> Any:
        if gradient is None or not gradient._is_initialized():
            return None
        values = gradient.numpy()
        added = np.broadcast_to(error(values, *arguments), values.shape)
        if gradient.stop_gradient:
            return paddle.Tensor(np.asarray(values + added, values.dtype), paddle.CPUPlace())
        with paddle.enable_grad():
            return _ADD(gradient, paddle.Tensor(np.array(added, values.dtype), paddle.CPUPlace()))

    return hook


@functools.lru_cache(maxsize=None)
def _kernels_of(name: str) -> list[str]:
    """The kernels that a call of `_C_ops`, or an operator, launches."""
    name = re.sub(r"^__r?(\w+)__$", r"\1", name)
    return [name, *_KERNELS.get(name, "").split()]


_active: Noise


@functools.lru_cache(maxsize=None)
def _pool() -> np.ndarray:
    """Normal numbers that are drawn once and reused, since drawing them each time would cost more than the model."""
    return np.random.default_rng(0).standard_normal(1 << 20)


@functools.lru_cache(maxsize=None)
def _wrappers() -> list:
    kernels = [
        (_C_ops, name) for name, variable in vars(_C_ops).items() if callable(variable) and not _EXACT.match(name)
    ]
    operators = [(paddle.Tensor, name) for name in OPERATORS if hasattr(paddle.Tensor, name)]
    return [(owner, name, _noisy(name, getattr(owner, name))) for owner, name in kernels + operators]


def _noisy(name: str, kernel: Callable) -> Callable:
    def noisy(*args: Any, **kwargs: Any) -> Any:
        result = kernel(*args, **kwargs)
        outputs = _floats(result)
        if outputs:
            with np.errstate(all="ignore"):
                _active.disturb(name, _floats([args, list(kwargs.values())]), outputs)
        return result

    return noisy


def _floats(nest: Any) -> list:
    if isinstance(nest, (list, tuple)):
        return [tensor for item in nest for tensor in _floats(item)]
    real = isinstance(nest, paddle.Tensor) and nest.is_dense() and nest._is_initialized() and nest.dtype in _CTYPES
    return [nest] if real and _size(nest) else []


def _size(tensor: Any) -> int:
    return math.prod(tensor.shape)


def _memory(tensor: Any) -> np.ndarray:
    return np.frombuffer(
        (ctypes.c_char * (_size(tensor) * tensor.element_size())).from_address(tensor.data_ptr()),
        _CTYPES[tensor.dtype],
    )


def _selects(inputs: list, values: np.ndarray) -> bool:
    """Whether an op only picked among its inputs. The gradient of a max finds its way back by that equality."""
    ends = np.abs([values.min(), values.max()])
    sources = (
        np.abs(_memory(operand)) for operand in inputs if operand.is_contiguous() and _size(operand) >= values.size
    )
    return any((source == ends[1]).any() and (source == ends[0]).any() for source in sources)


def _work(name: str, inputs: list, output: Any) -> float:
    """About how many terms an op adds up in all."""
    sizes = [_size(operand) for operand in inputs]
    if len(inputs) > 1 and "conv" in name:
        return _size(output) * sizes[1] / inputs[1].shape[0]
    if len(inputs) > 1 and PRODUCTS.search(name):
        return math.sqrt(sizes[0] * sizes[1] * _size(output))
    return max([*sizes, _size(output)])
