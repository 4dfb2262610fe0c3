"""A model that a command line names, as a workload. Only a worker ever loads it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from parity.cases.inference import random_input
from parity.cases.training import Batch, Code, Data, Workload, shipped
from parity.errors import UsageError
from parity.protocol.training import NamedModel
from parity.runner.pool import WorkerPool
from parity.runner.process import RemoteError
from parity.vocabulary import precision_named

Spec = tuple[list[int], str]  # a shape, in which -1 is any size, and a dtype

_ANY_SIZE = 4


def workload_of(
    pool: WorkerPool, source: str, inputs: Sequence[str], steps: int, reference: str | None = None
) -> Workload:
    """`source` is `FILE.py:NAME`, or the prefix of a saved model. Each of `inputs` is `SHAPE[:DTYPE]`.

    `reference` is another such source, whose model the CPU runs instead.
    """
    specs = [_spec(text) for text in inputs]
    source, model = _load(pool, source, steps)
    reference = reference and _load(pool, reference, steps)[0]
    given = [] if specs else model.batches
    if not (given or specs or model.specs):
        raise UsageError(f"{source} gives no inputs; return (model, batches), or describe them: --input 8,3,32,32")

    def part(name: str) -> Code | None:
        return shipped("users:part", source=source, name=name) | {"call": True} if name in model.parts else None

    def data(random: np.random.Generator) -> Data:
        return Data.from_batches(given or [_drawn(specs or model.specs, random) for _ in range(steps)])

    return Workload(
        Path(source).name,
        model=part("model") or {},
        loss=part("loss") or shipped("users:projection"),
        optimizer=part("optimizer") or shipped("common:optimizer", kind="Adam", learning_rate=0.001),
        data=data,
        steps=steps,
        numpy_weights=False,
        reference=shipped("users:part", source=reference, name="model") | {"call": True} if reference else None,
    )


def _load(pool: WorkerPool, source: str, steps: int) -> tuple[str, NamedModel]:
    if source.endswith(".py"):
        raise UsageError(f"name the function that builds the model too, as in {source}:build")
    source = str(Path(source).absolute())
    try:
        return source, pool.reference().call("parity.worker.training.models.users:describe", source=source, most=steps)
    except RemoteError as error:
        raise UsageError(f"{source} raised {error}") from None


def _spec(text: str) -> Spec:
    sizes, _, dtype = text.partition(":")
    if not re.fullmatch(r"\s*[1-9]\d*(\s*[,x]\s*[1-9]\d*)*\s*", sizes):
        raise UsageError(f"--input takes SHAPE[:DTYPE], such as 8,3,32,32 or 8,20:int64, not {text!r}")
    return [int(size) for size in re.findall(r"\d+", sizes)], precision_named(dtype or "float32")


def _drawn(specs: Sequence[Spec], random: np.random.Generator) -> Batch:
    shapes = [([_ANY_SIZE if size < 0 else size for size in shape], dtype) for shape, dtype in specs]
    return tuple(random_input(shape, dtype, random) for shape, dtype in shapes)
