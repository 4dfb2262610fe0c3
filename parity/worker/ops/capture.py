"""Writing down the calls that a model makes, in the notation of a list of calls. The worker is of no use afterwards."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any, Callable

import numpy as np
import paddle

from parity.worker.ops.tensors import dtype_of
from parity.worker.training.models.users import parts
from parity.worker.training.objective import Objective


def calls(source: str, batches: list, keys: list, apis: list, train: bool) -> dict:
    """`lines` has each distinct call once, in order; `unspelt`, the APIs whose arguments a list cannot hold."""
    found = parts(source)
    model = found["model"] if isinstance(found["model"], paddle.nn.Layer) else found["model"]()
    model.train() if train else model.eval()
    tensors = [[paddle.to_tensor(each) for each in batch] for batch in batches]
    objective = Objective(model, found.get("loss"), len(tensors[0]), keys)
    notes = _Notes()
    notes.watch(apis)
    for batch in tensors:
        output = objective.apply(model, objective.inputs_of(batch))
        if objective.loss is not None:
            objective.loss_of(output, batch)
    return {"lines": list(notes.lines), "unspelt": sorted(notes.unspelt)}


class _Notes:
    def __init__(self) -> None:
        self.lines: dict = {}
        self.unspelt: set = set()
        self._inside = False  # what an API does to get its result is its own affair

    def watch(self, apis: list) -> None:
        wrappers = {}
        for api in sorted(apis, key=lambda api: (api.startswith("nn."), -len(api))):  # a function's oldest name last
            function = functools.reduce(lambda holder, name: getattr(holder, name, None), api.split("."), paddle)
            if callable(function) and api.startswith("Tensor."):
                setattr(paddle.Tensor, api.partition(".")[2], self._noting(function, api))
            elif callable(function) and (id(function) not in wrappers or api.endswith(function.__name__)):
                wrappers[id(function)] = self._noting(function, api)
        convolve = paddle.nn.functional.conv._conv_nd  # the layers call this, not conv2d
        wrappers[id(convolve)] = self._noting(convolve, "", _as_public_convolution)
        # Layers and models import functions by name, so each module's own reference must be replaced.
        for module in list(sys.modules.values()):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in wrappers:
                    setattr(module, name, wrappers[id(value)])

    def _noting(self, function: Callable, api: str, translate: Callable | None = None) -> Callable:
        def noted(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return function(*args, **kwargs)
            self._inside = True
            try:
                self._note(*(translate(*args, **kwargs) if translate else (api, args, kwargs)))
                return function(*args, **kwargs)
            finally:
                self._inside = False

        return noted

    def _note(self, api: str, args: Any, kwargs: dict) -> None:
        try:
            words = [*map(_spelt, args), *(f"{key}={_spelt(each)}" for key, each in kwargs.items() if key != "name")]
        except TypeError:
            self.unspelt.add(api)
        else:
            self.lines[f"paddle.{api}({''.join(word + ', ' for word in words)})"] = None


def _as_public_convolution(x: Any, weight: Any, **kwargs: Any) -> tuple:
    public = {key: kwargs[key] for key in ("bias", "stride", "padding", "dilation", "groups", "data_format")}
    if kwargs.get("padding_algorithm") in ("SAME", "VALID"):
        public["padding"] = kwargs["padding_algorithm"]
    return f"nn.functional.conv{len(x.shape) - 2}d", (x, weight), public


def _spelt(value: Any) -> str:
    if isinstance(value, paddle.Tensor):
        strides = "" if value.is_contiguous() else f",is_contiguous=False,strides={list(value.strides)}"
        return f'Tensor({list(value.shape)},"{dtype_of(value).replace("uint16", "bfloat16")}"{strides})'
    if isinstance(value, np.generic):
        return _spelt(value.item())
    if isinstance(value, (list, tuple)):
        items = "".join(_spelt(each) + "," for each in value)
        return f"list[{items}]" if isinstance(value, list) else f"tuple({items})"
    if isinstance(value, slice):
        return f"slice({','.join(str(x if x is None else int(x)) for x in (value.start, value.stop, value.step))})"
    if isinstance(value, complex):
        return f"complex({_spelt(value.real)},{_spelt(value.imag)})"
    if isinstance(value, float) and math.isinf(value):
        return repr(value).replace("inf", "math.inf")
    if isinstance(value, str) and value.isprintable() and not set(value) & set('"\\'):
        return f'"{value}"'
    if value is None or value is ... or isinstance(value, (int, float)):
        return repr(value)
    if type(value).__name__ in ("DataType", "VarType"):
        return f"Dtype({str(value).rpartition('.')[2].lower()})"
    raise TypeError(type(value).__name__)
