"""A call that a model made, as an op and a sample that any op check could take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.cases.kernels.definitions import definition_of
from parity.cases.kernels.properties import INDEXED, keeps_its_share
from parity.cases.op import Op
from parity.cases.ops import catalogue
from parity.cases.samples import FROM_MODEL, Array, Sample, leaves, replaced
from parity.judge.arithmetic import working
from parity.judge.formats import FORMATS, numpy_dtype
from parity.judge.tracked import Tracked, plain, roughly, stored
from parity.judge.tracked.array import derive
from parity.judge.tracked.opaque import of_unknown_steps
from parity.protocol.devices import Launch
from parity.protocol.ops import Slot
from parity.protocol.recording import CUSTOM, DTYPE, Observation, writes_to_input
from parity.vocabulary import HALVES, split_kernel

_REPLAY = "parity.worker.ops.recorded:replay"
_RATE_AS_WEIGHTS = ("sgd", "asgd")  # Paddle casts their learning rate to the dtype of the weights, on any device
_STEPWISE = ("grid_sample",)  # one kernel, which may take each step in half precision


def op_of(seen: Observation, by_definition: bool = True) -> Op:
    """The op of an observed call. Its truth is a definition if there is one, and otherwise the CPU in float64."""
    dtypes = list(seen.outputs.values())
    if seen.name == CUSTOM:
        kernel, variant = split_kernel(main_launch(seen).kernel)
        return Op(CUSTOM, partial(_as_observed, dtypes[0], bool(variant)), name=kernel, kernel=kernel, composite=True)
    if _is_update(seen):
        declared = catalogue()[seen.name[:-1]]
        return replace(declared, truth=_as_updated(declared.truth, dtypes) if by_definition else None)
    defined = definition_of(seen.name) if by_definition else None
    kernel = main_launch(seen).kernel.removesuffix("_grad")
    # A call of several kernels stores its results between them.
    composite = len(seen.launches) > 1 or not defined or seen.name in _STEPWISE
    truth = defined and _as_replayed(defined, seen)
    origins = {1: max(seen.arrays[0].data.shape[2:])} if seen.name == "deformable_conv" else {}  # offsets from pixels
    op = Op(f"_C_ops.{seen.name}", truth, kernel=kernel, run=_REPLAY, composite=composite, origins=origins)
    op = replace(op, mutates=writes_to_input(seen.name), keeps=seen.changed)
    if seen.name in INDEXED and len(dtypes) > 1:
        return replace(op, free=[1], holds=INDEXED[seen.name])
    return replace(op, holds=keeps_its_share) if seen.name == "dropout" and not seen.repeatable else op


def sample_of(seen: Observation) -> Sample:
    def revive(slot: Slot) -> Array:
        array = seen.arrays[slot.index]
        return array if seen.upstream else replace(array, grad=False)

    args, kwargs = replaced(seen.arguments, Slot, revive)
    if _is_update(seen):
        return Sample(where(seen), main_launch(seen).dtype, (seen.name[:-1],), kwargs)
    kwargs["outputs"] = list(seen.outputs)
    if seen.upstream and len(seen.outputs) > 1:
        kwargs["joined"] = True
    return Sample(where(seen), _dtype(seen), (seen.name, *args), kwargs, seen.upstream, style=FROM_MODEL)


def in_dtype(seen: Observation, dtype: str, grad: bool) -> Observation:
    """A whole call that the reference made in float32, as a device would be asked it in `dtype`."""
    stays_wide = seen.name in ("batch_norm", "instance_norm") and dtype in HALVES  # of its parameters and statistics

    def converted(index: int, array: Array) -> Array:
        is_cast = array.data.dtype.kind == "f" and not (stays_wide and index)
        return replace(array, data=array.data.astype(numpy_dtype(dtype))) if is_cast else array

    pool = np.random.default_rng(0).uniform(-1, 1, 61).astype(numpy_dtype(dtype))
    outputs = {i: dtype if name in FORMATS and not (stays_wide and i) else name for i, name in seen.outputs.items()}
    return replace(
        seen,
        arrays=[converted(*numbered) for numbered in enumerate(seen.arrays)],
        launches=[replace(launch, dtype=dtype) for launch in seen.launches],
        outputs=dict(list(outputs.items())[:1]) if grad and seen.name == "batch_norm" else outputs,
        upstream=Array(pool) if grad else None,
    )


def main_launch(seen: Observation) -> Launch:
    """The call's launch. If it has several, this is the first that computes."""
    return next((launch for launch in seen.launches if launch.kernel not in ("cast", "full")), seen.launches[-1])


