"""Writing down the calls that a model makes, in the notation of a list of calls. The worker is of no use afterwards."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, Callable

import numpy as np
import paddle

from parity.vocabulary import amp_level, compute_dtype
from parity.worker import placement
from parity.worker.ops.tensors import dtype_name, flattened
from parity.worker.recording.intercept import Interceptor
from parity.worker.recording.launches import Launches, dtypes_launched
from parity.worker.training.models.users import parts
from parity.worker.training.objective import Objective

_CONVOLUTION = "_conv_nd"  # the layers call this, not conv2d


def calls(source: str, batches: list, keys: list, apis: list, train: bool, precision: str) -> dict:
    """`lines` has each distinct call once, in order; `unspelt`, the APIs whose arguments a list cannot hold."""
    provided, level, dtype = parts(source), amp_level(precision), compute_dtype(precision)
    model = provided["model"] if isinstance(provided["model"], paddle.nn.Layer) else provided["model"]()
    model.train() if train else model.eval()
    if level == "O2":
        paddle.amp.decorate(model, level=level, dtype=dtype)
    tensors = [[paddle.to_tensor(array) for array in batch] for batch in batches]
    objective = Objective(model, provided.get("loss"), len(tensors[0]), keys)
    with placement.observe(), paddle.amp.auto_cast(level=level, dtype=dtype) if level else contextlib.nullcontext():
        notes = _Notes(apis, under_amp=bool(level))
        for batch in tensors:
            output = objective.apply(model, objective.inputs_of(batch))
            if objective.loss is not None:
                objective.loss_of(output, batch)
    return {"lines": list(notes.lines), "unspelt": sorted(notes.unspelt)}


class _Notes:
    """What an API does to get its result is its own affair, so only the outermost call is noted."""

    def __init__(self, apis: list, under_amp: bool) -> None:
        self.lines: dict = {}
        self.unspelt: set = set()
        self._launches, self._under_amp = Launches(), under_amp
        named = {id(paddle.nn.functional.conv._conv_nd): (_CONVOLUTION, paddle.nn.functional.conv._conv_nd)}
        for api in sorted(apis, key=lambda api: (api.startswith("nn."), -len(api))):  # a function's oldest name last
            function = functools.reduce(lambda holder, name: getattr(holder, name, None), api.split("."), paddle)
            is_function = callable(function) and not api.startswith("Tensor.")
            if is_function and (id(function) not in named or api.endswith(function.__name__)):
                named[id(function)] = api, function
        methods = {api.partition(".")[2]: api for api in apis if api.startswith("Tensor.")}
        interceptor = Interceptor(self._call)
        interceptor.methods(
            paddle.Tensor,
            {method: api for method, api in methods.items() if callable(getattr(paddle.Tensor, method, 0))},
        )
        interceptor.functions(dict(named.values()))
        interceptor.switch(True)

    def _call(self, api: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        api, given, named = _as_public_convolution(*args, **kwargs) if api == _CONVOLUTION else (api, args, kwargs)
        tensors = [value for value in flattened([given, list(named.values())]) if isinstance(value, paddle.Tensor)]
        dtypes = [dtype_name(tensor) for tensor in tensors]
        line = self._line(api, given, named, dict(zip(map(id, tensors), dtypes)))  # a call may change its input's shape
        self._launches.discard()
        result = function(*args, **kwargs)
        if self._under_amp and (launched := dtypes_launched(dtypes, self._launches.new())) != dtypes:
            line = self._line(api, given, named, dict(zip(map(id, tensors), launched)))
        self.lines.update({line: None} if line else {})
        return result

    def _line(self, api: str, args: Any, kwargs: dict, dtypes: dict) -> str | None:
        try:
            words = [_spelt(argument, dtypes) for argument in args]
            words += [f"{key}={_spelt(argument, dtypes)}" for key, argument in kwargs.items() if key != "name"]
        except TypeError:
            self.unspelt.add(api)
            return None
        return f"paddle.{api}({''.join(word + ', ' for word in words)})"


def _as_public_convolution(x: Any, weight: Any, **kwargs: Any) -> tuple:
    public = {key: kwargs[key] for key in ("bias", "stride", "padding", "dilation", "groups", "data_format")}
    if kwargs.get("padding_algorithm") in ("SAME", "VALID"):
        public["padding"] = kwargs["padding_algorithm"]
    return f"nn.functional.conv{len(x.shape) - 2}d", (x, weight), public


def _spelt(value: Any, dtypes: dict) -> str:
    """The argument as a list of calls writes it. `dtypes` has each tensor's dtype, by the tensor's identity."""
    if isinstance(value, paddle.Tensor):
        strides = "" if value.is_contiguous() else f",is_contiguous=False,strides={list(value.strides)}"
        return f'Tensor({list(value.shape)},"{dtypes[id(value)]}"{strides})'
    if isinstance(value, np.generic):
        return _spelt(value.item(), dtypes)
    if isinstance(value, (list, tuple)):
        items = "".join(_spelt(item, dtypes) + "," for item in value)
        return f"list[{items}]" if isinstance(value, list) else f"tuple({items})"
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        return f"slice({','.join(str(bound if bound is None else int(bound)) for bound in bounds)})"
    if isinstance(value, complex):
        return f"complex({_spelt(value.real, dtypes)},{_spelt(value.imag, dtypes)})"
    if isinstance(value, float) and math.isinf(value):
        return repr(value).replace("inf", "math.inf")
    if isinstance(value, str) and value.isprintable() and not set(value) & set('"\\'):
        return f'"{value}"'
    if value is None or value is ... or isinstance(value, (int, float)):
        return repr(value)
    if type(value).__name__ in ("DataType", "VarType"):
        return f"Dtype({str(value).rpartition('.')[2].lower()})"
    raise TypeError(type(value).__name__)
