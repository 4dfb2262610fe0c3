"""The reference's side of one inference check. The host calls these in turn."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Sequence

import numpy as np
import paddle
from paddle import _C_ops

from parity import protocol
from parity.errors import ParityError, Unsupported, UsageError
from parity.protocol.inference import Export
from parity.protocol.recording import Observation
from parity.protocol.requests import gist
from parity.protocol.training import Probe
from parity.worker.graphs import exported
from parity.worker.graphs.calls import short_name
from parity.worker.inference import exporting
from parity.worker.ops.tensors import flattened
from parity.worker.training import tensors
from parity.worker.training.patching import patched
from parity.worker.training.reference.noise import Noise
from parity.worker.training.reference.recording import distinct_calls
from parity.worker.training.reference.replica import default_dtype

_RANKING = ("argmax", "argmin", "argsort", "topk")
_layer: Any = None  # where the export was made of one, its own results are the truth
_program: Any = None
_weights: dict = {}
_dtype = "float64"


def export_layer(code: dict, inputs: list, prefix: str, seed: int) -> None:
    global _layer
    _layer = exporting.built(code, seed)
    exporting.export(_layer, inputs, prefix)


def export_trained(job: protocol.training.Job, prefix: str) -> list:
    """Train the job's model and export it. Returns inputs for the export."""
    global _layer
    _layer, inputs = exporting.trained(job)
    exporting.export(_layer, inputs, prefix)
    return inputs


def begin(export: Export, of_layer: bool) -> list:
    """Returns the name, shape and dtype of each input."""
    global _layer, _program, _weights, _dtype
    try:
        _program, _weights = exported.load(export.program, export.weights)
    except Exception as error:
        files = " or ".join(filter(None, [export.program, export.weights]))
        raise UsageError(f"{files} is damaged, or is no export: {gist(type(error).__name__, str(error))}") from None
    _layer, _dtype = _layer if of_layer else None, "float64"
    return exported.inputs_of(_program)


def settle_dtype(inputs: list) -> tuple[list, str]:
    """Returns the true outputs, and the error that forced float32 if float64 did not work."""
    global _dtype
    try:
        return outputs(inputs), ""
    except ParityError:
        raise
    except Exception as error:
        _dtype, obstacle = "float32", gist(type(error).__name__, str(error))
    try:
        return outputs(inputs), obstacle
    except Exception as error:
        why = gist(type(error).__name__, str(error))
        if isinstance(error, (KeyError, TypeError, AttributeError)):  # no kernel raises these at a wrong shape
            raise Unsupported(f"the model cannot be run op by op: {why}") from None
        raise UsageError(f"the model cannot run on these inputs, even on the CPU: {why}") from None


def outputs(inputs: list, probe: Probe | None = None) -> list:
    """The model's outputs, with a probe's noise if one is given."""
    noise = Noise(probe) if probe else None

    def tensor(array: np.ndarray) -> Any:
        wide = tensors.widen(array, _dtype)
        return paddle.Tensor(tensors.widen(noise.rounded(wide, noise.roundoffs.unit), _dtype) if noise else wide)

    with contextlib.ExitStack() as modes:
        for mode in (
            default_dtype(_dtype),
            paddle.no_grad(),
            *([noise.active(), _ties_broken(noise)] if noise else []),
        ):
            modes.enter_context(mode)
        given = [tensor(operand) for operand in inputs]
        results = (
            _of_layer(given, tensor) if _layer else exported.run(_program, given, lambda name: tensor(_weights[name]))
        )
    return [np.array(output) for output in flattened(results)]


def calls(inputs: list) -> list[Observation]:
    """The graph's distinct calls in float32."""

    def tensor(array: np.ndarray) -> Any:
        return paddle.Tensor(tensors.widen(array, "float32"))

    with paddle.no_grad(), distinct_calls(0) as recorded:
        exported.run(_program, list(map(tensor, inputs)), lambda name: tensor(_weights[name]))
    return list(recorded.values())


def computing_ops() -> list[str]:
    return [short_name(op) for op in exported.computing_ops(_program)]


def export_beginning(last: int, file: str) -> None:
    """Write the graph up to one of its `computing_ops`. It takes the same inputs, and the same file of weights."""
    exported.save_beginning(_program, last, file)


def _of_layer(inputs: Sequence, tensor: Callable) -> list:
    held = tensors.model_tensors(_layer).values()
    for variable in held:
        tensors.assign(
            variable,
            tensor(_weights[variable.name]).numpy()
            if variable.name in _weights
            else tensors.widen(variable.numpy(), _dtype),
        )
    return paddle.utils.flatten(_layer(*inputs))


def _ties_broken(noise: Noise) -> Any:
    """Any of several equal scores may be ranked first, although no rounding moves them."""

    def ranking(function: Callable, x: Any, *args: Any, **kwargs: Any) -> Any:
        values = x.numpy()
        if values.dtype.kind == "f":
            nudge = np.finfo(values.dtype).eps * np.maximum(np.abs(np.nan_to_num(values)), np.finfo(np.float32).tiny)
            x = paddle.Tensor(np.asarray(values + 4 * nudge * noise.like(values), values.dtype))
        return function(x, *args, **kwargs)

    return patched([(_C_ops, name, functools.partial(ranking, getattr(_C_ops, name))) for name in _RANKING])