def where(seen: Observation) -> str:
    site = seen.site
    return ", ".join(filter(None, [site.layer, site.file and f"{site.file}:{site.line}"])) or "the model's call"


def _dtype(seen: Observation) -> str:
    """The coarsest format that takes part; a kernel's key may name that of its indices, or of a mask."""
    launched = main_launch(seen).dtype
    names = [
        dtype
        for dtype in (*(array.data.dtype.name for array in seen.arrays), *seen.outputs.values())
        if dtype in FORMATS
    ]
    if launched in FORMATS and (seen.upstream is None or not names):
        return launched
    return min(names, key=lambda dtype: FORMATS[dtype].bits, default=launched)


def _is_update(seen: Observation) -> bool:
    return not seen.arguments[0] and "param" in seen.arguments[1]


def _as_replayed(definition: Callable[..., Any], seen: Observation) -> Callable[..., Any]:
    """A definition, with the arguments of `parity.worker.ops.recorded.replay`."""
    dtypes, shapes = list(seen.outputs.values()), sorted(array.data.shape for array in seen.arrays)

    def truth(
        name: str, *args: Any, outputs: Sequence[int], joined: bool = False, times: float = 1, **kwargs: Any
    ) -> Any:
        args, kwargs = replaced((args, _by_paddles_names(kwargs)), str, lambda text: text.removeprefix(DTYPE))
        tensors: list[Any] = [*leaves((args, kwargs), Tracked), *leaves((args, kwargs), np.ndarray)]
        is_unshrunk = sorted(tensor.shape for tensor in tensors) == shapes
        operands = [kwargs.pop(name) for name in ("x", "y") if name in kwargs]  # NumPy takes these by position alone
        results = flattened(definition(*args, *operands, **kwargs))
        results = results if times == 1 else [results[0] * times]
        chosen = [_in_dtype(results[i], dtype) for i, dtype in zip(outputs, dtypes, strict=True)]
        # A gradient has its input's shape whatever the definition gives, so only its upstream can show a misreading.
        if is_unshrunk and seen.upstream and seen.upstream.data.size != sum(result.size for result in chosen):
            raise ValueError("the definition's results are not of the size that the device's were")
        return _in_dtype(np.concatenate([output.ravel() for output in chosen]), dtypes[0]) if joined else chosen

    return truth


def _as_observed(dtype: str, is_gradient: bool, name: str, truth: Any, moves: Any, doubt: Any, **_: Any) -> Any:
    """The truth of a custom op was found beside it, since only that process has its reference."""
    if dtype not in FORMATS:
        return plain(truth).astype(dtype)
    result = of_unknown_steps(plain(truth), plain(moves), is_gradient)
    return Tracked(result.value, result.error + plain(doubt), result.depth).astype(dtype)


def _by_paddles_names(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {{"dim": "axis", "input": "x", "other": "y"}.get(name, name): value for name, value in kwargs.items()}


def _as_updated(definition: Any, dtypes: Sequence[str]) -> Callable[..., Any]:
    def truth(kernel: str, **given: Any) -> list[Any]:
        if kernel in _RATE_AS_WEIGHTS:
            given["rate"] = stored(roughly(given["rate"], 0.0))
        results = zip(flattened(definition(kernel, **given)), dtypes, strict=True)
        return [output.astype(dtype) for output, dtype in results]

    return truth


def _in_dtype(result: Any, dtype: str) -> Any:
    """Paddle infers a result's dtype on the host, so the device's is taken as right. It may have been widened."""
    if dtype not in FORMATS:
        return result.astype(dtype) if isinstance(result, Tracked | np.ndarray) else np.asarray(result, dtype)
    if not isinstance(result, Tracked):
        result = Tracked(result)
        result.error, result.depth = 2 * working().wide.unit_roundoff * np.nan_to_num(abs(result.value), posinf=0), 2
    if FORMATS[dtype].bits > working().storage.bits:  # then its gradient is narrowed on the way in
        kept = result if result.cast else stored(result)
        result = derive(kept.value, kept.error, [(kept, lambda g: stored(roughly(g, 0.0)))])
    return result.astype(dtype)


def flattened(result: Any) -> list[Any]:
    """A definition's results as a flat list. None holds the place of a result that has no definition."""
    return [leaf for item in result for leaf in flattened(item)] if isinstance(result, list | tuple) else [result]
