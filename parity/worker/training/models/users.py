"""A model that a command line names: `FILE:NAME`, or what `paddle.jit.save` wrote. It is trusted code."""

from __future__ import annotations

import functools
import itertools
import os
from typing import Any, Mapping

import numpy as np
import paddle

from parity.errors import UsageError
from parity.protocol.training import NamedModel
from parity.worker.code import load
from parity.worker.training.models.saved import SavedModel

_PARTS = ("model", "inputs", "loss", "optimizer")


def parts(source: str) -> dict:
    """What `source` builds, under the names of `parity.train`'s arguments."""
    file, _, name = source.rpartition(":")
    if not file.endswith(".py"):
        return {"model": SavedModel(source)}
    builder = load({"file": file, "name": name, "path": [os.path.dirname(file)]})
    built = builder if isinstance(builder, paddle.nn.Layer) else builder()
    provided = built if isinstance(built, dict) else dict(zip(_PARTS, built if isinstance(built, tuple) else [built]))
    if "model" not in provided or set(provided) - set(_PARTS):
        raise UsageError(f"{source} must give a Layer, a tuple ({', '.join(_PARTS)}), or a dict with those keys")
    return provided


def describe(source: str, most: int) -> NamedModel:
    provided = parts(source)
    inputs = provided.get("inputs", ())
    one_batch = isinstance(inputs, Mapping) or hasattr(inputs, "shape")
    one_batch |= isinstance(inputs, tuple) and all(hasattr(operand, "shape") for operand in inputs)
    batches = itertools.islice([inputs] if one_batch and len(inputs) else inputs, most)
    return NamedModel(
        parts=[name for name in _PARTS if provided.get(name) is not None],
        batches=[_as_arrays(batch) for batch in batches],
        specs=provided["model"].specs if isinstance(provided["model"], SavedModel) else [],
    )


def _as_arrays(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: np.array(part) for key, part in batch.items()}
    return tuple(map(np.array, batch if isinstance(batch, (list, tuple)) else [batch]))


def part(source: str, name: str) -> Any:
    return parts(source)[name]


def projection(output: Any) -> Any:
    """A loss for a model that has none: its outputs under uneven weights, so that every gradient is put to the test."""
    outputs = output.values() if isinstance(output, dict) else output if isinstance(output, (list, tuple)) else [output]
    terms = []
    for result in outputs:
        if "int" not in str(result.dtype).lower() and "bool" not in str(result.dtype).lower():
            wide = result.astype("float32") if "16" in str(result.dtype) else result
            weights = np.resize(
                np.array([1, -0.5, 0.25, 2, -1, 0.75, -1.5], "float32"),
                [max(result.shape[-1], 1)] if result.shape else [],
            )
            terms.append(((wide - paddle.assign(weights).astype(wide.dtype)) ** 2).mean())
    return functools.reduce(paddle.add, terms)
